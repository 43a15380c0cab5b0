"""How a map gets one item going: as a bare request where it can, or else as a task."""

from __future__ import annotations

import abc
import sys
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import anyio
import attrs

from .._loop import Bell, Departure, uninterrupted
from .._scheduler import Endpoint, Request, prepare
from ._stages import failure_of

if TYPE_CHECKING:
    from anyio.abc import TaskGroup

# By default, a graph's map keeps about this much in flight.
WINDOW_SECONDS = 0.5
WINDOW_BYTES = 64 << 20
WINDOW_ITEMS = 2048


class Slot(Protocol):
    """One item of a map, from its entry until it is yielded. A request is its own slot."""

    item: Any
    woken: bool
    answer: Any
    error: BaseException | None


@attrs.define(eq=False)
class _PlainSlot:
    item: Any
    error: BaseException | None = None
    answer: Any = None
    woken: bool = False


class Starter(abc.ABC):
    """Attributes are set by the map, before it starts anything."""

    tasks: TaskGroup
    entered: Callable[[Sequence[Slot]], None]  # in the order of the items, before they can finish
    finished: Callable[[Sequence[Slot]], None]  # any thread may call it

    @abc.abstractmethod
    def window(self) -> int:
        """How many items to keep in flight, if the user has not said."""

    @abc.abstractmethod
    async def start(self, items: Sequence[Any]) -> None: ...

    def stop(self, slots: Iterable[Slot]) -> None:  # noqa: B027
        """Stop whatever cancelling `tasks` does not."""

    async def stopped(self, slots: Iterable[Slot]) -> None:  # noqa: B027
        """Wait until no engine has any of these items."""


class RequestStarter(Starter):
    def __init__(self, endpoint: Endpoint[Any], priority: float) -> None:
        self._endpoint = endpoint
        self._terms = endpoint.terms(priority=priority)
        self._item_bytes = 0
        self._item_seconds = 0.0
        self._woken = Bell()

    def window(self) -> int:
        account = self._endpoint.program.account
        threads = account.max_threads
        fitting = 0
        if self._item_bytes:
            by_time = WINDOW_SECONDS * threads / max(self._item_seconds, 1e-9)
            fitting = int(min(WINDOW_ITEMS, WINDOW_BYTES / self._item_bytes, by_time))
        return max(min(max(fitting, 4 * threads), account.room), 1)

    @uninterrupted
    async def start(self, items: Sequence[Any]) -> None:
        endpoint, terms = self._endpoint, self._terms
        requests: list[Request] = []
        for item in items:
            program = endpoint.program  # it may be swapped while an item is converted
            try:
                request = program.known(item, terms) if type(item) is dict else None
                if request is None:
                    inputs = program.inputs_from(item)
                    request = program.known(inputs, terms)
                    if request is None and program.is_slow_to_convert(inputs):
                        self._admit(requests)  # those before it must not wait
                        request = await prepare(program, inputs, terms)
                    request = request or program.request(inputs, terms)
            except Exception as error:
                self._admit(requests)
                refused = [_PlainSlot(item, error)]
                self.entered(refused)
                self.finished(refused)
                continue
            request.port, request.item = self, item
            requests.append(request)
        self._admit(requests)

    def _admit(self, requests: list[Request]) -> None:
        self.entered(requests)
        self._endpoint.scheduler.admit_all(requests)
        requests.clear()

    def wake(self, requests: Sequence[Request]) -> None:
        self._measure(requests[0])
        self.finished(requests)
        self._woken.ring()

    def _measure(self, request: Request) -> None:
        if request.error is None:
            answer, kind = request.answer, request.kind
            values = *request.values, *(answer.values() if isinstance(answer, dict) else [answer])
            size = 1 + sum(map(_bytes_of, values))
            self._item_bytes = max(self._item_bytes, size)
            curve = kind.placement.ways[0].curve
            self._item_seconds = curve.seconds(8 * kind.work) / 8

    def stop(self, slots: Iterable[Slot]) -> None:
        for slot in slots:
            if isinstance(slot, Request) and not slot.woken and slot.abandon() is Departure.NOW:
                slot.woken = True

    async def stopped(self, slots: Iterable[Slot]) -> None:
        interruption = None
        with anyio.CancelScope(shield=True):
            for slot in slots:
                while not slot.woken:
                    try:
                        await self._woken.wait()
                    except anyio.get_cancelled_exc_class() as error:  # no shield stops Task.cancel
                        interruption = error
        if interruption is not None:
            raise interruption


def _bytes_of(value: Any) -> int:
    size = getattr(value, "nbytes", None)
    return size if isinstance(size, int) else sys.getsizeof(value, 0)


class TaskStarter(Starter):
    def __init__(self, enter: Callable[[Any], Callable[[], Awaitable[Any]]], window: int) -> None:
        """`enter` is called in the order of the items, and returns the item's work."""
        self._enter = enter
        self._window = window

    def window(self) -> int:
        return self._window

    async def start(self, items: Sequence[Any]) -> None:
        slots = [*map(_PlainSlot, items)]
        self.entered(slots)
        for slot in slots:
            self.tasks.start_soon(self._work, slot, self._enter(slot.item))

    async def _work(self, slot: Slot, work: Callable[[], Awaitable[Any]]) -> None:
        try:
            slot.answer = await work()
        except BaseException as error:
            slot.error = failure_of(error)
        self.finished([slot])
