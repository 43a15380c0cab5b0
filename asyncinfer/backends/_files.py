"""Private copies of a model's files, which neither follow the user's nor outlive the process."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from .._errors import BackendUnavailableError, RunError
from .._model._scratch import scratch_folder
from .._model._source import ModelSource
from ._contract import Call

_CHUNK_BYTES = 1 << 20


def _copy(source: IO[bytes], target: IO[bytes], call: Call) -> None:
    buffer = memoryview(bytearray(_CHUNK_BYTES))
    source.seek(0)
    while size := source.readinto(buffer):  # type: ignore[attr-defined]
        if call.stopped:
            raise RunError("the load was stopped")
        target.write(buffer[:size])
    target.flush()


class Snapshot:
    """A model's files as they were at its load, held open with no name on disk."""

    def __init__(self, source: ModelSource) -> None:
        self.source_name = source.name
        self._folder, self._model_name = os.path.split(os.fsdecode(source.location))
        self._external = source.external_files
        self._files: dict[str, IO[bytes]] = {}

    def take_model(self, call: Call) -> None:
        """Copy a model that is a single file."""
        self._take(self._model_name, tempfile.TemporaryFile(), call)  # noqa: SIM115

    def take_into(self, folder: Path, suffix: bytes, call: Call) -> str:
        """Copy the model, with `suffix` appended, and its weights to `folder`; return its path."""
        for name in dict.fromkeys(map(os.path.normpath, [self._model_name, *self._external])):
            self._take(name, _create(folder / name), call)
        self._files[self._model_name].write(suffix)
        self._files[self._model_name].flush()
        return str(folder / self._model_name)

    def _take(self, name: str, target: IO[bytes], call: Call) -> None:
        self._files[name] = target
        with open(os.path.join(self._folder, name), "rb") as source:
            _copy(source, target, call)

    def restore(self, folder: Path) -> str:
        """Write the files to `folder`, and return the model's path."""
        for name, source in self._files.items():
            with _create(folder / name) as target:
                _copy(source, target, Call())
        return str(folder / self._model_name)

    def close(self) -> None:
        while self._files:
            with contextlib.suppress(OSError):  # a full disk fails the last flush again
                self._files.popitem()[1].close()


@contextlib.contextmanager
def private_copy(snapshot: Snapshot, suffix: bytes, call: Call) -> Iterator[str]:
    """Take `snapshot`, and give the block a path to it."""
    with contextlib.ExitStack() as stack:
        try:
            path = snapshot.take_into(stack.enter_context(scratch_folder()), suffix, call)
        except OSError as error:
            raise BackendUnavailableError(
                f"{snapshot.source_name}: cannot copy it to the temporary folder (TMPDIR): {error}"
            ) from error
        yield path


def _create(path: Path) -> IO[bytes]:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.open("x+b")
