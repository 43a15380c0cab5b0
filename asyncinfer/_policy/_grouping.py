"""Which waiting requests join the oldest one in a batch."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import islice
from typing import Any

from ._costs import CALL_OVERHEAD, CostCurve
from ._queues import Bucket

BUCKETS_CONSIDERED = 128

Groups = list[tuple[Bucket, list[Any]]]


def relatives(lead: Bucket, family: Iterable[Bucket]) -> list[Bucket]:
    """The other buckets that could share a call with `lead`."""
    return [
        bucket for bucket in islice(family, BUCKETS_CONSIDERED) if bucket is not lead and bucket
    ]


def padded_work(groups: Groups) -> int:
    rows = longest = 0
    for bucket, tickets in groups:
        rows += bucket.rows * len(tickets)
        longest = max(longest, bucket.row_work)
    return rows * longest


def gather(lead: Bucket, others: list[Bucket], limit: int, curve: CostCurve) -> Groups:
    """Take a batch of at most `limit` work, padding included, and at least one request.

    Buckets join nearest length first, for as long as the useful work done per second rises. So
    padding is accepted exactly where it costs less than the extra call that it saves.
    """
    placement = lead.placement

    def fitting(bucket: Bucket, longest: int) -> int:
        spare_rows = min(limit // longest, placement.max_rows) - rows
        return min(len(bucket), spare_rows // bucket.rows, placement.max_requests - requests)

    rows = requests = 0
    longest = lead.row_work
    requests = max(fitting(lead, longest), 1)
    groups = [(lead, lead.take(requests))]
    if not others:
        return groups

    rows = requests * lead.rows
    useful = rows * longest
    fixed = curve.fixed_seconds
    # The fixed cost of a call, as the amount of work that would take as long.
    fixed_work = (fixed + CALL_OVERHEAD) * max(limit, 1) / max(curve.seconds(limit) - fixed, 1e-9)
    by_length = sorted(others, key=lambda bucket: bucket.row_work)
    shorter = [bucket for bucket in by_length if bucket.row_work <= longest]
    longer = by_length[len(shorter) :][::-1]
    while True:
        best, best_yield = None, useful / (fixed_work + rows * longest)
        for side in (shorter, longer):
            if side:
                bucket = side[-1]
                length = max(longest, bucket.row_work)
                count = fitting(bucket, length)
                added = count * bucket.rows
                if count > 0:
                    gain = (useful + added * bucket.row_work) / (
                        fixed_work + (rows + added) * length
                    )
                    if gain >= best_yield:
                        best, best_yield = (side, count, length), gain
        if best is None:
            return groups
        side, count, longest = best
        bucket = side.pop()
        groups.append((bucket, bucket.take(count)))
        requests += count
        rows += count * bucket.rows
        useful += count * bucket.work
