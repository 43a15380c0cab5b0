"""The `run` command."""

from __future__ import annotations

import json
import math
import reprlib
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._api import open_runtime
from .._model._write import replacing
from .._tensors import Array, Value, shape_text
from ._inputs import read_inputs
from ._tables import show_table
from ._text import CommandError


def run_model(
    model: Path,
    arguments: Sequence[str],
    select: Sequence[str] | None,
    output: Path | None,
    backends: Sequence[str] | None,
    as_json: bool,
) -> None:
    if output and output.suffix.lower() not in (".npy", ".npz", ".json"):
        raise CommandError(f"--output must be a .npy, .npz or .json file, got {output}")
    with open_runtime(backends="auto" if backends == ["auto"] else backends) as runtime:
        graph = runtime.load_sync(model, batching=False)
        inputs = read_inputs(arguments, graph.inputs, graph.overridable_inputs)
        outputs = graph.run_sync(inputs, outputs=select)
    if output:
        _save(output, outputs)
    if as_json:
        print(json.dumps(_plain(outputs)))
    else:
        rows = [(name, *_summary(value)) for name, value in outputs.items()]
        show_table("Outputs", ["name", "type", "value"], rows)


def _summary(value: Value) -> tuple[str, str]:
    if not isinstance(value, np.ndarray):
        return type(value).__name__, reprlib.repr(_plain(value))
    element = "string" if value.dtype == object else value.dtype.name
    preview = np.array2string(value, 50, precision=4, separator=", ", threshold=40, edgeitems=2)
    return element + shape_text(value.shape), preview


def _plain(value: Value) -> Any:
    """`value` in types that JSON has. It has no numbers that are not finite, so those are text."""
    if isinstance(value, np.ndarray | np.generic):
        is_plain = value.dtype.kind in "biuf" and np.isfinite(value).all()
        return value.tolist() if is_plain else _plain(value.tolist())
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [*map(_plain, value)]
    if isinstance(value, complex):
        return _plain([value.real, value.imag])
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value


def _save(path: Path, outputs: Mapping[str, Value]) -> None:
    suffix = path.suffix.lower()
    if suffix == ".npy" and len(outputs) != 1:
        raise CommandError(f"a .npy file holds one output: --select one of {[*outputs]}")
    with replacing(path) as draft, draft.open("xb") as file:
        if suffix == ".json":
            file.write(json.dumps(_plain(outputs)).encode() + b"\n")
        elif suffix == ".npy":
            np.save(file, _savable(*next(iter(outputs.items()))), allow_pickle=False)
        else:
            # np.savez takes names as keywords, and an output may be called "file".
            with zipfile.ZipFile(file, "w") as archive:
                for name, value in outputs.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.save(member, _savable(name, value), allow_pickle=False)


def _savable(name: str, value: Value) -> Array:
    """An array that NumPy's format holds without a pickle, and reads back as numbers or text."""
    if not isinstance(value, np.ndarray):
        raise CommandError(f"{name!r} is not a tensor: write a .json file, or --select others")
    if value.dtype == object:
        return value.astype(str)
    if value.dtype.isbuiltin == 2:
        return value.astype(np.float32 if "float" in value.dtype.name else np.int8)
    return value
