"""Gets a model, however it was given, into a form that an engine opens and the library can read.

This runs on a thread beside a live event loop, so nothing here holds the GIL for long.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TypeAlias

import attrs
from numpy.typing import ArrayLike

from .._tensors import Feature
from . import _read, _write
from ._features import signature
from ._model import Model, not_a_model
from ._proto import pb
from ._scratch import scratch_folder
from ._spans import OpenFile, Piece, Span, Stamp, chunks
from ._stored import Stored
from ._weights import with_weights
from ._wire import Payloads

ModelLike: TypeAlias = (
    str | os.PathLike[str] | bytes | bytearray | memoryview | pb.ModelProto | Model
)

# An engine holds the GIL while it parses bytes, but not while it reads a file.
MAX_BYTES_IN_MEMORY = 4 << 20


@attrs.frozen(eq=False)
class ModelSource:
    """A checked model, ready for a backend to load.

    Attributes:
        name: What messages call it.
        location: What an engine opens: an absolute path with its symlinks unresolved, or the
            serialised model if that is small, came from memory and has no external weights.
        skeleton: The whole model, except that tensors over 4 KiB have no data and are marked
            `data_location=EXTERNAL`.
        inputs: The inputs that a caller must give.
        outputs: Its outputs.
        overridable_inputs: The inputs that have a default value.
        external_files: Its weights files, relative to the folder of `location`.
    """

    name: str
    location: str | bytes = attrs.field(repr=False)
    skeleton: pb.ModelProto = attrs.field(repr=False)
    inputs: tuple[Feature, ...]
    outputs: tuple[Feature, ...]
    overridable_inputs: tuple[Feature, ...]
    external_files: tuple[str, ...]
    _payloads: Payloads = attrs.field(factory=dict, repr=False)


@contextlib.contextmanager
def edited(source: ModelSource, edit: Callable[[pb.ModelProto], bool]) -> Iterator[ModelSource]:
    """`source` after an edit that keeps its signature, or itself if `edit` returns False."""
    stored = Stored(source.name, source.skeleton, source._payloads).copy()
    with contextlib.ExitStack() as stack:
        if edit(stored.skeleton):
            location, external_files = _rewrite(stack, stored)
            source = attrs.evolve(
                source, location=location, skeleton=stored.skeleton, external_files=external_files
            )
        yield source


@contextlib.contextmanager
def open_source(
    model: ModelLike, *, name: str | None = None, weights: Mapping[str, ArrayLike] | None = None
) -> Iterator[ModelSource]:
    """Check `model` and put `weights` into it. Any files that this makes last for the block.

    Raises:
        FileNotFoundError: There is no such file.
        InvalidModelError: It is not a whole ONNX model, or its external weights are not usable.
        InvalidInputError: One of `weights` has an unknown name or does not fit.
    """
    with contextlib.ExitStack() as stack:
        yield _prepare(stack, model, name, weights)


def _prepare(
    stack: contextlib.ExitStack,
    model: ModelLike,
    name: str | None,
    weights: Mapping[str, ArrayLike] | None,
) -> ModelSource:
    location: str | bytes | None = None
    if isinstance(model, Model):
        stored = attrs.evolve(model._stored.copy(), name=name or model._stored.name)
        if (origin := model._stored.origin) and Stamp.find(origin[0]) == origin[1]:
            location = str(origin[0])
    elif isinstance(model, str | os.PathLike):
        stored = stack.enter_context(_read.open_file(Path(model), name))
        location = str(Path(model).absolute())
    elif isinstance(model, pb.ModelProto):
        location = _place(stack, _read.proto_pieces(model, name))
        stored = _read.read(_reopen(stack, location), name)
        if isinstance(location, str) and os.path.getsize(location) > _write.MAX_FILE_BYTES:
            location = None
    elif isinstance(model, bytes | bytearray | memoryview):
        view = memoryview(model)
        span = Span.of(view.cast("B") if view.c_contiguous and view.nbytes else view.tobytes())
        stored = _read.read(span, name)
        location = None if weights else _place(stack, [span])
    else:
        raise not_a_model(model)

    if weights:
        stored, location = with_weights(stored, weights), None
    external_files = stored.checked_files()
    if location is None:
        location, external_files = _rewrite(stack, stored)
    if stored.payloads:
        stored.fill_in()
    features = attrs.asdict(signature(stored.name, stored.skeleton), recurse=False)
    return ModelSource(
        stored.name,
        location,
        stored.skeleton,
        **features,
        external_files=external_files,
        payloads=stored.payloads,
    )


def _rewrite(stack: contextlib.ExitStack, stored: Stored) -> tuple[str | bytes, tuple[str, ...]]:
    weights_name = "model.onnx.data"
    pieces, weights = _write.lay_out(stored, weights_name)
    if not weights:
        return _place(stack, pieces), ()
    path = _private_file(stack, pieces)
    _write.write(path.with_name(weights_name), weights)
    return str(path), (weights_name,)


def _place(stack: contextlib.ExitStack, pieces: list[Piece]) -> str | bytes:
    if sum(map(len, pieces)) <= MAX_BYTES_IN_MEMORY:
        return b"".join(chunks(pieces))
    return str(_private_file(stack, pieces))


def _private_file(stack: contextlib.ExitStack, pieces: list[Piece]) -> Path:
    path = (stack.enter_context(scratch_folder()) / "model.onnx").absolute()
    _write.write(path, pieces)
    return path


def _reopen(stack: contextlib.ExitStack, location: str | bytes) -> Span:
    if isinstance(location, bytes):
        return Span.of(location)
    file = stack.enter_context(Path(location).open("rb"))  # noqa: SIM115
    return Span(OpenFile(file), 0, os.path.getsize(location))
