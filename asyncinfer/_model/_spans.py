"""Bytes that stay where they are, in memory or on disk, until they are needed."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath
from typing import BinaryIO, Protocol, TypeAlias

import attrs

from .._errors import InvalidModelError

_COPY_BYTES = 4 << 20


class Sliceable(Protocol):
    def __getitem__(self, where: slice, /) -> bytes | memoryview: ...


@attrs.frozen
class Span:
    """A stretch of a buffer or file."""

    data: Sliceable
    start: int
    stop: int

    @classmethod
    def of(cls, buffer: bytes | memoryview) -> Span:
        return cls(memoryview(buffer), 0, len(buffer))

    def __len__(self) -> int:
        return self.stop - self.start

    def read(self) -> bytes | memoryview:
        return self.data[self.start : self.stop]

    def head(self, size: int) -> bytes:
        return bytes(self.data[self.start : min(self.start + size, self.stop)])


Piece: TypeAlias = bytes | Span


def chunks(pieces: Iterable[Piece]) -> Iterator[bytes | memoryview]:
    for piece in pieces:
        if isinstance(piece, bytes):
            yield piece
        else:
            for start in range(piece.start, piece.stop, _COPY_BYTES):
                yield piece.data[start : min(start + _COPY_BYTES, piece.stop)]


@attrs.frozen
class OpenFile:
    """A file read by slices.

    A memory map would hold the GIL through every page fault, and kill the process if the file
    were rewritten meanwhile.
    """

    file: BinaryIO

    def __getitem__(self, where: slice, /) -> bytes:
        self.file.seek(where.start)
        data = self.file.read(where.stop - where.start)
        if len(data) != where.stop - where.start:
            raise InvalidModelError(f"{self.file.name} was truncated while it was being read")
        return data


@attrs.frozen
class Stamp:
    """Tells one version of a file from the next."""

    size: int
    modified: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)

    @classmethod
    def find(cls, path: Path) -> Stamp | None:
        return cls.of(path.stat()) if os.path.isfile(path) else None


@attrs.frozen
class WeightsFile:
    """A file of external weights, as it was when its model was read. It may have been absent."""

    model: str
    location: str
    path: Path | None
    stamp: Stamp | None

    @classmethod
    def beside(cls, model: str, model_path: Path | None, location: str) -> WeightsFile:
        outside = InvalidModelError(
            f"{model}: the weights location {location!r} is outside the model's folder"
        )
        # Windows's rules for a path are the wider ones, and a model should mean the same anywhere.
        written = PureWindowsPath(location)
        if written.anchor or ".." in written.parts or "\0" in location:
            raise outside
        if model_path is None:
            return cls(model, location, None, None)
        path = model_path.parent / location
        # In a Hugging Face cache the model and its weights are both links into a folder of blobs.
        homes = Path(os.path.realpath(model_path.parent)), Path(os.path.realpath(model_path)).parent
        if not any(map(Path(os.path.realpath(path)).is_relative_to, homes)):
            raise outside
        return cls(model, location, path, Stamp.find(path))

    def checked_path(self) -> Path:
        if self.path is None:
            raise InvalidModelError(
                f"{self.model}: its weights are in the file {self.location!r}, which a model "
                "given in memory has no folder to find in; load it by path"
            )
        now = Stamp.find(self.path)
        if now is None:
            raise InvalidModelError(f"{self.model}: the weights file {self.path} is missing")
        if now != self.stamp:
            raise InvalidModelError(
                f"{self.model}: the weights file {self.path} has changed since the model was read"
            )
        return self.path

    def __getitem__(self, where: slice, /) -> bytes:
        with self.checked_path().open("rb") as file:
            return OpenFile(file)[where]
