"""When one request of many rows is better cut into parts, and into how many."""

from __future__ import annotations

from ._costs import CALL_OVERHEAD, SAMPLES_TO_TRUST
from ._placement import Way
from ._queues import Bucket

MOST_PARTS = 1024
PART_OVERHEAD = 0.02  # the share of a part's time that may go on the fixed cost of a call
# What cutting, a second hop and joining add to a request.
SPREAD_OVERHEAD = 500e-6
FIRST_TRIES, RETRY_PERIOD = 8, 64


def rows_of_short_parts(bucket: Bucket, duration: float) -> int:
    """The rows for each part of a request that is too long for one call; 0 if it is not."""
    placement = bucket.placement
    rows = placement.max_rows
    curve = placement.ways[0].curve
    seconds = curve.seconds(bucket.work) if curve else placement.guessed_rate * bucket.work
    if seconds > 2 * duration:
        # Small parts stay in the caches.
        duration = min(duration, (curve.fixed_seconds + CALL_OVERHEAD) / PART_OVERHEAD)
        work = curve.longest_work(duration) if curve else int(duration / placement.guessed_rate)
        # As many for each worker keep them all busy to the end.
        each = _share(bucket.rows, max(work // bucket.row_work, 1) * placement.widest)
        rows = min(rows, _share(bucket.rows, each * placement.widest))
    # Cutting holds the scheduler's lock. Parts that are still over `max_rows` are cut in turn.
    rows = max(rows, bucket.rows // MOST_PARTS)
    return rows if rows < bucket.rows else 0


def rows_for_each_worker(bucket: Bucket, way: Way) -> int:
    """The rows for each idle worker, if they would finish sooner than one call `way`; else 0.

    One-thread calls side by side often beat one call on all threads, which wait for each other at
    every node. Not so where reading the weights is most of the cost.
    """
    placement = bucket.placement
    narrow = placement.ways[0]
    if way.visits or narrow.threads != 1 or not (way is narrow or way.wide):
        return 0
    if way.wide and way.curve.samples_near(bucket.work) < SAMPLES_TO_TRUST:
        return 0
    rows = _share(bucket.rows, placement.widest)
    seconds = narrow.curve.seconds(rows * bucket.row_work)
    octave = bucket.work.bit_length()
    placement.spread_turns[octave] += 1
    turn = placement.spread_turns[octave]
    # At first, and now and then, each choice gets a turn to show what it costs.
    if turn % RETRY_PERIOD == 0:
        return 0
    if turn <= FIRST_TRIES or turn % RETRY_PERIOD == 1:
        seconds = min(seconds, narrow.curve.seconds(bucket.work) * rows / bucket.rows)
    is_sooner = seconds + SPREAD_OVERHEAD < way.curve.seconds(bucket.work)
    return rows if is_sooner and rows < bucket.rows else 0


def _share(total: int, ways: int) -> int:
    return -(-total // ways)
