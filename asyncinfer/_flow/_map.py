"""`map`: a bounded window of items in flight between a source and a consumer.

One task feeds the window from the source. The consumer frees it by taking results. Each rings the
other's bell only when there is a good amount to do, so an item costs no task switch of its own.
"""

from __future__ import annotations

import abc
import contextlib
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from time import monotonic
from typing import Any, Literal, Self

import anyio

from .._errors import ClosedError
from .._loop import Bell, checkpoint
from ._sources import Source, source_of
from ._stages import Stage, failure_of
from ._starters import Slot, Starter

# How long feeding or consuming may go on before other tasks get a turn.
TURN_SECONDS = 0.001
FIRST_AT_ONCE, MOST_AT_ONCE = 4, 256


class Mappable(abc.ABC):
    @abc.abstractmethod
    def _starter(self, priority: float) -> Starter: ...

    @abc.abstractmethod
    def _stage(self) -> Stage: ...

    def map(
        self,
        source: Iterable[Any] | AsyncIterable[Any],
        *,
        ordered: bool = True,
        window: int | None = None,
        overflow: Literal["wait", "latest"] = "wait",
        errors: Literal["raise", "return"] = "raise",
        with_inputs: bool = False,
        priority: float = 0,
    ) -> AbstractAsyncContextManager[Results]:
        """Run every item of `source`, in bounded memory. Use it with `async with`.

        Leaving the block, for whatever reason, stops everything in flight and closes the source.

        Args:
            source: An iterable or async iterable. Any iterable but a list, tuple, range or array
                is read on a thread, so it may block.
            ordered: Whether results come in the order of their items, or as they finish.
            window: The most items between the source and you. By default it follows their
                measured cost and size, and is 1 with `overflow="latest"`.
            overflow: With a full window, `"wait"` stops reading the source. `"latest"` reads on,
                keeps only the newest item, and counts the rest in `Results.dropped`.
            errors: `"return"` yields an item's exception in place of its result. An error of the
                source itself is always raised.
            with_inputs: Yield `(item, result)` pairs.
            priority: The priority of each item.
        """
        if window is not None and window < 1:
            raise ValueError(f"window must be at least 1, got {window}")
        if overflow not in ("wait", "latest"):
            raise ValueError(f'overflow must be "wait" or "latest", got {overflow!r}')
        if errors not in ("raise", "return"):
            raise ValueError(f'errors must be "raise" or "return", got {errors!r}')
        latest = overflow == "latest"
        window = window or (1 if latest else None)
        results = Results(self._starter(priority), ordered, window, errors == "raise", with_inputs)
        return results._open(source, latest)


