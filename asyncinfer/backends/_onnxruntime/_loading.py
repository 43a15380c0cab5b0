"""Loads a model for one thread now, and for all threads if that is wanted later.

The engine fixes its thread count for each session, and two sessions take twice the memory unless
both map one saved copy of the optimised, prepacked weights. Saving that copy takes twice as long
as a load. So a load opens an ordinary session and keeps a snapshot of the model, and widening
saves the copy and opens both sessions on it.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs
import numpy as np
import onnxruntime as ort

from ..._model._proto import pb
from ..._model._scratch import scratch_folder
from ..._model._source import ModelSource
from ..._tensors import FIRST_EXTENDED_TYPE, element_dtype
from .._contract import Call
from .._files import Snapshot, private_copy
from .._native import release_free_memory
from ._settings import Opener

# Up to here a second copy of the weights is cheap, and parsing bytes holds the GIL only briefly.
SMALL_MODEL_BYTES = 4 << 20

_WEIGHTS_FILE = "session.optimized_model_external_initializers_file_name"
_SHARED_WEIGHTS = "shared.weights"

Spare = bytes | Snapshot | None


def small_model(source: ModelSource) -> bytes | None:
    """The whole model, if it is small enough to keep in memory."""
    location = source.location
    if isinstance(location, bytes):
        return location
    is_small = not source.external_files and os.path.getsize(location) <= SMALL_MODEL_BYTES
    return Path(location).read_bytes() if is_small else None


def load(
    source: ModelSource, opener: Opener, suffix: bytes, threads: int, call: Call, *, spare: bool
) -> tuple[Any, Spare]:
    """An engine session on the model plus `suffix`, and if `spare`, the means to open another."""
    location = source.location
    is_whole = not source.external_files
    if (model := small_model(source)) is not None:
        model += suffix
        return opener.open(model, threads, call), model if spare else None
    snapshot = Snapshot(source)
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(snapshot.close)
        if suffix or not is_whole:
            opener = opener if is_whole else _saving_weights_too(opener)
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
    release_free_memory()  # parsing leaves a third as much again behind
    weakref.finalize(session._sess, release_free_memory).atexit = False
    return session, snapshot if spare else None


def _saving_weights_too(opener: Opener) -> Opener:
    """Left to itself, the engine saves references to places in our private copy of the weights."""
    target = opener.options.optimized_model_path
    if target is None or _WEIGHTS_FILE in (opener.options.config or {}):
        return opener
    return opener.changed(config={_WEIGHTS_FILE: f"{Path(target).name}.data"})


def open_pair(opener: Opener, snapshot: Snapshot, threads: int) -> tuple[Any, Any]:
    """A one-thread session and a wide one that share their weights."""
    with contextlib.closing(snapshot), scratch_folder() as folder:
        shared = str(folder / "shared.onnx")
        saver = opener.changed(
            optimized_model_path=shared,
            config={
                _WEIGHTS_FILE: _SHARED_WEIGHTS,
                "session.optimized_model_external_initializers_min_size_in_bytes": "4096",
                "session.save_external_prepacked_constant_initializers": "1",
            },
        )
        saver.open(snapshot.restore(folder / "original"), 1, Call())
        release_free_memory()
        weights = _map_plain_weights(Path(shared))
        mapper = attrs.evolve(opener.changed(optimization="none"), weights=weights)
        pair = mapper.open(shared, 1, Call()), mapper.open(shared, threads, Call())
    for session in pair:
        # The engine does not keep them alive, but a finalizer keeps its arguments.
        weakref.finalize(session._sess, len, weights).atexit = False
    return pair


def _map_plain_weights(model: Path) -> dict[str, Any]:
    """One mapping of the weights that are not prepacked, such as embeddings.

    Each session would make its own, and the same pages would count twice as resident memory.
    """
    if model.stat().st_size > SMALL_MODEL_BYTES:
        return {}  # a forest, say, whose parsing would hold the GIL
    weights = {}
    for tensor in pb.ModelProto.FromString(model.read_bytes()).graph.initializer:
        place = {entry.key: entry.value for entry in tensor.external_data}
        is_plain = place.keys() == {"location", "offset", "length"}
        if is_plain and tensor.data_type < FIRST_EXTENDED_TYPE:
            weights[tensor.name] = tensor, int(place["offset"])
    if not weights:
        return {}
    with model.with_name(_SHARED_WEIGHTS).open("rb") as file:
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return {
        name: ort.OrtValue.ortvalue_from_numpy(
            np.ndarray(tuple(tensor.dims), element_dtype(tensor.data_type), pages, offset)
        )
        for name, (tensor, offset) in weights.items()
    }
