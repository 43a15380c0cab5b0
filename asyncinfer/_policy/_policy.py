"""Decides the next engine call whenever a worker is free.

The most urgent line goes first and, among equals, the graph that has had the least engine time. A
line that has been passed over for long gets one call regardless. The call starts from the line's
oldest request, and takes in as many others as pay. It never waits for more to arrive.
"""

from __future__ import annotations

import heapq
from collections import OrderedDict
from math import inf
from typing import Any

import attrs

from ._costs import CALL_OVERHEAD
from ._deadlines import Shelf
from ._dividing import rows_for_each_worker, rows_of_short_parts
from ._grouping import Groups, gather, padded_work, relatives
from ._placement import Demand, Way, has_room
from ._queues import SHELVED, Account, Bucket, Line, Ticket, tie_breaker

# How long a batch may take; less while more urgent callers are about, who would wait for it.
LONGEST_BATCH = 0.05
LONGEST_BATCH_UNDER_PRESSURE = 0.01
PRESSURE_MEMORY = 2.0
SAME_URGENCY = 1e-3  # the stages of a pipeline differ by less
# A batch takes at most this share of the time that its oldest member was given.
SHARE_OF_DEADLINE = 0.25
STARVED_AFTER_CALLS = 16
STARVED_AFTER_SECONDS = 0.25
# Below this, a second worker costs more to wake than it saves.
WORTH_SHARING = 200e-6
# A second batch must also save more than Python spends on it. It saves half of the engine's time,
# and lets half of the callers resume meanwhile.
CALLER_SECONDS = 4e-6
SHORT_BATCH = 0.01
CROWD_MEMORY = 2 * SHORT_BATCH
CALM_CALLS_TO_WIDEN = 2


@attrs.define(eq=False)
class Decision:
    """One engine call to make.

    Attributes:
        part_rows: If not 0, cut the one request into parts of this many rows, and add those.
        probe_rows: If not 0, it would be cut into parts of this many rows, had a probe allowed it.
        trial: Repeat the call this way, and compare the answers.
        widen: Have the route get ready for calls with all threads.
    """

    groups: Groups
    way: Way
    work: int
    expected_seconds: float
    part_rows: int = 0
    probe_rows: int = 0
    trial: Way | None = None
    widen: bool = False


