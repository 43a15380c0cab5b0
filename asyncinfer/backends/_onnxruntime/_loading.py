"""Loads a model for one thread now, and for all threads if that is wanted later.

The engine fixes its thread count for each session, and two sessions take twice the memory unless
both map one saved copy of the optimised, prepacked weights. Saving that copy takes twice as long
as a load. So a load opens an ordinary session and keeps a snapshot of the model, and widening
saves the copy and opens both sessions on it.
"""

from __future__ import annotations

import contextlib
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ..._model._source import ModelSource
from .._contract import Call
from .._files import Snapshot, private_copy, scratch_folder
from .._native import release_free_memory
from ._settings import Opener

# Up to here a second copy of the weights is cheap, and parsing bytes holds the GIL only briefly.
SMALL_MODEL_BYTES = 4 << 20

Spare = bytes | Snapshot | None


def load(
    source: ModelSource, opener: Opener, suffix: bytes, threads: int, call: Call, *, spare: bool
) -> tuple[Any, Spare]:
    """An engine session on the model plus `suffix`, and if `spare`, the means to open another."""
    location = source.location
    is_whole = not source.external_files
    if isinstance(location, str) and is_whole and os.path.getsize(location) <= SMALL_MODEL_BYTES:
        location = Path(location).read_bytes()
    if isinstance(location, bytes):
        model = location + suffix
        return opener.open(model, threads, call), model if spare else None
    snapshot = Snapshot(source)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(snapshot.close)
        if suffix or not is_whole:
            # The engine maps external weights, so a write to the user's file would change answers.
            with private_copy(snapshot, suffix, call) as path:
                session = opener.open(path, threads, call)
        elif spare:
            with ThreadPoolExecutor(1, "asyncinfer-snapshot") as pool:
                copying = pool.submit(snapshot.take_model, call)
                session = opener.open(location, threads, call)
            # With no room for the copy the model still runs, on one thread a call.
            spare = copying.exception() is None
        else:
            session = opener.open(location, threads, call)
        if spare:
            cleanup.pop_all()
    weakref.finalize(session._sess, release_free_memory).atexit = False
    return session, snapshot if spare else None


def open_pair(opener: Opener, snapshot: Snapshot, threads: int) -> tuple[Any, Any]:
    """A one-thread session and a wide one that share their weights."""
    with contextlib.closing(snapshot), scratch_folder() as folder:
        shared = str(folder / "shared.onnx")
        saver = opener.changed(
            optimized_model_path=shared,
            config={
                "session.optimized_model_external_initializers_file_name": "shared.weights",
                "session.optimized_model_external_initializers_min_size_in_bytes": "4096",
                "session.save_external_prepacked_constant_initializers": "1",
            },
        )
        saver.open(snapshot.restore(folder / "original"), 1, Call())
        release_free_memory()
        mapper = opener.changed(optimization="none")
        return mapper.open(shared, 1, Call()), mapper.open(shared, threads, Call())
