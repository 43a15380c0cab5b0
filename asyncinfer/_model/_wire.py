"""Reads and writes protobuf a little at a time, and leaves large tensors' data out of it.

One call into protobuf holds the GIL until it is done, copies every weight and stops at 2 GB. So
`decode` walks the wire format itself: runs of small fields go to protobuf in short chunks, large
messages are entered, and a large tensor's data is cut out as a `Payload` that points back at the
source. What remains is the *skeleton*. `encode` is the reverse, and gives pieces to write in turn.
"""

from __future__ import annotations

import contextlib
import functools
import math
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import attrs
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from ._proto import pb
from ._spans import Piece, Span

Message: TypeAlias = Any

SMALL_BYTES = 4096
# Protobuf, and so every engine, stops at this many messages within one another.
MAX_DEPTH = 100

_WINDOW_BYTES = 32 << 10
_MAX_HEADER_BYTES = 20
_CHUNK_ITEMS = 8192
_VARINT, _FIXED64, _SIZED, _FIXED32 = 0, 1, 2, 5
_PAYLOAD_KEY = "asyncinfer.payload"

_T = pb.TensorProto
# These fields hold the same bytes as a weights file would.
_PLAIN_DATA = {_T.RAW_DATA_FIELD_NUMBER, _T.FLOAT_DATA_FIELD_NUMBER, _T.DOUBLE_DATA_FIELD_NUMBER}
_DATA = {field.number for field in _T.DESCRIPTOR.fields if field.name.endswith("_data")} - {
    _T.EXTERNAL_DATA_FIELD_NUMBER
}


class TruncatedError(DecodeError):  # type: ignore[misc]
    """A field runs past the end of the data."""


class TooDeepError(DecodeError):  # type: ignore[misc]
    """Messages nest past `MAX_DEPTH`."""


@attrs.frozen
class Payload:
    """The data that one tensor of a skeleton lacks.

    Attributes:
        fields: As encoded fields of a TensorProto.
        raw: As plain bytes, if the encoding is one that has them.
    """

    fields: tuple[Piece, ...]
    raw: Span | None

    @classmethod
    def from_raw(cls, raw: Span) -> Payload:
        return cls((_header(_T.RAW_DATA_FIELD_NUMBER, len(raw)), raw), raw)


Payloads: TypeAlias = dict[str, Payload]


def attach(tensor: pb.TensorProto, payload: Payload, payloads: Payloads) -> None:
    """Mark `tensor` as lacking its data. The key is unique, so models' payloads can be pooled."""
    key = uuid.uuid4().hex
    payloads[key] = payload
    tensor.data_location = _T.EXTERNAL
    tensor.external_data.add(key=_PAYLOAD_KEY, value=key)


def payload_of(tensor: pb.TensorProto, payloads: Mapping[str, Payload]) -> Payload | None:
    entries = tensor.external_data
    return payloads.get(entries[-1].value) if entries and entries[-1].key == _PAYLOAD_KEY else None


def unmarked(tensor: pb.TensorProto) -> pb.TensorProto:
    """A copy of a tensor that lacks its data, ready to be given it."""
    copy = _T()
    copy.CopyFrom(tensor)
    copy.ClearField("data_location")
    copy.ClearField("external_data")
    return copy


def decode(message: Message, span: Span, payloads: Payloads, depth: int = 0) -> None:
    """Merge the encoded `span` into `message`, but for large tensors' data."""
    if depth > MAX_DEPTH:
        raise TooDeepError
    is_tensor = isinstance(message, _T)
    data: list[tuple[int, Span, Span | None]] = []
    for number, whole, body in _fields(span):
        field = message.DESCRIPTOR.fields_by_number.get(number)
        if is_tensor and number in _DATA:
            data.append((number, whole, body))
        elif body is not None and len(body) > SMALL_BYTES and field and field.message_type:
            child = getattr(message, field.name)
            decode(child.add() if field.is_repeated else child, body, payloads, depth + 1)
        else:
            try:
                message.MergeFromString(whole.read())
            except DecodeError:
                _check_depth(message.DESCRIPTOR, whole, depth)  # protobuf does not reliably say why
                raise
    if data and message.data_location != _T.EXTERNAL:
        _cut(message, data, payloads)


def _check_depth(descriptor: Any, span: Span, depth: int) -> None:
    if depth > MAX_DEPTH:
        raise TooDeepError
    with contextlib.suppress(TruncatedError):
        for number, _, body in _fields(span):
            field = descriptor.fields_by_number.get(number)
            if body is not None and field and field.message_type:
                _check_depth(field.message_type, body, depth + 1)


def _cut(
    tensor: pb.TensorProto, data: list[tuple[int, Span, Span | None]], payloads: Payloads
) -> None:
    fields: list[Piece] = [whole for _, whole, _ in data]
    if sum(map(len, fields)) <= SMALL_BYTES:
        for _, whole, _ in data:
            tensor.MergeFromString(bytes(whole.read()))
        return
    if tensor.HasField("data_location"):
        fields.append(_T(data_location=tensor.data_location).SerializeToString())
    number, _, body = data[0]
    raw = body if len(data) == 1 and number in _PLAIN_DATA else None
    attach(tensor, Payload(tuple(fields), raw), payloads)