class Policy:
    def __init__(self, threads: int) -> None:
        self.threads = self.free_threads = threads
        self.shelf = Shelf()
        # Accounts with a backend that needs none of our threads.
        self.offloading: set[Account] = set()
        self._ready: list[tuple[float, float, int, Account]] = []
        self._last_served: OrderedDict[Line, tuple[float, int]] = OrderedDict()
        self._calls = 0
        self._calm_calls = CALM_CALLS_TO_WIDEN
        self._served_floor = 0.0
        self._peak_priority, self._peak_at = -inf, -inf

    @property
    def wants_worker(self) -> bool:
        """Whether `next` may have something to give."""
        return bool(self._ready and (self.free_threads or self.offloading))

    def has_waiting(self, account: Account, now: float) -> bool:
        """Whether any request may have a claim on a thread that this account is using."""
        # An account that is at its own limit is not among the ready ones.
        return bool(self._ready or account.queued) or self.shelf.due_at <= now

    def add(self, bucket: Bucket, ticket: Ticket) -> None:
        """Queue a request. If this raises, it is not queued."""
        if not bucket.listed:
            self._list(bucket, ticket.arrived)
        bucket.tickets.append(ticket)
        bucket.account.queued += 1
        if ticket.deadline != inf:
            bucket.has_deadlines = True

    def _list(self, bucket: Bucket, now: float) -> None:
        account = bucket.account
        line = account.line(bucket.priority)
        line.add(bucket, now)
        self._last_served.setdefault(line, (now, self._calls))
        if line.priority >= self._peak_priority or now - self._peak_at > PRESSURE_MEMORY:
            self._peak_priority, self._peak_at = line.priority, now
        if account.entry is None or -line.priority < account.entry[0]:
            self._enter(account, line.priority)

    def add_alike(self, bucket: Bucket, tickets: list[Any]) -> None:
        """Queue requests that have no deadlines."""
        self.add(bucket, tickets[0])
        bucket.tickets.extend(tickets[1:])
        bucket.account.queued += len(tickets) - 1

    def withdraw(self, bucket: Bucket, ticket: Ticket, new_place: object) -> None:
        """Take a queued or shelved request out."""
        shelved, ticket.place = ticket.place is SHELVED, new_place
        bucket.account.queued -= 1
        if not shelved:
            bucket.note_withdrawal()

    def evict(self, account: Account, new_place: object) -> list[Any]:
        """Take out every request of the account that has not started."""
        tickets = [ticket for bucket, ticket in self.shelf.waiting() if bucket.account is account]
        tickets += [ticket for taken in account.in_hand for ticket in taken]
        for line in account.lines.values():
            for bucket in line.buckets():
                tickets += bucket.tickets
                bucket.tickets.clear()
                bucket.withdrawn = 0
        account.in_hand.clear()
        account.queued = 0
        self._most_urgent(account)
        waiting = [t for t in dict.fromkeys(tickets) if t.place is None or t.place is SHELVED]
        for ticket in waiting:
            ticket.place = new_place
        return waiting

    def next(self, now: float) -> Decision | None:
        """The call to make now, if any. Report its end to `finished`, unless it has parts."""
        for bucket, ticket in self.shelf.take_reprieved(now):
            ticket.place, ticket.deadline = None, inf
            bucket.account.queued -= 1
            self.add(bucket, ticket)
        if not self.free_threads:
            return self._next_offloaded(now)

        decision = self._next_starved(now)
        while decision is None and self._ready:
            entry = heapq.heappop(self._ready)
            account = entry[3]
            if entry is not account.entry:
                continue
            account.entry = None
            line = self._most_urgent(account)
            if line is None:
                continue
            if line.priority != -entry[0]:
                self._enter(account, line.priority)
                continue
            self._served_floor = entry[1]
            decision = self._decide(line, now)
            if decision is not None or line.oldest() is None:
                self._offer(account)
            elif not account.work_in_flight:
                # It needs more threads than are free. Those behind it wait too, or it would starve.
                self._offer(account)
                return self._next_offloaded(now)
            # Otherwise it is at its own limit, and the end of its own call offers it again.
        return decision

    def finished(self, decision: Decision, seconds: float | None, now: float) -> None:
        """A call has ended. `seconds` is None if it says nothing of what such calls cost."""
        way = decision.way
        lead = decision.groups[0][0]
        account = lead.account
        self.free_threads += way.threads
        account.threads_in_use -= way.threads
        account.work_in_flight -= decision.work
        way.route.in_flight -= 1
        if decision.trial is not None:
            decision.trial.route.in_flight -= 1
        if account.entry is None:
            self._offer(account)
        if seconds is not None:
            lead.placement.record(way, decision.work, seconds, now)
            account.served += seconds * max(way.threads, 1) - decision.expected_seconds
            if len(decision.groups) == 1 and way is lead.placement.ways[0]:
                lead.note_call(decision.work // lead.work, seconds)
        if not lead.is_part:  # parts run side by side even for a lone caller
            crowded = self._ready or self.free_threads < self.threads
            self._calm_calls = 0 if crowded else self._calm_calls + 1

    def _enter(self, account: Account, priority: float) -> None:
        # Time spent idle earns no credit.
        account.served = max(account.served, self._served_floor)
        account.entry = -priority, account.served, next(tie_breaker), account
        heapq.heappush(self._ready, account.entry)

    def _offer(self, account: Account) -> None:
        line = self._most_urgent(account) if account.lines else None
        if line is not None:
            self._enter(account, line.priority)

    def _most_urgent(self, account: Account) -> Line | None:
        while (line := account.top_line()) is not None and line.oldest() is None:
            account.drop_top_line()
            self._last_served.pop(line, None)
        return line

    def _next_starved(self, now: float) -> Decision | None:
        while len(self._last_served) > 1:
            line, (since, calls) = next(iter(self._last_served.items()))
            if line.oldest() is None:
                del self._last_served[line]
                continue
            if now - since < STARVED_AFTER_SECONDS or self._calls - calls < STARVED_AFTER_CALLS:
                return None
            # However many lines are starving, urgent work loses only one call in so many.
            if self._calls % STARVED_AFTER_CALLS:
                return None
            self._note_served(line, now)
            return self._decide(line, now)
        return None

    def _next_offloaded(self, now: float) -> Decision | None:
        for account in self.offloading:
            line = self._most_urgent(account)
            if line is not None and (decision := self._decide(line, now)) is not None:
                return decision
        return None

    def _note_served(self, line: Line, now: float) -> None:
        self._last_served[line] = now, self._calls
        self._last_served.move_to_end(line)

    def _decide(self, line: Line, now: float) -> Decision | None:
        while (lead := line.oldest()) is not None:
            placement, account = lead.placement, lead.account
            merges = lead.family is not None and placement.max_requests > 1
            others, count, work = [], 1, lead.work
            if merges and account.queued > 1:
                others = relatives(lead, line.families[lead.family])
                count = len(lead) + sum(map(len, others))
                work = len(lead) * lead.work + sum([len(other) * other.work for other in others])
            first: Ticket = lead.tickets[0]
            outranked = self._peak_priority - line.priority > SAME_URGENCY
            pressed = outranked and now - self._peak_at < PRESSURE_MEMORY
            longest = LONGEST_BATCH_UNDER_PRESSURE if pressed else LONGEST_BATCH
            duration = min(longest, (first.deadline - first.arrived) * SHARE_OF_DEADLINE)
            alone = account.queued == 1 and self._is_calm()

            way = self._choose(lead, work, duration, alone, now)
            if way is None:
                return None
            account.in_hand.clear()
            if count == 1:
                groups, has_deadlines = [(lead, lead.take(1))], lead.has_deadlines
            else:
                limit = self._limit(lead, way, work, duration, now)
                groups = gather(lead, others, limit, way.curve)
                has_deadlines = any(bucket.has_deadlines for bucket, _ in groups)
            if has_deadlines:
                left = len(lead) + sum(map(len, others))
                backlog = left > sum([len(tickets) for _, tickets in groups])
                if not self.shelf.screen(groups, way.curve, backlog, now):
                    continue
            work = lead.work * len(groups[0][1]) if len(groups) == 1 else padded_work(groups)
            decision = Decision(groups, way, work, way.curve.seconds(work))
            divisible = lead.divisible and merges and work == lead.work
            if divisible:
                decision.part_rows = rows_of_short_parts(lead, longest)
            if alone and not decision.part_rows:
                decision.widen = placement.wants_widening(way, work)
                if divisible and not decision.widen:
                    rows = rows_for_each_worker(lead, way)
                    if lead.is_confirmed:
                        decision.part_rows = rows
                    else:
                        decision.probe_rows = rows
            if not decision.part_rows:
                if len(placement.routes) > 1:
                    decision.trial = placement.trial(work // lead.row_work, now)
                self._note_served(line, now)
                self._reserve(decision, account)
            for _, tickets in groups:
                account.queued -= len(tickets)
            return decision
        return None

    def _is_calm(self) -> bool:
        idle = self.free_threads == self.threads and not self._ready
        return idle and self._calm_calls >= CALM_CALLS_TO_WIDEN

    def _choose(
        self, lead: Bucket, work: int, duration: float, alone: bool, now: float
    ) -> Way | None:
        placement, account = lead.placement, lead.account
        free = min(self.free_threads, account.max_threads - account.threads_in_use)
        first_way = placement.ways[0]
        if len(placement.ways) == 1:
            return first_way if has_room(first_way, free) else None
        if alone and (way := placement.recall(lead.work)):
            return way
        unhurried = lead.tickets[0].deadline - now > 10 * first_way.curve.seconds(lead.work)
        share = max(lead.work, min(work, (work + account.work_in_flight) // placement.widest))
        rows = work // lead.row_work
        demand = Demand(share, lead.work, rows, duration, free, alone, unhurried, lead.prefers)
        return placement.choose(demand, now)

    def _limit(self, lead: Bucket, way: Way, waiting: int, duration: float, now: float) -> int:
        """The most work for a batch: what pays, but no more than one worker's share of it all."""
        curve = way.curve
        limit = curve.next_work(duration, lead.work, waiting)
        account = lead.account
        divisible_seconds = curve.seconds(waiting) - curve.fixed_seconds
        crowd = waiting + account.work_in_flight
        saving = (divisible_seconds + CALLER_SECONDS * waiting / lead.work) / 2
        if divisible_seconds > WORTH_SHARING and saving > CALL_OVERHEAD:
            # Callers who have just been answered are likely to be on their way back. Short batches
            # that left them out of the count would be halved again at every round.
            if crowd >= account.crowd or now - account.crowd_at > CROWD_MEMORY:
                account.crowd, account.crowd_at = crowd, now
            if divisible_seconds < SHORT_BATCH:
                crowd = account.crowd
            workers = way.route.slots or max(lead.placement.widest // way.threads, 1)
            limit = min(limit, -(-crowd // (workers * lead.work)) * lead.work)
        # A batch goes a little over the limit, to spare the last few a call of their own.
        crumbs = limit < waiting <= limit * 9 // 8 and len(lead) * lead.work == waiting
        return waiting if crumbs else limit

    def _reserve(self, decision: Decision, account: Account) -> None:
        way = decision.way
        account.served += decision.expected_seconds
        account.threads_in_use += way.threads
        account.work_in_flight += decision.work
        self.free_threads -= way.threads
        self._calls += 1
        way.route.in_flight += 1
        if decision.trial is not None:
            decision.trial.route.in_flight += 1
