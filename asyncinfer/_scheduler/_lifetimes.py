"""When a scheduler's programs begin, are swapped and end.

A program that has been swapped or closed is *drained* once nothing uses it. Only then are its
engines released, since an engine that is freed in mid-call takes the process with it.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from ._hooks import logger
from ._program import Program
from ._request import SETTLED, Request
from ._statistics import Tally

if TYPE_CHECKING:
    from ._scheduler import Scheduler


class Lifetimes:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._changed = threading.Condition(scheduler.lock)
        self.programs: dict[Program, None] = {}
        self.closed = self.disowned = False

    def add(self, program: Program, replacing: Program | None = None) -> None:
        """With the lock held."""
        if replacing is not None and replacing.closed_because:
            raise replacing.closed_error()
        self.programs[program] = None
        if any(route.slots for route in program.placement.routes):
            self._scheduler.policy.offloading.add(program.account)
        if replacing is not None:
            replacing.successor = program
            self.check_drained(replacing)

    def live(self, program: Program) -> Program:
        """With the lock held: the program, or its successor if it has been let go."""
        while program.drained and program.successor is not None:
            program = program.successor
        if program.closed_because:
            raise program.closed_error()
        return program

    def let_go(self, program: Program) -> None:
        if self._scheduler.arrivals:  # a step among them must keep the program
            self._scheduler.admit_arrivals()
        with self._scheduler.lock:
            program.holders -= 1
            self.check_drained(program)

    def end_gathering(self, program: Program) -> None:
        program.gatherings -= 1
        if program.successor is not None:  # a swap sets this before it reads the count
            with self._scheduler.lock:
                self.check_drained(program)

    def start_errand(self, program: Program, errand: Callable[[], None]) -> None:
        """With the lock held, run `errand` on its own thread, keeping the program meanwhile."""

        def run() -> None:
            try:
                errand()
            except Exception:
                logger.exception("%s: upkeep failed", program.name)
            with self._scheduler.lock:
                program.busy -= 1
                self.check_drained(program)

        self._scheduler.workers.start_errand(run)
        program.busy += 1

    def check_drained(self, program: Program) -> None:
        """With the lock held, after anything has stopped using the program."""
        closing = program.closed_because
        if program.drained or not (closing or program.successor):
            return
        is_held = program.holders or program.gatherings
        if program.busy or program.tally.unsettled or (is_held and not closing):
            return
        program.drained = True
        self._changed.notify_all()
        if not closing:
            # With no thread to be had, it is released when the runtime closes.
            with contextlib.suppress(RuntimeError):
                self._scheduler.workers.start_errand(lambda: self._release(program))

    def _release(self, program: Program) -> None:
        with program.release_lock:
            program.release()
        with self._scheduler.lock:
            self.programs.pop(program, None)

    def refuse(self, programs: Iterable[Program], reason: str) -> list[Request]:
        """Take no more work for these, and fail what has not started. `deliver` those after."""
        with self._scheduler.lock:
            ended = self._scheduler.collect()
            programs = [program for program in programs if not program.closed_because]
            for program in programs:
                program.closed_because = reason
                program.account.room = 0
                self._scheduler.policy.offloading.discard(program.account)
                for request in program.waiting:
                    request.place, request.error = SETTLED, program.closed_error()
                ended += program.waiting
                _fail_waiting(program.tally)
                program.waiting.clear()
                ended += self._scheduler.evict(program, program.closed_error())
            calls = [batch.call for program in programs for batch in program.batches]
            for program in programs:
                self.check_drained(program)
        self._scheduler.admit_arrivals()  # other graphs' requests, which still need a worker
        for call in calls:
            call.stop()
        return ended

    def release_when_drained(self, programs: Iterable[Program]) -> None:
        """Block until these refused programs are released."""
        for program in programs:
            with self._changed:
                while not program.drained:
                    self._changed.wait()
            self._release(program)

    def end_workers(self) -> None:
        with self._scheduler.lock:
            self.closed = True
            self._scheduler.workers.wake_all()
        self._scheduler.workers.join()

    def disown(self, reason: str) -> None:
        """In the child of a fork, which has none of our threads and may have the lock held."""
        self.disowned = True
        self._scheduler.lock = threading.Lock()
        self._scheduler.arrivals.clear()
        self._scheduler.workers.looking = 1  # so that none is ever started on the parent's queues
        for program in self.programs:
            program.costly = True  # so that no request is left among the arrivals
            program.closed_because = reason
            program.account.room = 0


def _fail_waiting(tally: Tally) -> None:
    tally.failed += tally.waiting
    tally.waiting = 0
