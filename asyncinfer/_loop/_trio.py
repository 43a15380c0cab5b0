"""The seam on trio."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from math import inf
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


class TrioPort(LoopPort):
    checkpoint = staticmethod(trio.lowlevel.checkpoint)

    def __init__(self) -> None:
        super().__init__()
        self._token = current_trio_token()
        for function in PROTECTED:
            trio.lowlevel.enable_ki_protection(function)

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

    def park(self, waiter: Waiter) -> Awaitable[None]:
        waiter.task = current_task()
        return wait_task_rescheduled(waiter.abort)

    def interrupt(self, waiter: Waiter, raise_cancel: Callable[[], NoReturn]) -> Abort:
        if waiter.interruption is not None:  # Ctrl-C on top of a cancellation
            return Abort.FAILED
        departure = waiter.abandon()
        if departure is Departure.WHEN_WOKEN:
            waiter.interruption = raise_cancel
        return Abort.SUCCEEDED if departure is Departure.NOW else Abort.FAILED

    def time_left(self) -> float:
        deadline = trio.current_effective_deadline()
        return inf if deadline == inf else deadline - trio.current_time()
