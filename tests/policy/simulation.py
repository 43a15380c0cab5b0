"""Drives the policy in virtual time, with calls whose cost is a given function."""

import heapq
import itertools
from math import inf

import attrs

from asyncinfer._policy import Account, Bucket, Placement, Policy, Route, Standing

STARTED = "started"


@attrs.define(eq=False)
class Ticket:
    bucket: Bucket
    arrived: float
    deadline: float
    then: object
    place: object = None
    ended: float = inf


class SimulatedGraph:
    """`cost(work, way)` is the seconds that a call takes."""

    def __init__(
        self, simulation, cost, *, batches=True, routes=("cpu",), max_threads=None, wide=False
    ):
        threads = max_threads or simulation.policy.threads
        self.cost = cost
        self.account = Account(max_threads=threads, room=10**9)
        routes = [Route(r) if isinstance(r, str) else r for r in routes]
        for route in routes:
            route.standing = Standing.TRUSTED
        if any(route.slots for route in routes):
            simulation.policy.offloading.add(self.account)
        self.placement = Placement(routes, widest=threads, predictable=True)
        self.placement.max_requests = 1024 if batches else 1
        if wide:
            self.placement.add_wide(routes[0])
        self.calls = []
        self._buckets = {}
        simulation.graphs[self.account] = self

    def bucket(self, length=1, priority=0, family="all", rows=1):
        made = Bucket(
            self.account,
            self.placement,
            priority=priority,
            family=family,
            rows=rows,
            work=length * rows,
            divisible=rows > 1,
        )
        made.is_confirmed = True
        return self._buckets.setdefault((length, priority, family, rows), made)


@attrs.frozen
class Call:
    started: float
    seconds: float
    requests: int
    decision: object


class Simulation:
    def __init__(self, threads):
        self.policy = Policy(threads)
        self.now = 0.0
        self.graphs = {}
        self.tickets = []
        self._events = []
        self._order = itertools.count()

    def at(self, time, action):
        heapq.heappush(self._events, (time, next(self._order), action))

    def send(self, bucket, allowed=inf, then=None):
        ticket = Ticket(bucket, self.now, self.now + allowed, then)
        self.tickets.append(ticket)
        self.policy.add(bucket, ticket)
        if allowed != inf:
            self.at(ticket.deadline, lambda: self._give_up(ticket))
        return ticket

    def _give_up(self, ticket):
        if ticket.place is not STARTED:
            self.policy.withdraw(ticket.bucket, ticket, "gone")

    def callers(self, count, choose_bucket, until=inf):
        def again():
            if self.now < until:
                self.send(choose_bucket(), then=again)

        for _ in range(count):
            again()

    def run(self, until):
        while True:
            while (decision := self.policy.next(self.now)) is not None:
                self._start(decision)
            assert self.policy.free_threads >= 0
            if not self._events or self._events[0][0] > until:
                self.now = until
                return
            self.now, _, action = heapq.heappop(self._events)
            action()

    def _start(self, decision):
        tickets = [ticket for _, alike in decision.groups for ticket in alike]
        for ticket in tickets:
            assert ticket.place is None
            ticket.place = STARTED
        lead = tickets[0].bucket
        graph = self.graphs[lead.account]
        if decision.part_rows:
            part = graph.bucket(lead.row_work, family="parts", rows=decision.part_rows)
            part.divisible, part.is_part = False, True
            parts = [self.send(part) for _ in range(0, lead.rows, decision.part_rows)]

            def end_part():
                if all(part.ended < inf for part in parts) and tickets[0].ended == inf:
                    self._end(tickets)

            for part in parts:
                part.then = end_part
            return
        seconds = graph.cost(decision.work, decision.way)
        graph.calls.append(Call(self.now, seconds, len(tickets), decision))

        def end():
            self.policy.finished(decision, seconds, self.now)
            self._end(tickets)

        self.at(self.now + seconds, end)

    def _end(self, tickets):
        for ticket in tickets:
            ticket.ended = self.now
            if ticket.then:
                ticket.then()

    def answered(self, since=0.0):
        return [t for t in self.tickets if since <= t.ended <= min(t.deadline, self.now)]
