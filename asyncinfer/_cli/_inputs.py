"""Reads a model's inputs from the files and values named on the command line."""

from __future__ import annotations

import json
import os
import sys
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._tensors import STRING, Feature, FeatureKind
from ._text import CommandError

_NUMPY_MAGIC = b"\x93NUMPY", b"PK"
_NUMPY_ERRORS = (
    ValueError,
    EOFError,
    MemoryError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def read_inputs(
    arguments: Iterable[str], required: Sequence[Feature], optional: Sequence[Feature]
) -> dict[str, Any]:
    """The values by input name. The runtime checks them, as it does any caller's."""
    features = {feature.name: feature for feature in (*required, *optional)}
    inputs: dict[str, Any] = {}
    for argument in arguments:
        for name, value in _read_argument(argument, required, features).items():
            if name in inputs:
                raise CommandError(f"the input {name!r} is given twice")
            inputs[name] = _restore_keys(features.get(name), value)
    return inputs


def _read_argument(
    argument: str, required: Sequence[Feature], features: Mapping[str, Feature]
) -> dict[str, Any]:
    if "=" in argument and not os.path.exists(argument):
        # A name may hold "=" itself.
        named = (name for name in features if argument.startswith(f"{name}="))
        name = max(named, key=len, default=argument.partition("=")[0])
        return {name: _read_named(name, argument[len(name) + 1 :], features.get(name))}
    value = _read_file(argument)
    if isinstance(value, dict) and not (len(required) == 1 and [*value] == ["arr_0"]):
        return value
    value = value["arr_0"] if isinstance(value, dict) else value
    if Path(argument).stem in features:
        return {Path(argument).stem: value}
    if len(required) == 1:
        return {required[0].name: value}
    names = [feature.name for feature in required]
    raise CommandError(f"which of the inputs {names} is {argument}? Write NAME={argument}")


def _read_named(name: str, text: str, feature: Feature | None) -> Any:
    is_file = (
        text == "-" or os.path.exists(text) or text.lower().endswith((".npy", ".npz", ".json"))
    )
    if not is_file:
        return _parse_json(text, f"the value of {name!r}, which is no file,")
    value = _read_file(text)
    if not isinstance(value, dict) or (feature and feature.kind is FeatureKind.MAP):
        return value
    if name not in value and len(value) != 1:
        raise CommandError(f"{text} has no {name!r}; it has {[*value]}")
    return value[name] if name in value else next(iter(value.values()))


def _read_file(argument: str) -> Any:
    if argument == "-":
        return _parse_json(sys.stdin.buffer.read(), "standard input")
    path = Path(argument).expanduser()
    with path.open("rb") as file:
        is_numpy = file.peek(6).startswith(_NUMPY_MAGIC)
        if not is_numpy and path.suffix.lower() not in (".npy", ".npz"):
            return _parse_json(file.read(), argument)
        if not is_numpy:
            raise CommandError(f"{argument} is not a NumPy file")
        try:
            loaded = np.load(file, allow_pickle=False)
            return loaded if isinstance(loaded, np.ndarray) else dict(loaded)
        except _NUMPY_ERRORS as error:
            if "pickle" in str(error):
                raise CommandError(
                    f"{argument} holds Python objects, which are never unpickled; "
                    "save numbers, or text as dtype=str"
                ) from error
            raise CommandError(f"{argument} is damaged: {error}") from error


def _parse_json(data: str | bytes, what: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for key, value in pairs:
            if key in found:
                raise CommandError(f"{what} has the key {key!r} twice")
            found[key] = value
        return found

    try:
        return json.loads(data, object_pairs_hook=unique)
    except ValueError as error:
        raise CommandError(f"{what} is not JSON: {error}") from error
    except RecursionError:
        raise CommandError(f"{what} is nested too deep") from None


def _restore_keys(feature: Feature | None, value: Any) -> Any:
    """JSON writes the integer keys of a map as text."""
    if feature is None or feature.element is None:
        return value
    if feature.kind is FeatureKind.OPTIONAL:
        return _restore_keys(feature.element, value)
    if feature.kind is FeatureKind.SEQUENCE and isinstance(value, list):
        return [_restore_keys(feature.element, item) for item in value]
    if feature.kind is FeatureKind.MAP and feature.key_type != STRING and isinstance(value, dict):
        try:
            restored = {int(key): item for key, item in value.items()}
        except ValueError as error:
            raise CommandError(f"the keys of {feature.name!r} must be integers: {error}") from error
        if len(restored) < len(value):
            raise CommandError(f"{feature.name!r} has a key twice")
        return restored
    return value
