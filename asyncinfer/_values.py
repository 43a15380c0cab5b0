"""Checks a caller's value against a feature, and makes it clean (see `Value`).

Engines misread big-endian arrays, byte strings and floats given for integers without a word, so
nothing reaches one except through here. A conversion may lose float rounding and nothing else.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ._errors import InvalidInputError
from ._tensors import (
    ELEMENT_NAMES,
    STRING,
    Array,
    DeviceTensor,
    Feature,
    FeatureKind,
    Value,
    shape_text,
)

MAX_REQUEST_BYTES = 4 << 30
MAX_RANK = 64  # numpy's


def misfit(model: str, feature: Feature, got: str) -> InvalidInputError:
    return InvalidInputError(f"{model}: {feature.name!r} must be {feature.type_text}, got {got}")


def check_shape(model: str, feature: Feature, shape: tuple[int, ...]) -> None:
    declared = feature.shape
    if declared is None:
        return
    if len(declared) != len(shape):
        forgot_rows = len(declared) == len(shape) + 1 and len(shape) > 0
        hint = "; is the batch axis missing?" if forgot_rows else ""
        got = f"shape {shape_text(shape)} (rank {len(shape)}, not {len(declared)}{hint})"
        raise misfit(model, feature, got)
    for wanted, size in zip(declared, shape, strict=True):
        if wanted != size and isinstance(wanted, int):
            raise misfit(model, feature, f"shape {shape_text(shape)}")


def check_size(model: str, what: str, size: int) -> None:
    if size > MAX_REQUEST_BYTES:
        raise InvalidInputError(
            f"{model}: {what} takes at least {size:,} bytes, over the limit of "
            f"{MAX_REQUEST_BYTES:,} for one request"
        )


def _converted_size(feature: Feature, value: Any, known: dict[int, int], depth: int = 0) -> int:
    """The bytes that `value` will take, found without making them. `known` has those of its lists.

    Ranges, broadcast arrays and lists that repeat one item are all far smaller as given.
    """
    if isinstance(value, np.ndarray):
        return _flat_size(feature, value.size, value.flat)
    if isinstance(value, range):
        return _flat_size(feature, max((value.stop - value.start) // value.step, 1), ())
    if not isinstance(value, list | tuple | dict) or not value or depth > MAX_RANK:
        return _flat_size(feature, 1, [value])
    if id(value) not in known:
        items = value.values() if isinstance(value, dict) else value
        if isinstance(next(iter(items)), int | float | str | bytes | np.generic):
            known[id(value)] = _flat_size(feature, len(items), items)
        else:
            known[id(value)] = MAX_REQUEST_BYTES + 1  # if it holds itself
            known[id(value)] = sum([_converted_size(feature, x, known, depth + 1) for x in items])
    return known[id(value)]


def _flat_size(feature: Feature, count: int, items: Iterable[Any]) -> int:
    dtype = feature.dtype
    size = count if dtype is None else count * dtype.itemsize
    for item in items if feature.element_type == STRING else ():
        if size > MAX_REQUEST_BYTES:
            break
        size += len(item) if isinstance(item, str | bytes) else 0
    return size


def clean_all(model: str, given: Sequence[tuple[Feature, Any]]) -> dict[str, Value]:
    """`clean` for the values of one request, which count together against its limit."""
    what = repr(given[0][0].name) if len(given) == 1 else "the request"
    check_size(model, what, sum([_converted_size(feature, value, {}) for feature, value in given]))
    return {feature.name: _clean(model, feature, value) for feature, value in given}


def clean(model: str, feature: Feature, value: Any) -> Value:
    """`value` as engines need it, with no copy if it is so already; else `InvalidInputError`."""
    return clean_all(model, [(feature, value)])[feature.name]


def _clean(model: str, feature: Feature, value: Any) -> Value:
    element = feature.element
    if element is None:
        return _clean_tensor(model, feature, value)
    if feature.kind is FeatureKind.OPTIONAL:
        return None if value is None else _clean(model, element, value)
    if feature.kind is FeatureKind.SEQUENCE:
        if not isinstance(value, list | tuple):
            raise misfit(model, feature, f"{type(value).__name__}, not a list")
        return [_clean(model, element, item) for item in value]
    if not isinstance(value, Mapping):
        raise misfit(model, feature, f"{type(value).__name__}, not a dict")
    keys = Feature(f"keys of {feature.name}", element_type=feature.key_type, shape=(None,))
    return {
        key: _unwrap_scalar(_clean(model, element, item))
        for key, item in zip(clean(model, keys, list(value)).tolist(), value.values(), strict=True)
    }


def _unwrap_scalar(value: Value) -> Value:
    return value.item() if isinstance(value, np.ndarray) and value.ndim == 0 else value


def _clean_tensor(model: str, feature: Feature, value: Any) -> Value:
    dtype = feature.dtype
    if isinstance(value, DeviceTensor):
        check_shape(model, feature, value.shape)
        if value.dtype != dtype:
            raise misfit(model, feature, f"a device tensor of {value.dtype}")
        return value
    array = value if type(value) is np.ndarray else _as_array(model, feature, value)
    check_shape(model, feature, array.shape)
    if dtype is None:
        dtype = array.dtype.newbyteorder("=")
    check_size(model, repr(feature.name), array.size * dtype.itemsize)
    if feature.element_type == STRING:
        return _as_strings(model, feature, array)
    if array.dtype == dtype:
        return array
    return as_numbers(model, feature, array, dtype)


def _as_array(model: str, feature: Feature, value: Any) -> Array:
    if value is None or isinstance(value, Mapping | set):
        raise misfit(model, feature, type(value).__name__ if value is not None else "None")
    if isinstance(value, np.ndarray):
        if np.any(getattr(value, "mask", False)):
            raise misfit(model, feature, "a masked array with hidden values")
        return np.asarray(value)
    try:
        if hasattr(value, "__dlpack__"):
            return np.from_dlpack(value)
        # Left to itself, numpy would turn ["a", 1] into two strings.
        array: Array = np.asarray(value, dtype=object if feature.element_type == STRING else None)
    except (ValueError, TypeError, BufferError, RuntimeError) as error:
        raise misfit(model, feature, f"{type(value).__name__} ({error})") from error
    if (
        array.dtype.kind == "f"
        and _is_integer(feature)
        and array.size
        and abs(array).max() >= 2**53
    ):
        # One float in the list has made numpy round the large integers beside it.
        return np.asarray(value, dtype=object)
    return array


def _as_strings(model: str, feature: Feature, array: Array) -> Array:
    strings = np.empty(array.size, dtype=object)
    for index, item in enumerate(array.ravel().tolist()):
        if not isinstance(item, str | bytes):
            raise misfit(model, feature, f"{type(item).__name__} at element {index}")
        try:
            strings[index] = (item if isinstance(item, bytes) else item.encode()).decode()
        except UnicodeError as error:
            raise misfit(model, feature, f"text that is not UTF-8 at element {index}") from error
    return strings.reshape(array.shape)


def _is_integer(feature: Feature) -> bool:
    return ELEMENT_NAMES[feature.element_type].startswith(("int", "uint", "bool"))


@np.errstate(all="ignore", over="raise")
def _as_floats(array: Array, dtype: np.dtype[Any]) -> Array:
    return array.astype(dtype, order="C")


def as_numbers(model: str, feature: Feature, array: Array, dtype: np.dtype[Any]) -> Array:
    """`array` as `dtype`, which is the feature's; else `InvalidInputError`."""
    source = array.dtype
    if source.char in "df" and dtype.char in "df":
        try:
            return _as_floats(array, dtype)
        except FloatingPointError:
            pass  # the value is found and named below
    if source.kind == "O":
        for item in array.flat:
            real = isinstance(item, int | float | np.integer | np.floating | np.bool_)
            if not (real or (dtype.kind == "c" and isinstance(item, complex | np.number))):
                raise misfit(model, feature, f"an array that holds {type(item).__name__}")
    elif source.kind in "SUTMm" or source.names or (source.kind == "c" and dtype.kind != "c"):
        raise misfit(model, feature, "text" if source.kind in "SUT" else str(source))
    elif source.kind not in "biufc" or source.isbuiltin == 2:
        if source.type is np.void:
            raise misfit(model, feature, "raw bytes")
        array = array.astype(np.float64)  # holds every value of bfloat16 and the smaller types
    elif np.can_cast(source, dtype) and dtype.isbuiltin == 1:
        return array.astype(dtype, order="C")
    try:
        with np.errstate(all="ignore"):
            converted = array.astype(dtype, order="C")
            lost = _lost(feature, array, converted)
    except (OverflowError, ValueError, TypeError) as error:
        raise misfit(model, feature, f"a value that does not fit ({error})") from error
    if lost is not None and lost.any():
        example = array[lost].flat[0]
        fraction = isinstance(example, float | np.floating) and math.modf(example)[0] != 0
        raise misfit(
            model, feature, f"{example}, " + ("a fraction" if fraction else "out of range")
        )
    return converted


