"""Ties runs to a task, so that they have its deadline, its cancellation and its nursery.

Runs that are submitted to a nursery in one turn of the loop share one child task. It sleeps until
they have all ended or one has failed, so a chain of runs never wakes the loop on its way.
"""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from math import inf
from time import monotonic
from typing import Any

import anyio

from .._errors import ClosedError
from .._loop import Departure, Waiter, current_port, uninterrupted
from ._calling import timed_out
from ._fences import LOCK, Event, Fence, FenceState, cascade, hand_over
from ._runs import Run, arm

# By id of nursery: the supervisor whose task has not had its first step.
_unstarted: dict[int, Supervisor] = {}

# A loop's own event, and the fence that stands for it.
Relay = tuple[Any, Event]


def as_fences(after: Any) -> tuple[list[Fence], list[Relay]]:
    fences, relays = [], []
    for item in (after,) if isinstance(after, Fence) or hasattr(after, "is_set") else after:
        if isinstance(item, Fence):
            fences.append(item)
        elif type(item).__module__.partition(".")[0] not in ("trio", "asyncio", "anyio"):
            raise TypeError(f"after takes fences and the loop's own events, got {item!r}")
        elif not item.is_set():
            relays.append((item, Event()))
            fences.append(relays[-1][1])
    return fences, relays


class Supervisor(Waiter):
    def __init__(
        self, nursery: Any = None, timeout: float | None = None, relays: Sequence[Relay] = ()
    ) -> None:
        self._nursery = nursery
        self._timeout = timeout
        self._relays = relays
        self._time_limit: anyio.CancelScope | None = None
        self._runs: dict[Run, bool] = {}  # those that have not ended: whether each propagates
        self._errors: list[BaseException] = []
        self._reported_closing = False
        self._parked = False

    def adopt(self, run: Run, propagate: bool) -> None:
        self._runs[run] = propagate
        run._subscribe(self._run_ended)

    def _run_ended(self, run: Run) -> None:
        with LOCK:
            if self._runs.pop(run) and run._failed_by_itself and run._error is not None:
                closing = isinstance(run._error, ClosedError)
                if not (closing and self._reported_closing):
                    self._errors.append(run._error)
                self._reported_closing |= closing
            if not self._parked or (self._runs and not self._errors):
                return
            self._parked = False
        hand_over(self.port.wake, self)

    def abandon(self) -> Departure:
        self._stop_all()
        return Departure.WHEN_WOKEN

    def _stop_all(self) -> None:
        late = self._time_limit is not None and self._time_limit.cancel_called
        with LOCK:
            # Last first: none may become ready because an earlier one has ended.
            runs = list(reversed(self._runs))
        cascade([(self._time_out if late else Run.cancel, run) for run in runs])

    def _time_out(self, run: Run) -> None:
        error = timed_out(run._program.name, self._timeout)
        run._stop(FenceState.FAILED, error, error)

    @uninterrupted
    async def watch(self) -> None:
        """Arm the runs, and return when all have ended. A cancellation stops them first."""
        self._take_no_more()
        try:
            if self._relays:
                async with anyio.create_task_group() as relaying:
                    for relay in self._relays:
                        relaying.start_soon(_relay, *relay)
                    await self._watch_in_time()
                    relaying.cancel_scope.cancel()
            else:
                await self._watch_in_time()
        finally:
            self._stop_all()

    async def _watch_in_time(self) -> None:
        if self._timeout is None:
            await self._watch()
        else:
            with anyio.move_on_after(self._timeout) as self._time_limit:
                await self._watch()

    async def _watch(self) -> None:
        port = self.port = current_port()
        left = port.time_left()
        if left != -inf:
            with LOCK:
                runs = list(self._runs)
            arm(runs, monotonic() + left)
        cancellation = None
        while True:
            with LOCK:
                errors, self._errors = self._errors, []
                parks = self._parked = bool(self._runs) and not errors
            for error in errors:
                # Another task raises it, as this one may have runs to wait for yet. An asyncio
                # task group that is failing already takes no new task.
                with contextlib.suppress(RuntimeError):
                    _spawn(self._nursery, _raise, error)
            if parks:
                self.rearm()
                try:
                    await port.park(self)
                except (anyio.get_cancelled_exc_class(), KeyboardInterrupt) as caught:
                    cancellation = cancellation or caught
            elif not errors:
                break
        if cancellation is not None:
            raise cancellation

    def _take_no_more(self) -> None:
        if _unstarted.get(id(self._nursery)) is self:
            del _unstarted[id(self._nursery)]

    def _task_ended(self, _: object = None) -> None:
        self._take_no_more()
        self._stop_all()


def supervise(
    nursery: Any, run: Run, propagate: bool, timeout: float | None, relays: Sequence[Relay]
) -> None:
    """Make `run` a child of a trio nursery, or of an anyio or asyncio task group."""
    sharing = timeout is None and not relays
    supervisor = _unstarted.get(id(nursery)) if sharing else None
    if supervisor is not None:
        supervisor.adopt(run, propagate)
        return
    supervisor = Supervisor(nursery, timeout, relays)
    supervisor.adopt(run, propagate)
    if sharing:
        _unstarted[id(nursery)] = supervisor
    try:
        task = _spawn(nursery, supervisor.watch)
    except BaseException:
        supervisor._task_ended()
        raise
    if task is not None:
        # asyncio can cancel a task before its first step, and then none of its code runs.
        task.add_done_callback(supervisor._task_ended)


def _spawn(nursery: Any, function: Callable[..., Awaitable[None]], *args: Any) -> Any:
    """Start a child task, and return it if it is asyncio's."""
    if hasattr(nursery, "start_soon"):
        nursery.start_soon(function, *args)
        return None
    if not hasattr(nursery, "create_task"):
        raise TypeError(f"expected a nursery or a task group, got {nursery!r}")
    coroutine: Any = function(*args)
    try:
        return nursery.create_task(coroutine)
    except BaseException:
        coroutine.close()
        raise


async def _raise(error: BaseException) -> None:
    raise error


async def _relay(theirs: Any, ours: Event) -> None:
    await theirs.wait()
    ours.signal()
