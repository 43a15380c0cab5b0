"""Takes callers' requests in and out of the policy's queues. `Server` is the workers' side.

One lock guards the policy, the counts, and the `place` of each admitted request. Workers take it
twice for a batch: to pull it, and to settle it. Engines run, and callers are woken, outside it.
Callers take it to join a queue, unless a worker is sure to look: then they leave their requests
among the *arrivals*, which whoever next needs the queues to be complete collects in one go.

A request is settled exactly once: by its batch or its gatherer, by `withdraw` or by `evict`,
whichever comes first.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Sequence
from itertools import groupby
from math import inf
from operator import attrgetter
from time import monotonic

from .._errors import OverloadedError
from .._loop import Departure, LoopPort, Port
from .._policy import Account, Policy
from ._gathering import Gathering
from ._hooks import Hooks
from ._lifetimes import Lifetimes
from ._program import Program
from ._request import ABANDONED, SETTLED, WAITING, Batch, Request, own_copy, translated
from ._server import Server
from ._workers import Workers

TURN_SECONDS = 0.001
# A submitted run cannot see whether others are about to come, so it must be worth it if they are.
CHEAPER_THAN_QUEUING = 50e-6
# The engine time of all the calls that one turn of a loop makes itself, for any number of graphs.
MOST_SECONDS_ON_A_LOOP = 0.005

_kind_of = attrgetter("kind")


class Scheduler:
    def __init__(self, name: str, threads: int, hooks: Hooks, idle_seconds: float = inf) -> None:
        self.lock = threading.Lock()
        self.policy = Policy(threads)
        self.hooks = hooks
        self._released_at = -inf
        self.arrivals: list[Request] = []
        self.passing_checkpoint = 0  # callers who mean to make a call on their own loop next
        self.server = Server(self)
        self.workers = Workers(name, self.lock, self.server.work, idle_seconds)
        self.lifetimes = Lifetimes(self)

    def suits_loop(self, seconds: float) -> bool:
        """Whether a loop should make a call this long, beside those that it means to already."""
        together = seconds * (self.passing_checkpoint + 1)
        return seconds < self.workers.hop_seconds and together < MOST_SECONDS_ON_A_LOOP

    def admit(self, request: Request) -> None:
        """Queue a request whose `port` is set, or raise why not. It is woken when it is settled."""
        request.arrived = monotonic()
        with self.lock:
            refused = self.collect() if self.arrivals else []  # they came first
            queued = self._queue(request)
            if not self.workers.looking and self.policy.wants_worker:
                refused += self._summon()
        if refused:
            self.deliver(refused)
        if not queued and request.error is not None:
            raise request.error

    def see_to_arrivals(self, account: Account) -> None:
        """Queue the arrivals, unless a busy worker will and the newest one's account has room."""
        # A worker collects only after it has ceased to be busy, and a close only after it has taken
        # the room away.
        all_busy = not (self.policy.free_threads or self.policy.offloading)
        if not all_busy or len(self.arrivals) + account.queued > account.room:
            self.admit_arrivals()

    def admit_all(self, requests: Sequence[Request]) -> None:
        """`admit` for requests with no deadlines. One that is refused is woken with the reason."""
        if requests:
            self.add_arrivals(requests)
            self.admit_arrivals()

    def add_arrivals(self, requests: Sequence[Request]) -> None:
        now = monotonic()
        for request in requests:
            request.arrived = now
        self.arrivals.extend(requests)

    def admit_arrivals(self) -> None:
        with self.lock:
            refused = self.collect()
            if self.policy.wants_worker:
                refused += self._summon()
        if refused:
            self.deliver(refused)

    def collect(self) -> list[Request]:
        """With the lock held, queue the arrivals. `deliver` those that this returns, after."""
        refused = []
        arrived = self.arrivals[:]
        del self.arrivals[: len(arrived)]  # others may have joined them since
        for kind, alike in groupby(arrived, _kind_of):
            requests = list(alike)
            account = kind.account
            if account.queued + len(requests) <= account.room and not kind.program.drained:
                with contextlib.suppress(Exception):  # one by one, each is given the error
                    self.policy.add_alike(kind, requests)
                    kind.tally.admitted += len(requests)
                    continue
            refused += [request for request in requests if not self._queue(request)]
        return refused

    def _queue(self, request: Request) -> bool:
        """With the lock held, queue a request or else settle it with the reason."""
        kind = request.kind
        try:
            if kind.account.queued >= kind.account.room or kind.program.drained:
                kind = self._redirect(request).kind
            self.policy.add(kind, request)
        except Exception as error:
            request.place, request.error = SETTLED, translated(kind.program, error)
            return False
        kind.tally.admitted += 1
        return True

    def _summon(self) -> list[Request]:
        """With the lock held, get a worker to look. `deliver` those that this returns, after."""
        try:
            self.workers.summon()
        except RuntimeError as error:  # the process may start no more threads
            if not any(program.batches for program in self.lifetimes.programs):
                return self.server.evict_all(error)
        return []

    def _redirect(self, request: Request) -> Request:
        """Refuse a request, or move it on if it was made for a model that was just swapped out."""
        program = request.kind.program
        live = self.lifetimes.live(program)
        # The parts of one divided request must not crowd out other callers.
        if live.account.queued - live.part_tally.queued >= live.account.room:
            live.tally.rejected += 1
            raise OverloadedError(
                f"{live.name}: {live.account.room:,} requests are queued, which is max_queued"
            )
        if live is not program:
            inputs = request.kind.name_inputs(*request.values)
            request.kind = live.request(inputs, request.kind.terms).kind
        return request

    def reserve(self, request: Request) -> None:
        """Accept a request that waits on fences. `release` queues it."""
        request.arrived = monotonic()
        with self.lock:
            program = self.lifetimes.live(request.kind.program)
            request.kind, request.place = program.unread, WAITING
            program.waiting[request] = None
            program.tally.admitted += 1
            program.tally.waiting += 1

    def release(self, ready: Sequence[tuple[Request, Request, bool]]) -> None:
        """Queue reserved requests together.

        Each comes with a freshly made one that has its inputs, and with whether it had fences.
        """
        now = monotonic()
        if len(ready) == 1:
            request, made, was_fenced = ready[0]
            # A worker has other callers to wake, so a chain goes through the queue now and then.
            in_turn = now - self._released_at < TURN_SECONDS and self.workers.includes_caller()
            longest = self.workers.hop_seconds if in_turn else CHEAPER_THAN_QUEUING
            if (in_turn or not was_fenced) and self._run_at_once(request, made, now, longest):
                return
        self._released_at = now
        refused = []
        with self.lock:
            for request, made, _ in ready:
                if request.place is not WAITING:
                    continue
                kind = made.kind
                del kind.program.waiting[request]
                kind.tally.waiting -= 1
                request.kind, request.values, request.arrived = kind, made.values, now
                request.place = None
                kind.tally.admitted -= 1
                if not self._queue(request):
                    refused.append(request)
                    self.lifetimes.check_drained(kind.program)
            if not self.workers.looking and self.policy.wants_worker:
                refused += self._summon()
        if refused:
            self.deliver(refused)

    def _run_at_once(self, request: Request, made: Request, now: float, longest: float) -> bool:
        """With nothing else waiting, a tiny run costs less than queuing it would."""
        kind = made.kind
        program, tally = kind.program, kind.tally
        if self.arrivals or self.policy.wants_worker:
            return False
        with self.lock:
            wanted = request.place is WAITING and request.deadline > now
            if not (wanted and program.may_inline(kind, 1, longest)):
                return False
            request.place = SETTLED  # from here it is too late to withdraw it
            del program.waiting[request]
            tally.waiting -= 1
            tally.running += 1
        made.extras = request.extras
        answered = False
        try:
            answered = program.run_inline(made)
        finally:  # after Ctrl-C too it must be where a cancellation can find it
            with self.lock:
                tally.running -= 1
                if answered:
                    request.kind, request.answer = kind, made.answer
                    tally.admitted -= 1  # it is counted among the inline runs
                    self.lifetimes.check_drained(program)
                else:
                    request.place = WAITING
                    program.waiting[request] = None
                    tally.waiting += 1
        if answered:
            self.deliver([request])
        return answered

    def withdraw(self, request: Request, error: BaseException = ABANDONED) -> Departure:
        """End a request early. Only one that has not started can be given an error."""
        stop = None
        if self.arrivals:
            self.admit_arrivals()
        with self.lock:
            place, kind = request.place, request.kind
            if place is SETTLED or (isinstance(place, Batch) and place.is_settled):
                return Departure.TOO_LATE
            if isinstance(place, Batch):
                if request not in place.leavers:
                    place.staying -= 1
                stop = None if place.staying else place.call.stop
                if place.borrowing:
                    place.leavers.add(request)
                else:
                    request.place = SETTLED
                    kind.tally.running -= 1
            elif isinstance(place, Gathering):
                request.place = SETTLED
                del place.followers[request]
                kind.tally.admitted += 1
            elif place is WAITING:
                request.place = SETTLED
                del kind.program.waiting[request]
                kind.tally.waiting -= 1
            else:
                self.policy.withdraw(kind, request, SETTLED)
                request.values = ()
            left = request.place is SETTLED
            if left:
                self._count_early_end(request, error)
                self.lifetimes.check_drained(kind.program)
        if stop is not None:
            stop()
        if not left:
            return Departure.WHEN_WOKEN
        if self.hooks.observers:
            self.hooks.report([request], None, monotonic())
        request.extras = None
        return Departure.NOW

    def _count_early_end(self, request: Request, error: BaseException) -> None:
        request.error = error
        if error is ABANDONED:
            request.kind.tally.cancelled += 1
        else:
            request.kind.tally.failed += 1

    def evict(self, program: Program, error: BaseException) -> list[Request]:
        """With the lock held, fail what the program's graph has queued. `deliver` them after."""
        evicted = self.policy.evict(program.account, SETTLED)
        for request in evicted:
            self._count_early_end(request, own_copy(error))
        return evicted

    def deliver(self, requests: Sequence[Request], batch: Batch | None = None) -> None:
        """Wake the callers of settled requests, once for each loop."""
        if self.hooks.observers:
            self.hooks.report(requests, batch, monotonic())
        if not requests:
            return
        port = batch.port if batch is not None else None
        if port is None:
            port = requests[0].port
            for request in requests:
                if request.extras is not None:
                    request.extras = None
                if request.port is not port:
                    port = None
        if batch is not None and batch.uncut is not None:
            if batch.is_settled and isinstance(port, LoopPort):  # none has left, so the order holds
                port.wake(requests, batch.hand_out)
                return
            batch.hand_out(batch.requests, 0)
        if port is not None:
            port.wake(requests)
            return
        by_port: dict[Port, list[Request]] = {}
        for request in requests:
            by_port.setdefault(request.port, []).append(request)
        with contextlib.ExitStack() as waking:  # one port's fault must not strand the others
            for port, alike in by_port.items():
                waking.callback(port.wake, alike)
