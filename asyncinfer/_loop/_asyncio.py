"""The seam on asyncio and uvloop."""

from __future__ import annotations

import asyncio
import contextlib
import types
from collections.abc import Callable, Generator, Iterator, Sequence
from threading import get_ident
from typing import Any

import anyio
import attrs
import sniffio

from ._port import Departure, LoopPort, Waiter


@attrs.frozen
class _Interruption:
    woken: asyncio.Future[None] | None

    async def wait_out(self) -> asyncio.CancelledError | None:
        """Wait until the task may leave, and return any cancellation that came meanwhile."""
        # The shield stops anyio from cancelling again on every turn of the loop. It does not
        # stop Task.cancel(), which then wins: a cancel scope would swallow the first one.
        later = None
        while self.woken is not None and not self.woken.done():
            with anyio.CancelScope(shield=True):
                try:
                    await asyncio.shield(self.woken)
                except asyncio.CancelledError as error:
                    later = error
        return later


class AsyncioPort(LoopPort):
    def __init__(self) -> None:
        super().__init__(library=None, thread=None)
        self._loop = asyncio.get_running_loop()
        # A task asks what woke it for its result, and asks a real future the most quickly.
        self._done = self._loop.create_future()
        self._done.set_result(None)

    def wake_here(self, waiters: Sequence[Waiter]) -> None:
        self._finished.append((waiters, None, 0))
        self._loop.call_soon(self._drain)

    def _call_soon(self, callback: Callable[[], None]) -> None:
        with contextlib.suppress(RuntimeError):
            self._loop.call_soon_threadsafe(callback)

    def _resume(self, waiters: Iterator[Waiter]) -> None:
        done = self._done
        self.thread = get_ident()
        try:
            for waiter in waiters:
                waiter.context.run(waiter.task, done)
        finally:
            self.thread = None

    def is_current(self) -> bool:
        # Trio's guest mode runs its tasks on an asyncio loop.
        return asyncio._get_running_loop() is self._loop and sniffio.thread_local.name != "trio"

    @types.coroutine
    def park(self, waiter: Waiter) -> Generator[Any, None, None]:
        waiter._loop = self._loop
        try:
            yield waiter
            return
        except asyncio.CancelledError as error:
            if waiter.interruption is None:
                raise
            first = error
        # Outside the handler: anyio knows its own cancellation even as the context of another.
        try:
            raise (yield from waiter.interruption.wait_out().__await__()) or first
        finally:
            del first

    def interrupt(self, waiter: Waiter, message: object) -> bool:
        """`Future.cancel` for a waiter. On False, the task raises by itself once it is woken."""
        if waiter.interruption is not None:
            return True
        departure = waiter.abandon()
        if departure is Departure.TOO_LATE:
            return False
        cancelled = self._loop.create_future()
        cancelled.cancel(message)  # anyio knows its own cancellations by their message
        self._loop.call_soon(waiter.task, cancelled, context=waiter.context)
        woken = None
        if departure is Departure.WHEN_WOKEN:
            woken = self._loop.create_future()
            waiter.task = lambda _: woken.set_result(None)
        waiter.interruption = _Interruption(woken)
        return True

    def time_left(self) -> float:
        # asyncio's own timeouts cannot be seen, but anyio's can.
        return anyio.current_effective_deadline() - self._loop.time()