class Results:
    """The results of a `map`. Iterate over it with `async for`, in one task.

    Attributes:
        dropped: How many items `overflow="latest"` has dropped.
    """

    def __init__(
        self, starter: Starter, ordered: bool, window: int | None, raises: bool, with_inputs: bool
    ) -> None:
        self.dropped = 0
        self._starter = starter
        self._ordered = ordered
        self._window = window
        self._raises = raises
        self._with_inputs = with_inputs
        # What the consumer takes from: all slots if ordered, else only those that are done.
        self._queue: deque[Slot] = deque()
        self._unordered: dict[Slot, None] = {}
        self._in_flight = self._queue if ordered else self._unordered
        self._refill_at = 0
        self._turn_ends = 0.0
        self._result_bell, self._room_bell = Bell(), Bell()
        self._doomed = self._fed = self._stopped = False
        self._source_error: BaseException | None = None
        starter.entered, starter.finished = self._entered, self._finished

    @contextlib.asynccontextmanager
    async def _open(self, iterable: Any, latest: bool) -> AsyncIterator[Self]:
        failure = None
        source = source_of(iterable)
        try:
            async with anyio.create_task_group() as self._starter.tasks:
                self._feeding = anyio.CancelScope()
                self._starter.tasks.start_soon(self._feed, source, latest)
                try:
                    yield self
                except anyio.get_cancelled_exc_class():
                    raise
                except BaseException as error:  # raised outside the group, which would wrap it
                    failure = error
                finally:
                    self._stop()
                    self._starter.tasks.cancel_scope.cancel()
        finally:
            try:
                await self._clean_up(source)
            finally:
                if failure is not None:  # it outranks a cancellation on the way out
                    raise failure

    async def _clean_up(self, source: Source) -> None:
        try:
            # Again, for items that the feeder was converting when it was cancelled.
            self._stop()
            await self._starter.stopped(self._in_flight)
        finally:
            self._in_flight.clear()
            self._queue.clear()
            await source.aclose()

    def _stop(self) -> None:
        self._stopped = True
        self._feeding.cancel()
        self._starter.stop(reversed(self._in_flight))

    def _entered(self, slots: Sequence[Slot]) -> None:
        if self._ordered:
            self._queue.extend(slots)
        else:
            self._unordered.update(dict.fromkeys(slots))

    def _finished(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            slot.woken = True
            if slot.error is not None and self._raises:
                self._doomed = True
        if not self._ordered:
            self._queue.extend(slots)
        self._result_bell.ring()

    async def _feed(self, source: Source, latest: bool) -> None:
        try:
            with self._feeding:
                await (self._feed_latest(source) if latest else self._feed_all(source))
        except BaseException as error:
            self._source_error = failure_of(error)
        self._fed = True
        self._result_bell.ring()

    async def _feed_all(self, source: Source) -> None:
        turn_ends, most = 0.0, FIRST_AT_ONCE
        while (room := await self._room()) and (items := await source.pull(min(room, most))):
            started = monotonic()
            await self._enter(items)
            now = monotonic()
            # Items that need converting enter fewer at a time, so that none holds the loop.
            slow = now - started > 2 * TURN_SECONDS
            most = max(len(items) // 2, 1) if slow else min(most + len(items), MOST_AT_ONCE)
            if now > turn_ends:
                await checkpoint()
                turn_ends = monotonic() + TURN_SECONDS

    async def _feed_latest(self, source: Source) -> None:
        newest: list[Any] = []
        arrival = Bell()
        ended = False

        async def read() -> None:
            nonlocal ended
            try:
                while not self._doomed and (items := await source.pull(1)):
                    self.dropped += len(newest)
                    newest[:] = items
                    arrival.ring()
                    await checkpoint()
            except BaseException as error:
                self._source_error = failure_of(error)
            ended = True
            arrival.ring()

        async with anyio.create_task_group() as reading:
            reading.start_soon(read)
            while await self._room() and (newest or not ended):
                await (self._enter([newest.pop()]) if newest else arrival.wait())
            reading.cancel_scope.cancel()

    async def _room(self) -> int:
        """How many more items may enter, once any may. 0 if an error is going to end the map."""
        while not (self._doomed or self._stopped):
            window = self._window or self._starter.window()
            self._refill_at = window - max(window // 4, 1)
            if len(self._in_flight) < window:
                return window - len(self._in_flight)
            await self._room_bell.wait()
        return 0

    async def _enter(self, items: list[Any]) -> None:
        if not self._stopped:
            await self._starter.start(items)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        queue, in_flight = self._queue, self._in_flight
        if len(in_flight) == self._refill_at or monotonic() > self._turn_ends:
            await self._take_turns()
        while not (queue and queue[0].woken) or self._stopped:
            if self._stopped:
                raise ClosedError("this map has ended")
            if self._fed and not in_flight:
                error, self._source_error = self._source_error, None
                raise error or StopAsyncIteration
            self._room_bell.ring()
            await self._result_bell.wait()
        slot = queue.popleft()
        if not self._ordered:
            del self._unordered[slot]
        if len(in_flight) == self._refill_at:
            self._room_bell.ring()
        if slot.error is None:
            result = slot.answer
        elif self._raises:
            self._stop()
            if isinstance(slot.error, StopAsyncIteration):  # it would pass for the end
                raise RuntimeError("a stage raised StopAsyncIteration") from slot.error
            raise slot.error
        else:
            result = slot.error
        return (slot.item, result) if self._with_inputs else result

    async def _take_turns(self) -> None:
        await checkpoint()
        self._turn_ends = monotonic() + TURN_SECONDS
