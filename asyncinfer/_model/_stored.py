"""A model as the package holds it: a skeleton to inspect and edit, and payloads to carry along."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import numpy as np
from google.protobuf.message import DecodeError

from .._errors import InvalidModelError
from .._tensors import ELEMENT_NAMES, STRING, Array
from . import _walk
from ._features import checked_type
from ._proto import pb
from ._spans import Span, Stamp, WeightsFile, chunks
from ._wire import SMALL_BYTES, Payload, Payloads, attach, payload_of, unmarked

_LFS_PREFIX = b"version https://git-lfs"


@attrs.frozen(eq=False)
class Stored:
    """A skeleton and its payloads.

    Attributes:
        name: What messages call it.
        origin: The file that holds exactly this model, and its stamp when it did.
    """

    name: str
    skeleton: pb.ModelProto
    payloads: Payloads
    origin: tuple[Path, Stamp] | None = None

    def copy(self) -> Stored:
        """One that may be edited."""
        skeleton = pb.ModelProto()
        skeleton.CopyFrom(self.skeleton)
        return Stored(self.name, skeleton, dict(self.payloads))

    def lacking(self) -> Iterator[tuple[pb.TensorProto, Payload]]:
        """The skeleton's tensors that lack their data, each with that data."""
        for tensor in _walk.tensors(self.skeleton):
            if payload := payload_of(tensor, self.payloads):
                yield tensor, payload

    def checked_files(self) -> tuple[str, ...]:
        """The locations of its external weights, which are all there and long enough."""
        needed: dict[WeightsFile, int] = {}
        for _, payload in self.lacking():
            if payload.raw is not None and isinstance(file := payload.raw.data, WeightsFile):
                needed[file] = max(needed.get(file, 0), payload.raw.stop)
        for file, size in needed.items():
            path = file.checked_path()
            if (found := path.stat().st_size) < size:
                with path.open("rb") as opened:
                    problem = "a Git LFS pointer" if is_lfs(opened.read(64)) else "truncated"
                raise InvalidModelError(
                    f"{self.name}: the weights file {path} is {problem}: it has {found:,} bytes, "
                    f"and the model needs {size:,}"
                )
        return tuple(file.location for file in needed)

    def fill_in(self, limit: float = SMALL_BYTES) -> None:
        """Put the data of tensors no larger than `limit` into the skeleton itself."""
        for tensor, payload in list(self.lacking()):
            if payload.raw is not None and len(payload.raw) > limit:
                continue
            if payload.raw is not None and is_external(payload):
                # Set directly, since protobuf would not parse a tensor of over 2 GB.
                tensor.CopyFrom(unmarked(tensor))
                tensor.raw_data = bytes(payload.raw.read())
            elif sum(map(len, payload.fields)) <= limit:
                tensor.CopyFrom(unmarked(tensor))
                try:
                    tensor.MergeFromString(b"".join(chunks(payload.fields)))
                except DecodeError as error:
                    raise InvalidModelError(
                        f"{self.name}: the data of {tensor.name!r} is damaged"
                    ) from error


def is_lfs(head: bytes) -> bool:
    return head.startswith(_LFS_PREFIX)


def is_external(payload: Payload) -> bool:
    return payload.raw is not None and isinstance(payload.raw.data, WeightsFile)


def element_bits(element_type: int) -> int:
    """Every type's name says its width, but for bool's."""
    name = ELEMENT_NAMES[element_type].partition("_")[0]
    return int("".join(filter(str.isdigit, name)) or 8)


def raw_size(model: str, tensor: pb.TensorProto) -> int:
    """How many bytes a tensor's data takes in a weights file."""
    bits = element_bits(checked_type(model, tensor.name, tensor.data_type))
    if min(tensor.dims, default=0) < 0 or len(tensor.dims) > 64 or math.prod(tensor.dims) >= 2**56:
        raise InvalidModelError(f"{model}: {tensor.name!r} has the impossible shape {tensor.dims}")
    return (math.prod(tensor.dims) * bits + 7) // 8


def element_type_of(dtype: np.dtype[Any]) -> int | None:
    if dtype.kind in "OSUT":
        return STRING
    return ELEMENT_NAMES.index(dtype.name) if dtype.name in ELEMENT_NAMES else None


def make_tensor(name: str, array: Array, payloads: Payloads) -> pb.TensorProto:
    """A tensor from a clean array. If it is large, its payload may be a view of the array."""
    element_type = element_type_of(array.dtype)
    assert element_type is not None
    tensor = pb.TensorProto(name=name, data_type=element_type, dims=array.shape)
    if element_type == STRING:
        tensor.string_data.extend(item.encode() for item in array.flat)
        return tensor
    raw = np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).view(np.uint8)
    if (bits := element_bits(element_type)) < 8:
        unpacked = np.unpackbits(raw[:, None], axis=1, count=bits, bitorder="little")
        raw = np.packbits(unpacked, bitorder="little")
    if raw.size <= SMALL_BYTES:
        tensor.raw_data = raw.tobytes()
    else:
        attach(tensor, Payload.from_raw(Span.of(raw.data)), payloads)
    return tensor
