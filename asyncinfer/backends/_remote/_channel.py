"""Messages between a parent and its child, through shared memory.

The two take turns. The sender writes a message's arrays into a mapped file, then a pickle of the
rest, and rings the other with a few bytes on a socket. The file has no name, so it goes with the
last process that has it open, however that ends.
"""

from __future__ import annotations

import mmap
import os
import pickle
import socket
import struct
import tempfile
from typing import Any, BinaryIO

import numpy as np

from ..._tensors import Array
from ._protocol import Message, map_leaves

RESTING_BYTES = 1 << 20
ALIGNMENT = 64

# Where the pickle starts and ends, and the size of the file.
_RING = struct.Struct("3Q")
_NAME = "asyncinfer-shared"


def anonymous_memory() -> BinaryIO:
    # Builds of Python against an old C library, such as conda's, lack it even on Linux.
    if hasattr(os, "memfd_create"):
        # Unlike a file in /dev/shm, this is not bound by a container's 64 MB.
        descriptor = os.memfd_create(_NAME)
    else:
        descriptor, path = tempfile.mkstemp(prefix=_NAME)
        os.unlink(path)
    return open(descriptor, "r+b", buffering=0)


class Channel:
    def __init__(self, bell: socket.socket, memory: BinaryIO) -> None:
        self._bell = bell
        self._file = memory
        self._map: mmap.mmap | bytes = b""
        self._end = 0

    def send(self, message: Message, *, keep_last: bool = False) -> None:
        """With `keep_last`, views of the last message received stay good while this is written."""
        if not keep_last:
            self._end = 0
        head, values = message
        packed = [map_leaves(value, np.ndarray, self._pack) for value in values]
        data = pickle.dumps((head, packed), pickle.HIGHEST_PROTOCOL)
        start = self._reserve(len(data))
        memoryview(self._map)[start : self._end] = data
        self._bell.send(_RING.pack(start, self._end, len(self._map)), socket.MSG_NOSIGNAL)

    def receive(self, *, copy: bool) -> Message:
        """The next message. Unless copied, its arrays last only until the next one is written."""
        ring = self._bell.recv(_RING.size)
        if not ring:
            raise ConnectionResetError
        start, self._end, size = _RING.unpack(ring)
        if size != len(self._map):
            self._map = mmap.mmap(self._file.fileno(), size)
        head, packed = pickle.loads(self._map[start : self._end])
        unpack = self._copy if copy else self._view
        return head, [map_leaves(value, tuple, unpack) for value in packed]

    def shrink(self) -> None:
        if len(self._map) > RESTING_BYTES:
            self._resize(RESTING_BYTES)

    def close(self) -> None:
        self._map = b""
        self._file.close()
        self._bell.close()

    def _pack(self, array: Array) -> Any:
        """Write an array, and return a tuple that stands for it. No value holds a tuple."""
        dtype = array.dtype
        if dtype.hasobject:
            return array
        offset = self._reserve(array.nbytes)
        # Its code pickles much faster than a dtype, but only numpy's own types have one.
        place = (array.shape, dtype.char if dtype.isbuiltin == 1 else dtype, offset)
        self._view(place)[...] = array
        return place

    def _view(self, place: tuple[Any, ...]) -> Array:
        shape, dtype, offset = place
        return np.ndarray(shape, dtype, self._map, offset)

    def _copy(self, place: tuple[Any, ...]) -> Array:
        return self._view(place).copy()

    def _reserve(self, size: int) -> int:
        offset = self._end + -self._end % ALIGNMENT
        self._end = offset + size
        if self._end >= len(self._map):
            # Pages that are never touched cost nothing.
            self._resize(max(2 * self._end, RESTING_BYTES))
        return offset

    def _resize(self, size: int) -> None:
        self._file.truncate(size)
        # The old mapping is never closed by hand: it goes with the last array that views it.
        self._map = mmap.mmap(self._file.fileno(), size)
