"""Pulls items from any iterable without holding the loop, and closes it afterwards."""

from __future__ import annotations

import abc
import contextvars
import threading
from collections import deque
from collections.abc import AsyncIterable, Iterable
from functools import partial
from itertools import islice
from typing import Any

import anyio
import numpy as np

from .._loop import Bell, in_thread

# A thread that is stuck in `next()` cannot be interrupted. After this long it is left to close
# the source by itself, when that call returns.
PATIENCE = 1.0


class Source(abc.ABC):
    @abc.abstractmethod
    async def pull(self, most: int) -> list[Any]:
        """At least one item and at most `most`, or none at the end. Raises what the source does."""

    async def aclose(self) -> None:  # noqa: B027
        pass


def source_of(iterable: Iterable[Any] | AsyncIterable[Any]) -> Source:
    if isinstance(iterable, AsyncIterable):
        return _AsyncSource(iterable)
    if type(iterable) in (list, tuple, range, np.ndarray):
        return _MemorySource(iterable)
    if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
        raise TypeError(f"map needs an iterable or an async iterable, got {iterable!r}")
    return _BlockingSource(iterable)


class _MemorySource(Source):
    def __init__(self, items: Iterable[Any]) -> None:
        self._items = iter(items)

    async def pull(self, most: int) -> list[Any]:
        return list(islice(self._items, most))


class _AsyncSource(Source):
    def __init__(self, iterable: AsyncIterable[Any]) -> None:
        self._items = aiter(iterable)

    async def pull(self, most: int) -> list[Any]:
        try:
            return [await anext(self._items)]
        except StopAsyncIteration:
            return []

    async def aclose(self) -> None:
        if hasattr(self._items, "aclose"):
            with anyio.CancelScope(shield=True):
                await self._items.aclose()


class _BlockingSource(Source):
    """One thread does all the pulling and the closing, and never runs ahead of what is allowed."""

    def __init__(self, iterable: Iterable[Any]) -> None:
        self._pulled: deque[Any] = deque()
        self._taken = 0
        self._allowed = 0
        self._ended = self._closing = False
        self._error: BaseException | None = None
        self._arrival = Bell()
        self._permission = threading.Event()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run,
            args=(self._work, iterable),
            name="asyncinfer-source",
            daemon=True,
        )
        self._thread.start()

    def _work(self, iterable: Iterable[Any]) -> None:
        try:
            items = iter(iterable)
            try:
                count = 0
                while self._may_pull(count):
                    self._pulled.append(next(items))
                    self._arrival.ring()
                    count += 1
            except StopIteration:
                pass
            finally:
                if hasattr(items, "close"):
                    items.close()
        except BaseException as error:
            self._error = error
        finally:
            self._ended = True
            self._arrival.ring()

    def _may_pull(self, count: int) -> bool:
        while count >= self._allowed and not self._closing:
            self._permission.wait()
            self._permission.clear()
        return not self._closing

    async def pull(self, most: int) -> list[Any]:
        if self._taken + most > self._allowed:
            self._allowed = self._taken + most
            self._permission.set()
        while not (self._pulled or self._ended):
            await self._arrival.wait()
        items = [self._pulled.popleft() for _ in range(min(most, len(self._pulled)))]
        self._taken += len(items)
        if not items and self._error is not None:
            raise self._error
        return items

    async def aclose(self) -> None:
        self._closing = True
        self._permission.set()
        await in_thread(partial(self._thread.join, PATIENCE))
