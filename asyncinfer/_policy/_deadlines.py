"""Keeps the workers on requests that can still be answered in time.

A request that cannot is *shelved*: it never starts, and its caller's own timeout ends it. A cancel
scope's deadline can be moved after we have read it, so a request that is still wanted a little
after its deadline goes back in line without one.
"""

from __future__ import annotations

import heapq
from math import inf

from ._costs import CostCurve
from ._grouping import Groups, padded_work
from ._queues import SHELVED, Bucket, Ticket, tie_breaker

GRACE = 0.1
# Estimates lean to the quick side, and the answer has yet to cross to the loop.
CAUTION = 1.25
DELIVERY = 0.002
# Without a backlog a start costs nobody else, so only the clearly hopeless are shelved.
OPTIMISM = 0.7
# An estimate that keeps every request from starting would never be corrected.
ESTIMATE_LIFETIME = 1.0


class Shelf:
    def __init__(self) -> None:
        self._by_deadline: list[tuple[float, int, Bucket, Ticket]] = []

    @property
    def due_at(self) -> float:
        return self._by_deadline[0][0] if self._by_deadline else inf

    def put(self, bucket: Bucket, ticket: Ticket, now: float) -> None:
        ticket.place = SHELVED
        entry = max(ticket.deadline, now) + GRACE, next(tie_breaker), bucket, ticket
        heapq.heappush(self._by_deadline, entry)

    def take_reprieved(self, now: float) -> list[tuple[Bucket, Ticket]]:
        reprieved = []
        by_deadline = self._by_deadline
        while by_deadline and (by_deadline[0][0] <= now or by_deadline[0][3].place is not SHELVED):
            _, _, bucket, ticket = heapq.heappop(by_deadline)
            if ticket.place is SHELVED:
                reprieved.append((bucket, ticket))
        return reprieved

    def waiting(self) -> list[tuple[Bucket, Ticket]]:
        return [entry[2:] for entry in self._by_deadline if entry[3].place is SHELVED]

    def screen(self, groups: Groups, curve: CostCurve, backlog: bool, now: float) -> bool:
        """Cut a batch down so that it makes no member late.

        Returns False if it shelved anything: the rest is put back, to be gathered afresh.
        """
        earliest = min([ticket.deadline for _, tickets in groups for ticket in tickets])
        work = padded_work(groups)
        seconds = curve.seconds(work)
        if now + seconds * CAUTION + DELIVERY < earliest:
            return True

        trusted = (
            groups[0][0].placement.predictable
            and curve.calls > 2
            and now - curve.measured_at < ESTIMATE_LIFETIME + 10 * seconds
        )
        shelved = False
        for bucket, tickets in groups:
            if not trusted:
                needed = 0.0
            elif backlog:
                # Shrinking the batch for those who have aged in the queue would cut throughput
                # just when it is short. Younger requests take their places.
                needed = seconds * CAUTION + DELIVERY
            else:
                needed = curve.seconds(bucket.work) * OPTIMISM
            least = min(needed, curve.seconds(bucket.work) * OPTIMISM)
            for ticket in tickets:
                left = ticket.deadline - now
                if left < least or left < min(needed, now - ticket.arrived):
                    self.put(bucket, ticket, now)
                    shelved = True
        if shelved:
            for bucket, tickets in groups:
                bucket.put_back([ticket for ticket in tickets if ticket.place is None])
            return False
        if curve:
            _shrink(groups, curve.work_within((earliest - now - DELIVERY) / CAUTION))
        return True


def _shrink(groups: Groups, limit: int) -> None:
    while (excess := padded_work(groups) - limit) > 0:
        bucket, tickets = groups[-1]
        keep = max(len(tickets) - -(-excess // bucket.work), 1 if len(groups) == 1 else 0)
        bucket.put_back(tickets[keep:])
        del tickets[keep:]
        if tickets:
            return
        groups.pop()