def _fields(span: Span) -> Iterator[tuple[int, Span, Span | None]]:
    """The number, extent and body of each field. A run of like small fields is one, bodiless."""
    window = memoryview(b"")
    base = start = span.start
    while start < span.stop:
        window_end = base + len(window)
        if start + _MAX_HEADER_BYTES > window_end and window_end < span.stop:
            base = start
            window = memoryview(span.data[base : min(base + _WINDOW_BYTES, span.stop)])
        tag, size, body_at = _read_header(window, start - base)
        stop = base + body_at + size
        if stop > span.stop:
            raise TruncatedError
        body = Span(span.data, base + body_at, stop) if tag & 7 == _SIZED else None
        # A tree ensemble has millions of tiny fields in a row: too many to step through here.
        repeats = size < 128 and tag < 128 and stop - base < len(window)
        if repeats and window[stop - base] == tag and (run := _run(tag).match(window, stop - base)):
            stop, body = base + run.end(), None
        if stop - base <= len(window) and stop - start <= SMALL_BYTES:
            yield tag >> 3, Span(window, start - base, stop - base), body
        else:
            yield tag >> 3, Span(span.data, start, stop), body
        start = stop


@functools.cache
def _run(tag: int) -> re.Pattern[bytes]:
    short = b"|".join(rb"\x%02x.{%d}" % (size, size) for size in range(32))
    value = {_VARINT: rb"[\x80-\xff]*+.", _FIXED64: b".{8}", _FIXED32: b".{4}", _SIZED: short}
    return re.compile(rb"(?:\x%02x(?:%s))+" % (tag, value[tag & 7]), re.DOTALL)


def _read_header(window: memoryview, at: int) -> tuple[int, int, int]:
    """A field's tag, the size of its body, and where that starts."""
    tag, at = _read_varint(window, at)
    if tag & 7 == _SIZED:
        return tag, *_read_varint(window, at)
    if tag & 7 == _VARINT:
        return tag, _read_varint(window, at)[1] - at, at
    if tag & 7 in (_FIXED32, _FIXED64):
        return tag, 4 if tag & 7 == _FIXED32 else 8, at
    raise DecodeError("unknown wire type")


def _read_varint(window: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for shift in range(0, 70, 7):
        if at == len(window):
            raise TruncatedError
        byte = window[at]
        at += 1
        value |= (byte & 127) << shift
        if byte < 128:
            return value, at
    raise DecodeError("overlong number")


def encode(
    message: Message, fill: Callable[[pb.TensorProto], list[Piece] | None], depth: int = 0
) -> list[Piece]:
    """`message` in pieces. `fill` may give a tensor's encoding in place of its own."""
    if depth > MAX_DEPTH:
        raise TooDeepError
    if isinstance(message, _T) and (filled := fill(message)) is not None:
        return filled
    if _is_light(message):
        return [message.SerializeToString()]
    pieces: list[Piece] = []
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if field.is_repeated else [value]:
                inner = encode(child, fill, depth + 1)
                pieces += _header(field.number, sum(map(len, inner))), *inner
        elif field.is_repeated and field.type != field.TYPE_STRING:
            for at in range(0, len(value), _CHUNK_ITEMS):
                chunk = {field.name: value[at : at + _CHUNK_ITEMS]}
                pieces.append(type(message)(**chunk).SerializeToString())
        elif field.type in (field.TYPE_STRING, field.TYPE_BYTES):
            for item in value if field.is_repeated else [value]:
                data = item.encode() if isinstance(item, str) else item
                pieces += _header(field.number, len(data)), data
        else:
            pieces.append(type(message)(**{field.name: value}).SerializeToString())
    return pieces + _encode_unknown(UnknownFieldSet(message))


def _is_light(message: Message) -> bool:
    """Whether it holds no large tensor, graph or long list. Asking its size would serialise it."""
    if isinstance(message, pb.NodeProto):
        return all(map(_is_light, message.attribute))
    if isinstance(message, pb.AttributeProto):
        return all(
            not field.message_type and len(value) <= _CHUNK_ITEMS
            if field.is_repeated
            else not field.message_type or _is_light(value)
            for field, value in message.ListFields()
        )
    if isinstance(message, _T):
        is_here = message.data_location != _T.EXTERNAL and message.data_type != _T.STRING
        return is_here and len(message.dims) <= 8 and math.prod(message.dims) <= _CHUNK_ITEMS
    return isinstance(message, pb.ValueInfoProto | pb.StringStringEntryProto)


def _encode_unknown(fields: Any) -> list[Piece]:
    """Fields from a newer ONNX than the installed one."""
    pieces: list[Piece] = []
    for field in fields:
        tag = _varint(field.field_number << 3 | field.wire_type)
        if field.wire_type == _SIZED:
            pieces.append(tag + _varint(len(field.data)) + field.data)
        elif field.wire_type == _VARINT:
            pieces.append(tag + _varint(field.data))
        elif field.wire_type in (_FIXED32, _FIXED64):
            size = 4 if field.wire_type == _FIXED32 else 8
            pieces.append(tag + field.data.to_bytes(size, "little"))
    return pieces


def _header(number: int, size: int) -> bytes:
    return _varint(number << 3 | _SIZED) + _varint(size)


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 127:
        encoded.append(value & 127 | 128)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
