"""The ways to call a graph or a function. It stays the same while its program is swapped."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, Generic, TypeVar

from .._loop import uninterrupted
from ..backends import RunOptions
from ._calling import prepare, settled, settled_in_time, time_limit, timed_out
from ._fences import flattened
from ._lanes import Lane
from ._program import Program
from ._request import PLAIN, Extras, Request, Terms
from ._runs import Run, arm, producers
from ._statistics import Tally
from ._supervisor import Supervisor, as_fences, supervise

P = TypeVar("P", bound=Program)
Out = Mapping[str, Any] | None
# A longer one changes nothing for a cheap request, which is taken out of the queue when it passes.
SHORT_TIMEOUT = 0.05


class Endpoint(Generic[P]):
    def __init__(self, program: P) -> None:
        self.program = program
        self.scheduler = program.scheduler
        self.programs = [program]  # those that are, or may still be, in use
        self._past = Tally()
        with self.scheduler.lock:
            self.scheduler.lifetimes.add(program)

    def terms(
        self,
        inputs: Any = None,
        outputs: Sequence[str] | None = None,
        out: Out = None,
        priority: float = 0,
        options: RunOptions | None = None,
    ) -> Terms:
        if outputs is None and out is None and options is None and priority == 0:
            return PLAIN
        return self.program.terms(inputs, outputs, out, _checked(priority), options)

    def with_priority(self, terms: Terms, priority: float) -> Terms:
        return terms._replace(priority=_checked(priority)) if priority else terms

    @uninterrupted
    async def call(
        self,
        inputs: Any,
        terms: Terms = PLAIN,
        out: Out = None,
        after: Any = (),
        timeout: float | None = None,
    ) -> Any:
        program = self.program
        request = None if after else program.known(inputs, terms)
        if request is None:
            if after or producers(inputs):
                return await self._call_after_fences(inputs, terms, out, after, timeout)
            request = await prepare(program, inputs, terms)
        if out:
            self._attach(request, out)
        if timeout is None:
            await settled(request)
        else:
            with time_limit(program.name, timeout):
                await settled(request, timed=timeout < SHORT_TIMEOUT)
        if request.error is not None:
            raise request.error
        return request.answer

    async def _call_after_fences(
        self, inputs: Any, terms: Terms, out: Out, after: Any, timeout: float | None
    ) -> Any:
        fences, relays = as_fences(after)
        run = Run(self.program, inputs, terms, out, fences, defer=False)
        supervisor = Supervisor(None, timeout, relays)
        supervisor.adopt(run, propagate=False)
        await supervisor.watch()
        return await run._outcome()

    def call_sync(
        self, inputs: Any, terms: Terms, out: Out, after: Any, timeout: float | None
    ) -> Any:
        program = self.program
        request = None if after else program.known(inputs, terms)
        if request is None:
            if after or producers(inputs):
                return self._call_sync_after_fences(inputs, terms, out, after, timeout)
            request = program.request(inputs, terms)
        if out:
            self._attach(request, out)
        if not settled_in_time(request, timeout):
            raise timed_out(self.program.name, timeout)
        if request.error is not None:
            raise request.error
        return request.answer

    def _call_sync_after_fences(
        self, inputs: Any, terms: Terms, out: Out, after: Any, timeout: float | None
    ) -> Any:
        run = Run(self.program, inputs, terms, out, flattened([after]), defer=False)
        try:
            arm([run], math.inf if timeout is None else monotonic() + timeout)
            if not run._settles_within(timeout):
                raise timed_out(self.program.name, timeout)
        finally:
            run.cancel()
            run._settles_within(None)
        if run._error is not None:
            raise run._error
        return run._answer_on_host()

    def _attach(self, request: Request, out: Mapping[str, Any]) -> None:
        extras = request.extras = request.extras or Extras()
        extras.out = dict(out)
        extras.leases += self.scheduler.hooks.pool.leases_of(out.values())

    @uninterrupted
    def submit(
        self,
        nursery: Any,
        inputs: Any,
        terms: Terms,
        out: Out,
        after: Any,
        timeout: float | None,
        lane: Lane | None,
        propagate: bool,
    ) -> Run:
        if not isinstance(lane, Lane | None):
            raise TypeError(f"lane must come from runtime.lane(), got {lane!r}")
        fences, relays = as_fences(after)
        run = Run(self.program, inputs, terms, out and dict(out), fences, defer=lane is not None)
        if lane is not None:
            run._fences[lane._append(run)] = None
        supervise(nursery, run, propagate, timeout, relays)
        return run

    def hold(self) -> P:
        """The present program, kept through swaps until it is let go."""
        with self.scheduler.lock:
            self.scheduler.lifetimes.live(self.program).holders += 1
            return self.program

    def swap(self, program: P) -> None:
        self.scheduler.admit_arrivals()  # only once they are counted do they keep the old one
        with self.scheduler.lock:
            for old in [old for old in self.programs if old.drained]:
                self._past.absorb(old.tally)
                self.programs.remove(old)
            self.scheduler.lifetimes.add(program, replacing=self.program)
            self.programs.append(program)
            self.program = program

    def tally(self) -> Tally:
        if self.scheduler.arrivals:
            self.scheduler.admit_arrivals()
        total = Tally()
        with self.scheduler.lock:
            for tally in (self._past, *(program.tally for program in self.programs)):
                total.absorb(tally)
        return total

    def refuse(self, reason: str) -> list[Request]:
        """The first half of closing. Pass what it returns to the scheduler's `deliver`."""
        return self.scheduler.lifetimes.refuse(self.programs, reason)

    def release(self) -> None:
        """The second half, which blocks until the engines have stopped."""
        self.scheduler.lifetimes.release_when_drained(list(self.programs))


def _checked(priority: float) -> float:
    if not math.isfinite(priority):
        raise ValueError(f"priority must be a finite number, got {priority}")
    return priority
