"""Reads a model from a file, bytes or a `ModelProto`, or says what is wrong with it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from .._errors import InvalidModelError
from . import _walk
from ._features import text
from ._proto import pb
from ._spans import OpenFile, Piece, Span, Stamp, WeightsFile
from ._stored import Stored, is_lfs, raw_size
from ._wire import (
    Payload,
    Payloads,
    TooDeepError,
    TruncatedError,
    attach,
    decode,
    encode,
    payload_of,
)

# Each level is three protobuf messages, and the engines' own parsers stop at a hundred.
MAX_NESTING = 30

_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive (a PyTorch or Keras checkpoint, perhaps)",
    b"\x1f\x8b": "gzip-compressed",
    b"\x89HDF": "an HDF5 file",
    b"GGUF": "a GGUF file",
    b"\x80": "a pickle",
    b"{": "JSON",
}


@contextlib.contextmanager
def open_file(path: Path, name: str | None, *, keep: bool = False) -> Iterator[Stored]:
    """The model in a file. Its payloads last only for the block, unless `keep` reads them in."""
    if path.is_dir():
        found = ", ".join(sorted(file.name for file in path.glob("*.onnx"))[:5])
        hint = f"; it holds {found}" if found else ""
        raise InvalidModelError(f"{path} is a folder, not an ONNX file{hint}")
    if path.exists() and not path.is_file():
        raise InvalidModelError(f"{path} is not a regular file")
    with path.open("rb") as file:
        stamp = Stamp.of(os.fstat(file.fileno()))
        span = Span(OpenFile(file), 0, stamp.size)
        # Reading a large file of another kind whole would be slow, so its start is tried first.
        if keep and _other_format(span) is None:
            span = Span.of(span.read())
        yield read(span, name or path.stem, (path.absolute(), stamp))


def proto_pieces(model: pb.ModelProto, name: str | None) -> list[Piece]:
    try:
        return encode(model, lambda _: None)
    except TooDeepError:
        raise too_deep(name or "the model") from None


def too_deep(subject: str) -> InvalidModelError:
    return InvalidModelError(
        f"{subject} is nested too deep: the limit is {MAX_NESTING} levels of subgraphs"
    )


def read(span: Span, name: str | None, origin: tuple[Path, Stamp] | None = None) -> Stored:
    subject = str(origin[0]) if origin else name or "the model"
    if problem := _other_format(span):
        raise InvalidModelError(f"{subject} is {problem}")
    # Writers put the IR version first.
    starts_well = span.head(1) == b"\x08"
    skeleton = pb.ModelProto()
    payloads: Payloads = {}
    try:
        decode(skeleton, span, payloads)
    except DecodeError as error:
        if isinstance(error, TooDeepError):
            raise too_deep(subject) from None
        if not starts_well:
            problem = "not an ONNX model"
        elif isinstance(error, TruncatedError):
            problem = f"truncated or damaged: its {len(span):,} bytes end in the middle of a field"
        else:
            problem = "damaged, or not an ONNX model"
        raise InvalidModelError(f"{subject} is {problem}") from error
    if skeleton.ir_version <= 0 and not skeleton.graph.output:
        raise InvalidModelError(f"{subject} is not an ONNX model")
    if not skeleton.HasField("graph"):
        raise InvalidModelError(f"{subject} is truncated, or not an ONNX model: it has no graph")
    if not skeleton.opset_import and not 0 < skeleton.ir_version < 3:
        raise InvalidModelError(f"{subject} is truncated or incomplete: it imports no opset")
    check_structure(subject, skeleton)
    stored = Stored(name or text(skeleton.graph.name) or "model", skeleton, payloads, origin)
    _attach_external(stored)
    return stored


def _other_format(span: Span) -> str | None:
    head = span.head(256)
    if not head:
        return "empty"
    words = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if is_lfs(words):
        return "a Git LFS pointer, not the model itself; fetch that with `git lfs pull`"
    if words.startswith(b"<") and any(tag in words for tag in (b"html", b"<head", b"<body")):
        return "an HTML page, not an ONNX model; was it saved from the page about the file?"
    for prefix, what in _OTHER_FORMATS.items():
        if head.startswith(prefix):
            return f"not an ONNX model: it seems to be {what}"
    return None


def check_structure(subject: str, model: pb.ModelProto) -> None:
    """What all code that walks a skeleton relies on: bounded nesting, and names that are text."""
    names = [entry.domain for entry in model.opset_import]
    for function in model.functions:
        names += function.name, function.domain, function.overload
        names += *function.input, *function.output
    for path, scope in _walk.scopes(model):
        if len(path) > MAX_NESTING:
            raise too_deep(subject)
        if isinstance(scope, pb.GraphProto):
            names += _walk.initializer_names(scope)
            names += (value.name for value in (*scope.input, *scope.output, *scope.value_info))
        for node in scope.node:
            names += node.name, node.op_type, node.domain, node.overload, *node.input, *node.output
            names += (attribute.name for attribute in node.attribute)
    for name in names:
        if not isinstance(name, str):
            raise InvalidModelError(f"{subject} is damaged: the name {name!r} is not UTF-8")


def _attach_external(stored: Stored) -> None:
    model_path = stored.origin[0] if stored.origin else None
    files: dict[str, WeightsFile] = {}
    for tensor in _walk.tensors(stored.skeleton):
        if tensor.data_location != tensor.EXTERNAL or payload_of(tensor, stored.payloads):
            continue
        entries = {entry.key: text(entry.value) for entry in tensor.external_data}
        location = entries.get("location")
        offset, length = entries.get("offset") or "0", entries.get("length") or "0"
        size = raw_size(stored.name, tensor)
        where = f"{stored.name}: the external tensor {tensor.name!r}"
        if not location:
            raise InvalidModelError(f"{where} has no location")
        if not offset.isdecimal() or len(offset) > 18:
            raise InvalidModelError(f"{where} has the offset {offset!r}")
        if length not in ("0", str(size)):
            raise InvalidModelError(f"{where} has the length {length!r}, but needs {size} bytes")
        if location not in files:
            files[location] = WeightsFile.beside(stored.name, model_path, location)
        raw = Span(files[location], int(offset), int(offset) + size)
        attach(tensor, Payload.from_raw(raw), stored.payloads)
