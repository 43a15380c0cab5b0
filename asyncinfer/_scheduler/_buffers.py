"""A pool of aligned buffers.

A buffer goes back to the pool when its *lease* is no longer referred to. The `with` block holds
the lease, and so does each run that was given the buffer or a view of it.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator
from typing import Any

import numpy as np

from .._tensors import Array
from ..backends import Backend

ALIGNMENT = 64
# Memory that is in use is the caller's to bound; this is what the pool keeps beyond that.
MAX_IDLE_BYTES = 256 << 20


class _Lease:
    __slots__ = ("__weakref__",)


def _owner(buffer: Any) -> int:
    """The same for a buffer and all views of it."""
    while isinstance(buffer, np.ndarray) and buffer.base is not None:
        buffer = buffer.base
        if isinstance(buffer, memoryview):
            buffer = buffer.obj
        elif not isinstance(buffer, np.ndarray):  # as_strided puts an object of its own between
            buffer = getattr(buffer, "base", buffer)
    return id(buffer)


class BufferPool:
    def __init__(self) -> None:
        self.leased: dict[int, weakref.ref[_Lease]] = {}
        self._lock = threading.Lock()
        # A lease can end anywhere, so it only leaves a note here and takes no lock.
        self._returned: deque[tuple[Hashable, Any, int]] = deque()
        self._idle: dict[Hashable, list[tuple[Any, int]]] = {}
        self._idle_bytes = 0

    def leases_of(self, values: Iterable[Any], depth: int = 2) -> list[object]:
        """Two levels deep is a sequence in a dict of inputs."""
        if not self.leased:
            return []
        leases: list[object] = []
        for value in values:
            if reference := self.leased.get(_owner(value)):
                leases.append(reference())
            elif depth and isinstance(value, list | tuple | dict):
                items = value.values() if isinstance(value, dict) else value
                leases += self.leases_of(items, depth - 1)
        return leases

    @contextlib.contextmanager
    def allocate(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], backend: Backend | None, pinned: bool
    ) -> Iterator[Any]:
        size = math.prod(shape) * dtype.itemsize
        key: Hashable
        if backend is None:
            size = _size_class(size)
            key = size
        else:
            key = backend, pinned, shape, dtype
        block = self._take(key)
        if block is None and backend is not None:
            block = backend.allocate(shape, dtype, pinned=pinned)
        elif block is None:
            block = np.zeros(size + ALIGNMENT, np.uint8)
        owner = _owner(block)

        def give_back(_: object) -> None:
            del self.leased[owner]
            self._returned.append((key, block, size))

        lease = _Lease()
        self.leased[owner] = weakref.ref(lease, give_back)
        try:
            yield block if backend is not None else _aligned_view(block, shape, dtype)
        finally:
            del lease
            with self._lock:
                self._shelve_returned()

    def _take(self, key: Hashable) -> Any:
        with self._lock:
            self._shelve_returned()
            return self._pop(key) if key in self._idle else None

    def _pop(self, key: Hashable) -> Any:
        block, size = self._idle[key].pop()
        self._idle_bytes -= size
        if not self._idle[key]:
            del self._idle[key]
        return block

    def _shelve_returned(self) -> None:
        while self._returned:
            key, block, size = self._returned.popleft()
            if size <= MAX_IDLE_BYTES:
                self._idle.setdefault(key, []).append((block, size))
                self._idle_bytes += size
        while self._idle_bytes > MAX_IDLE_BYTES:
            self._pop(next(iter(self._idle)))

    def clear(self) -> None:
        with self._lock:
            self._returned.clear()
            self._idle.clear()
            self._idle_bytes = 0


def _size_class(size: int) -> int:
    """Sizes within an eighth of each other share blocks."""
    step = max(1 << max(size.bit_length() - 4, 0), ALIGNMENT)
    return -(-size // step) * step


def _aligned_view(block: Array, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.ndarray(shape, dtype, block, -block.ctypes.data % ALIGNMENT)
