"""The waiting requests, arranged so that no step looks at more than a few of them.

An *account* (a graph) has a *line* for each priority. A line has a *bucket* for each exact set of
shapes, oldest first. Buckets that may share an engine call have the same *family*.

A withdrawn ticket stays in its bucket, and an emptied bucket in its line, until either comes to
the front. That makes a cancellation cost the same wherever the request stands.
"""

from __future__ import annotations

import heapq
import itertools
from collections import deque
from collections.abc import Hashable, Iterable
from math import inf
from typing import Any, Protocol

from ._placement import Placement

SHELVED = object()
tie_breaker = itertools.count()


class Ticket(Protocol):
    arrived: float
    deadline: float
    # None while it waits in its bucket. Anything else that is found there has been withdrawn.
    place: Any


class Bucket:
    """Requests that are alike in everything but their values.

    Attributes:
        family: Equal for buckets that can be merged; None if each request runs alone.
        work: Input elements in one request.
        divisible: Whether one request may be cut into several calls.
        is_confirmed: Whether a probe has shown that, too.
        is_part: Whether each was cut from a larger request.
        prefers: The backend whose device holds the inputs.
        alone_seconds: What one of these has cost in a call of its own.
    """

    # Python finds attributes more slowly in a dict of over thirty, which a subclass would reach.
    __slots__ = (
        *("_last_call", "account", "alone_seconds", "divisible", "family", "has_deadlines"),
        *("is_confirmed", "is_part", "listed", "placement", "prefers", "priority", "row_work"),
        *("rows", "tickets", "withdrawn", "work"),
    )

    def __init__(
        self,
        account: Account,
        placement: Placement,
        *,
        priority: float = 0,
        family: Hashable = None,
        rows: int = 1,
        work: int = 1,
        divisible: bool = False,
        is_part: bool = False,
        prefers: str | None = None,
    ) -> None:
        self.account = account
        self.placement = placement
        self.priority = priority
        self.family = family
        self.rows = rows
        self.work = work
        self.row_work = max(work // rows, 1)
        self.divisible = divisible
        self.is_confirmed = False
        self.is_part = is_part
        self.prefers = prefers
        self.alone_seconds = inf
        self._last_call = 1, inf  # how many of these it held, and its seconds
        self.tickets: deque[Any] = deque()
        self.withdrawn = 0
        self.listed = False
        self.has_deadlines = False

    def __len__(self) -> int:
        return len(self.tickets) - self.withdrawn

    def note_alone(self, seconds: float) -> None:
        """Falls at once and rises slowly, so one preempted call changes little."""
        highest = self.alone_seconds * 1.25
        self.alone_seconds = seconds if seconds < highest else highest

    def note_call(self, count: int, seconds: float) -> None:
        """A call that held only these, on the first backend and one thread, has ended."""
        self._last_call = count, seconds
        if count == 1 or seconds < self.alone_seconds:  # one costs no more than several
            self.note_alone(seconds)

    def seconds_for(self, count: int) -> float:
        """About the most that a call of this many costs. Unlike a curve, it mixes in no others."""
        measured, seconds = self._last_call
        return seconds * count / measured if count > measured else seconds

    def first(self) -> Ticket | None:
        tickets = self.tickets
        while self.withdrawn and tickets[0].place is not None:
            tickets.popleft()
            self.withdrawn -= 1
        return tickets[0] if tickets else None

    def take(self, count: int) -> list[Any]:
        tickets = self.tickets
        if self.withdrawn:
            taken = [tickets.popleft() for _ in range(count) if self.first()]
        elif count == len(tickets):
            taken = list(tickets)
            tickets.clear()
        else:
            taken = [tickets.popleft() for _ in range(count)]
        self.account.in_hand.append(taken)
        return taken

    def put_back(self, tickets: list[Any]) -> None:
        self.tickets.extendleft(reversed(tickets))

    def note_withdrawal(self) -> None:
        self.withdrawn += 1
        if 2 * self.withdrawn > len(self.tickets):
            self.tickets = deque(ticket for ticket in self.tickets if ticket.place is None)
            self.withdrawn = 0


class Line:
    """The buckets of one account at one priority."""

    def __init__(self, account: Account, priority: float) -> None:
        self.account = account
        self.priority = priority
        self.families: dict[Hashable, dict[Bucket, None]] = {}
        self._by_age: list[tuple[float, int, Bucket]] = []

    def add(self, bucket: Bucket, arrived: float) -> None:
        bucket.listed = True
        heapq.heappush(self._by_age, (arrived, next(tie_breaker), bucket))
        if bucket.family is not None:
            self.families.setdefault(bucket.family, {})[bucket] = None

    def buckets(self) -> Iterable[Bucket]:
        return (bucket for _, _, bucket in self._by_age)

    def oldest(self) -> Bucket | None:
        """The bucket of the request that has waited longest."""
        by_age = self._by_age
        while by_age:
            arrived, order, bucket = by_age[0]
            first = bucket.first()
            if first is None:
                heapq.heappop(by_age)
                self._remove(bucket)
            elif first.arrived > arrived:
                heapq.heapreplace(by_age, (first.arrived, order, bucket))
            else:
                return bucket
        return None

    def _remove(self, bucket: Bucket) -> None:
        bucket.listed = bucket.has_deadlines = False
        if bucket.family is not None:
            family = self.families[bucket.family]
            del family[bucket]
            if not family:
                del self.families[bucket.family]


class Account:
    """One graph's claim on the workers.

    Attributes:
        room: How many requests may wait.
        served: Engine seconds so far. Among equal priorities, the least served goes first.
        entry: Its live entry in the policy's heap, if it has one.
        in_hand: Tickets taken for a decision that is not made yet, so that none is lost if
            making it raises.
    """

    def __init__(self, *, max_threads: int, room: int) -> None:
        self.max_threads = max_threads
        self.room = room
        self.queued = 0
        self.threads_in_use = 0
        self.work_in_flight = 0
        self.crowd, self.crowd_at = 0, -inf  # the most work lately seen, waiting and in flight
        self.served = 0.0
        self.entry: tuple[float, float, int, Account] | None = None
        self.in_hand: list[list[Any]] = []
        self.lines: dict[float, Line] = {}
        self._priorities: list[float] = []

    def line(self, priority: float) -> Line:
        line = self.lines.get(priority)
        if line is None:
            line = self.lines[priority] = Line(self, priority)
            heapq.heappush(self._priorities, -priority)
        return line

    def top_line(self) -> Line | None:
        return self.lines[-self._priorities[0]] if self._priorities else None

    def drop_top_line(self) -> None:
        del self.lines[-heapq.heappop(self._priorities)]
