"""Writes a model out, with its weights in a second file where they must or used to be."""

from __future__ import annotations

import contextlib
import filecmp
import itertools
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._errors import InvalidModelError
from ._proto import pb
from ._spans import Piece, chunks
from ._stored import Stored, is_external
from ._wire import SMALL_BYTES, encode, payload_of, unmarked

MAX_FILE_BYTES = 2**31 - 1
# Engines map external weights into memory, which works best from the start of a page.
_ALIGNMENT = 4096


def lay_out(
    stored: Stored, location: str, external_weights: bool | None = None
) -> tuple[list[Piece], list[Piece]]:
    """The pieces of the model's file, and of the weights file at `location` (often none)."""
    weights: list[Piece] = []
    end = 0

    def fill(tensor: pb.TensorProto) -> list[Piece] | None:
        nonlocal end
        payload = payload_of(tensor, stored.payloads)
        if payload is None:
            return None
        tensor, raw = unmarked(tensor), payload.raw
        outside = is_external(payload) if external_weights is None else external_weights
        # Shape inference cannot see into external tensors, so the small ones stay inside.
        if raw is None or len(raw) <= SMALL_BYTES or not outside:
            return [tensor.SerializeToString(), *payload.fields]
        padding = -end % _ALIGNMENT
        tensor.data_location = tensor.EXTERNAL
        for key, value in ("location", location), ("offset", end + padding), ("length", len(raw)):
            tensor.external_data.add(key=key, value=str(value))
        weights.extend((bytes(padding), raw))
        end += padding + len(raw)
        return [tensor.SerializeToString()]

    pieces = encode(stored.skeleton, fill)
    if (size := sum(map(len, pieces))) <= MAX_FILE_BYTES:
        return pieces, weights
    if external_weights is None:
        return lay_out(stored, location, external_weights=True)
    raise InvalidModelError(
        f"{stored.name}: its file would take {size:,} bytes, and ONNX's limit is 2 GB"
        + ("" if external_weights else " unless the weights are external")
    )


def write(path: Path, pieces: Iterable[Piece], *, durable: bool = False) -> None:
    with path.open("xb") as file:
        for chunk in chunks(pieces):
            file.write(chunk)
        if durable:
            file.flush()
            os.fsync(file.fileno())


def save(stored: Stored, path: Path, external_weights: bool | None) -> None:
    """Replace `path` in one step.

    Two files cannot be renamed at once, and other models may be using the old weights. So weights
    never overwrite a file: they take a free name, and renaming the model's file commits both.
    """
    stored.checked_files()
    pieces, weights = lay_out(stored, f"{path.name}.data", external_weights)
    with contextlib.ExitStack() as undo:
        if weights:
            with _draft_of(path) as draft:
                write(draft, weights, durable=True)
                home = _home_for(draft, path)
                if not home.exists():
                    _commit(draft, home, like=path)
                    undo.callback(home.unlink)
            pieces, same_weights = lay_out(stored, home.name, external_weights)
            assert len(same_weights) == len(weights), "the name alone took it past the limit"
        with replacing(path) as draft:
            write(draft, pieces, durable=True)
        undo.pop_all()


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A name to write to, which takes the place of `path` if the block succeeds."""
    with _draft_of(path) as draft:
        yield draft
        _commit(draft, path, like=path)


@contextlib.contextmanager
def _draft_of(path: Path) -> Iterator[Path]:
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {path.parent}")
    if path.exists() and not path.is_file():
        raise FileExistsError(f"cannot write {path}: it is not a regular file")
    draft = path.with_name(f".{uuid.uuid4().hex}.part")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def _commit(draft: Path, path: Path, *, like: Path) -> None:
    if like.exists():
        shutil.copymode(like, draft)
    draft.replace(path)


def _home_for(draft: Path, model: Path) -> Path:
    """The first name for a weights file that is free, or that holds these very weights."""
    suffixes = itertools.chain([".data"], (f".{number}.data" for number in itertools.count(2)))
    return next(
        home
        for home in (model.with_name(model.name + suffix) for suffix in suffixes)
        if not home.is_symlink() and (not home.exists() or filecmp.cmp(draft, home, shallow=False))
    )
