"""Keeps a worker going on a steady crowd of tiny requests, without a decision for each batch.

For a tiny model, queuing a batch and deciding on it take longer than the engine does. So after a
brief batch its worker keeps its place in the budget, and takes the arrivals straight into another
*round*, for as long as the policy could only decide the same again: nothing is queued, and the
arrivals are like that batch in kind and number.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._request import Batch

if TYPE_CHECKING:
    from ._scheduler import Scheduler

# After this many the policy decides again, which keeps its costs fresh.
MOST_ROUNDS = 64


def next_round(scheduler: Scheduler, last: Batch, now: float) -> Batch | None:
    """With the lock held, make a batch of the arrivals if they can follow this brief one."""
    kind, decision, policy = last.groups[0][0], last.decision, scheduler.policy
    if last.round >= MOST_ROUNDS or kind.gathering or policy.has_waiting(kind.account, now):
        return None
    port = last.port or last.requests[0].port
    requests, arrived = scheduler.arrivals[:], 0.0
    count = len(requests)
    is_like_last = decision.work * 3 <= count * kind.work * 4 <= decision.work * 5
    if not (is_like_last and kind.fits_one_call(count)):
        return None
    for request in requests:
        if request.kind is not kind or request.port is not port or request.extras is not None:
            return None
        arrived += request.arrived
    try:
        job = kind.program.merged_call(kind, requests)
        if job is None:
            return None
        batch = Batch([(kind, requests)], decision, now)
    except Exception:
        return None  # they go the ordinary way, which finds whose fault it is
    del scheduler.arrivals[:count]
    batch.job, batch.port, batch.round, batch.is_brief = job, port, last.round + 1, True
    batch.seconds = last.seconds  # the policy hears only of the batch that it decided on
    kind.tally.admitted += count
    batch.count_as_running([arrived])
    return batch
