"""Counts what became of requests."""

from __future__ import annotations

from collections.abc import Iterable

import attrs


@attrs.frozen(kw_only=True)
class Statistics:
    """A snapshot. Each request that was accepted is in exactly one of the first six counts.

    Attributes:
        completed: Answered.
        failed: Ended with an error.
        cancelled: Left by their callers, through a cancellation or a timeout.
        waiting: Submitted, and waiting on a fence.
        queued: Waiting for a worker.
        running: With a worker.
        rejected: Refused with `OverloadedError`.
        engine_calls: Calls made. It is below `completed` as far as batching works.
        queue_seconds: The time that requests were queued before they started, summed.
        run_seconds: The time that workers spent on calls, summed.
    """

    completed: int
    failed: int
    cancelled: int
    waiting: int
    queued: int
    running: int
    rejected: int
    engine_calls: int
    queue_seconds: float
    run_seconds: float


@attrs.define(eq=False)
class Tally:
    """The live counts of one loaded model. All but the inline ones change under a lock."""

    admitted: int = 0
    completed: int = 0
    failed: int = 0
    cancelled: int = 0
    waiting: int = 0
    running: int = 0
    rejected: int = 0
    engine_calls: int = 0
    queue_seconds: float = 0.0
    run_seconds: float = 0.0
    inline_runs: int = 0
    inline_followers: int = 0  # requests that shared another's inline run
    inline_seconds: float = 0.0

    @property
    def unsettled(self) -> int:
        return self.admitted - self.completed - self.failed - self.cancelled

    @property
    def queued(self) -> int:
        return self.unsettled - self.running - self.waiting

    def absorb(self, other: Tally) -> None:
        for field in attrs.fields_dict(Tally):
            setattr(self, field, getattr(self, field) + getattr(other, field))


def snapshot(tallies: Iterable[Tally]) -> Statistics:
    total = Tally()
    for tally in tallies:
        total.absorb(tally)
    total.admitted += total.inline_runs + total.inline_followers
    total.completed += total.inline_runs + total.inline_followers
    total.engine_calls += total.inline_runs
    total.run_seconds += total.inline_seconds
    return Statistics(**{name: getattr(total, name) for name in attrs.fields_dict(Statistics)})