def _lost(feature: Feature, before: Array, after: Array) -> Array | None:
    """Where the conversion changed a value by more than float rounding, if it can have."""
    if _is_integer(feature):
        if after.dtype.isbuiltin == 2:
            after = after.astype(np.int64)
        changed = after != before
        if before.dtype.kind == "f" and after.dtype.itemsize == 8:
            # Some CPUs saturate, and the largest integer then rounds back to the same float.
            changed |= before.astype(np.float64) >= float(np.iinfo(after.dtype).max)
        return np.asarray(changed)
    if after.dtype.isbuiltin == 2:
        # The smallest float types have no infinity: they saturate.
        import ml_dtypes

        wide = before.astype(np.float64)
        largest = ml_dtypes.finfo(after.dtype).max  # type: ignore[no-untyped-call]
        too_large = abs(wide) > float(largest)
        return np.asarray(np.where(np.isfinite(wide), too_large, np.isfinite(after)))
    finite = np.isfinite(after)
    if finite.all():
        return None
    return np.asarray(~finite & np.isfinite(before.astype(np.complex128)))


def close_enough(expected: Value, actual: Value) -> bool:
    """Whether two results are the same to float rounding. Anything but floats must be equal."""
    if isinstance(expected, dict):
        return (
            isinstance(actual, dict)
            and expected.keys() == actual.keys()
            and _close_items([*expected.values()], [*map(actual.get, expected)])
        )
    if isinstance(expected, list):
        return (
            isinstance(actual, list)
            and len(expected) == len(actual)
            and all(map(close_enough, expected, actual))
        )
    if not isinstance(expected, np.ndarray) or not isinstance(actual, np.ndarray):
        return bool(expected is actual or expected == actual)
    if expected.shape != actual.shape or expected.dtype != actual.dtype:
        return False
    if "float" not in expected.dtype.name:
        return bool(np.array_equal(expected, actual))
    tolerance = {1: 0.25, 2: 2e-2, 4: 1e-4, 8: 1e-9}[expected.dtype.itemsize]
    wide = expected.astype(np.float64)
    # A sum rounds in proportion to its terms, not to its result, so small values get the
    # allowance of the tensor's large ones.
    scale = np.max(abs(wide), where=np.isfinite(wide), initial=1e-2)
    return np.allclose(actual.astype(np.float64), wide, 0, tolerance * scale, equal_nan=True)


def _close_items(expected: list[Any], actual: list[Any]) -> bool:
    """A map's float32 values arrive as Python floats, but have only float32's precision."""
    ours, theirs = np.array(expected), np.array(actual)
    if ours.dtype == theirs.dtype == np.float64:
        with np.errstate(over="ignore"):
            narrow = ours.astype(np.float32)
            if np.array_equal(narrow, ours, equal_nan=True):
                ours, theirs = narrow, theirs.astype(np.float32)
    return close_enough(ours, theirs)
