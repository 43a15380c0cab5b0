"""The seam on trio."""

from __future__ import annotations

import contextlib
import types
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from math import inf
from threading import get_ident, local
from typing import Any, NoReturn

import outcome
import sniffio
import trio
from trio.lowlevel import Abort, current_task, current_trio_token, reschedule, wait_task_rescheduled

from ._interrupts import PROTECTED
from ._port import Departure, LoopPort, Waiter


class _Nothing:
    """Stands for `outcome.Value(None)`, which is dear to make and can be used only once."""

    unwrap = type(None)


_NOTHING: Any = _Nothing()
SPARE_SEATS = 1024


class _Seat:
    """The message that puts a task to sleep, kept for the next one. Making it is most of a park."""

    __slots__ = ("message", "waiter")

    waiter: Any

    def __init__(self) -> None:
        sleep = wait_task_rescheduled(self._abort)
        self.message = sleep.send(None)
        sleep.close()

    def _abort(self, raise_cancel: Callable[[], NoReturn]) -> Abort:
        waiter = self.waiter
        if waiter.interruption is not None:  # Ctrl-C on top of a cancellation
            return Abort.FAILED
        departure = waiter.abandon()
        if departure is Departure.WHEN_WOKEN:
            waiter.interruption = raise_cancel
        return Abort.SUCCEEDED if departure is Departure.NOW else Abort.FAILED


class TrioPort(LoopPort):
    checkpoint = staticmethod(trio.lowlevel.checkpoint)

    def __init__(self) -> None:
        super().__init__(library="trio", thread=get_ident())
        trio.lowlevel.add_instrument(_Ending(self))
        # A guest run can be left unfinished by its thread, whose number then goes to another.
        self._until_thread_ends = local()
        self._until_thread_ends.ending = _Ending(self)
        self._token = current_trio_token()
        self._seats: deque[_Seat] = deque(maxlen=SPARE_SEATS)
        for function in PROTECTED:
            trio.lowlevel.enable_ki_protection(function)

    def wake_here(self, waiters: Sequence[Waiter]) -> None:
        self._resume(iter(waiters))

    def _call_soon(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(trio.RunFinishedError):
            self._token.run_sync_soon(callback)

    def _resume(self, waiters: Iterator[Waiter]) -> None:
        for waiter in waiters:
            if waiter.interruption is None:
                reschedule(waiter.task, _NOTHING)
            else:
                reschedule(waiter.task, outcome.capture(waiter.interruption))

    def is_current(self) -> bool:
        return sniffio.thread_local.name == "trio" and current_trio_token() is self._token

    @types.coroutine
    def park(self, waiter: Waiter) -> Generator[Any, Any, None]:
        seats = self._seats
        seat = seats.pop() if seats else _Seat()
        seat.waiter, waiter.task = waiter, current_task()
        woken_with = yield seat.message
        seat.waiter = None
        seats.append(seat)
        if woken_with is not _NOTHING:
            try:
                woken_with.unwrap()
            finally:
                del woken_with  # its error's traceback holds this frame

    def time_left(self) -> float:
        deadline = trio.current_effective_deadline()
        return inf if deadline == inf else deadline - trio.current_time()


class _Ending(trio.abc.Instrument):
    def __init__(self, port: TrioPort) -> None:
        self._port = port

    def after_run(self) -> None:
        self._port.thread = None

    __del__ = after_run


_PORT = trio.lowlevel.RunVar[TrioPort | None]("asyncinfer.port", None)


def port_of_this_run() -> TrioPort:
    port = _PORT.get() or TrioPort()
    _PORT.set(port)
    return port
