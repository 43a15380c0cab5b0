"""The seam for plain threads, and the way for a task to wait on a thread."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

from ._current import current_port
from ._interrupts import CtrlCPutOff, uninterrupted
from ._port import Departure, Waiter

T = TypeVar("T")


class _ThreadPort:
    def wake(self, waiters: Sequence[Waiter]) -> None:
        for waiter in waiters:
            waiter.woken = True
            waiter.task.release()


THREADS = _ThreadPort()


def block(waiter: Waiter, publish: Callable[[], object], timeout: float | None = None) -> bool:
    """Publish `waiter`, and block until it is woken. False means that time ran out.

    A timeout or Ctrl-C abandons the work, as a cancellation does.
    """
    waiter.port = THREADS
    waiter.task = woken = threading.Lock()
    woken.acquire()
    published = finished = False
    try:
        with CtrlCPutOff():
            publish()
            published = True
        limit = -1 if timeout is None else min(max(timeout, 0), threading.TIMEOUT_MAX)
        finished = woken.acquire(timeout=limit)
    finally:
        if published and not finished:
            with CtrlCPutOff():
                departure = waiter.abandon()
            # Even finished work is complete only at its wake-up, which Ctrl-C may have just missed.
            if departure is not Departure.NOW and not waiter.woken:
                woken.acquire()
            finished = departure is Departure.TOO_LATE
    return finished


class _Errand(Waiter):
    __slots__ = ("_stop",)

    def __init__(self, stop: Callable[[], object]) -> None:
        self._stop = stop

    def abandon(self) -> Departure:
        self._stop()
        return Departure.WHEN_WOKEN


@uninterrupted
async def in_thread(job: Callable[[], T], stop: Callable[[], object] = lambda: None) -> T:
    """Run `job` on a new thread, even in a cancelled scope.

    A cancellation calls `stop`, and is raised only once `job` has ended. anyio's `to_thread`
    leaves the thread running when an asyncio task is cancelled.
    """
    errand = _Errand(stop)
    errand.port = port = current_port()
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)
        port.wake([errand])

    thread = threading.Thread(target=work, name="asyncinfer-errand", daemon=True)
    thread.start()
    try:
        await port.park(errand)
    finally:
        if outcome.done():
            thread.join()
    return outcome.result()
