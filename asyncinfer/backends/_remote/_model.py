"""Keeps a copy of a model's files, and sends them to workers.

A worker may be started long after the load, on a machine with another disk, when the user's files
are gone or hold another model. So they are copied into one nameless temporary file, which nothing
can change and which cannot outlive the process. They move in chunks, which keeps the GIL free and
lets a load be stopped on the way.
"""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from ..._errors import RunError
from .._contract import Call
from ._protocol import Link

if TYPE_CHECKING:
    from ..._model._source import ModelSource

CHUNK_BYTES = 4 << 20


def check_not_stopped(name: str, call: Call) -> None:
    if call.stopped:
        raise RunError(f"{name}: the call was stopped")


class ModelCopy:
    def __init__(self, source: ModelSource, call: Call) -> None:
        self.name = source.name
        self._lock = threading.Lock()
        self._chunks: list[tuple[str, int, int]] = []  # file, offset, size
        with contextlib.ExitStack() as on_failure:
            self._store = on_failure.enter_context(tempfile.TemporaryFile())
            if isinstance(source.location, bytes):
                self._main_file = "model.onnx"
                self._keep(self._main_file, io.BytesIO(source.location), call)
            else:
                path = Path(source.location)
                self._main_file = path.name
                for file in {path.name, *map(os.path.normpath, source.external_files)}:
                    with (path.parent / file).open("rb") as stream:
                        self._keep(Path(file).as_posix(), stream, call)
            on_failure.pop_all()

    def _keep(self, file: str, stream: BinaryIO, call: Call) -> None:
        size = CHUNK_BYTES
        while size == CHUNK_BYTES:
            check_not_stopped(self.name, call)
            offset = self._store.tell()
            size = self._store.write(stream.read(CHUNK_BYTES))
            self._chunks.append((file, offset, size))

    def ask(self, link: Link, call: Call, method: str, *arguments: object) -> Any:
        """Send the model to a worker, then make a request about it."""
        try:
            for file, offset, size in self._chunks:
                check_not_stopped(self.name, call)
                with self._lock:
                    self._store.seek(offset)
                    chunk = np.frombuffer(self._store.read(size), np.uint8)
                link.ask("append", file, values=[chunk], call=call)
        except Exception:
            if not link.ended:
                link.ask("discard", call=call)
            raise
        link.shrink()
        return link.ask(method, self.name, self._main_file, *arguments, call=call)

    def close(self) -> None:
        self._store.close()
