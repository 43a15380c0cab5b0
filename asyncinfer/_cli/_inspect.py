"""The `backends` and `inspect` commands."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import attrs

from .._batching import prove
from .._errors import InvalidModelError
from .._model._model import Model
from .._model._read import open_file
from .._model._source import open_source
from .._tensors import ELEMENT_NAMES, Feature
from ..backends import Backend, BackendInfo, Support, SupportLevel, discover_backends, get_backend
from ..backends._discovery import DEFAULT, backends_of, engine_entries
from ._tables import show_json, show_table

# A model's metadata may be a whole vocabulary. JSON has all of it.
_MAX_CELL = 200
_MAX_USES = 5
# Importing it takes longer than all the rest, so it is tried only when no engine runs the model.
_LAST_RESORT = "reference"


def show_backends(as_json: bool) -> None:
    infos = discover_backends()
    if as_json:
        show_json([*map(_backend_json, infos)])
        return
    usable = [(i.name, i.version, i.device_type, i.device) for i in infos if i.available]
    show_table("Backends", ["name", "version", "type", "device"], usable)
    unusable = [(info.name, info.reason) for info in infos if not info.available]
    show_table("Unavailable", ["name", "reason"], unusable)


def _backend_json(info: BackendInfo) -> dict[str, Any]:
    fields = attrs.asdict(info, recurse=False, filter=attrs.filters.exclude("backend"))
    return fields | {
        "opsets": dict(info.opsets),
        "attributes": dict(info.attributes),
        "capabilities": sorted(info.capabilities),
    }


def show_model(path: Path, backend_names: Sequence[str], as_json: bool) -> None:
    with open_file(path, None) as stored:
        model = Model(stored)
    report = _describe(model)
    try:
        with open_source(path) as source, ThreadPoolExecutor() as pool:
            # Engines load without the GIL, so each trial overlaps the next engine's import.
            trials = {
                backend.info.name: pool.submit(backend.supports, source)
                for backend in (map(get_backend, backend_names) if backend_names else _engines())
            }
            proof = prove(source.skeleton)
            supports = {name: trial.result() for name, trial in trials.items()}
            if not backend_names and not any(supports.values()):
                supports[_LAST_RESORT] = get_backend(_LAST_RESORT).supports(source)
    except InvalidModelError as error:
        # Its weights are missing or cut short, which does not stop it being described.
        proof = prove(stored.skeleton)
        supports = dict.fromkeys(backend_names or [DEFAULT], Support(SupportLevel.NO, str(error)))
    report["batching"] = {"enabled": proof.layout is not None, "reason": proof.reason}
    report["backends"] = [
        {"name": name, "support": support.level, "reason": support.reason}
        for name, support in supports.items()
    ]
    if as_json:
        show_json(report)
    else:
        _show_report(path, model, report)


def _engines() -> Iterator[Backend]:
    for name, entry in engine_entries().items():
        if name != _LAST_RESORT:
            yield from (backend for backend in backends_of(entry) if backend.info.available)


def _describe(model: Model) -> dict[str, Any]:
    header = ("name", "author", "domain", "description", "version", "ir_version")
    sides = ("inputs", "overridable_inputs", "outputs")
    return {
        **{field: getattr(model, field) for field in header},
        "opsets": dict(model.opsets),
        "metadata": dict(model.metadata),
        **{side: [*map(_feature_json, getattr(model, side))] for side in sides},
        "float16_uses": [*map(str, model.float16_uses())],
    }


def _feature_json(feature: Feature) -> dict[str, Any]:
    return {
        "name": feature.name,
        "kind": feature.kind,
        "type": feature.type_text,
        "dtype": ELEMENT_NAMES[feature.element_type] if feature.element_type else None,
        "shape": feature.shape,
        "description": feature.description,
        "denotation": feature.denotation,
        "dimension_denotations": feature.dimension_denotations,
    }


def _show_report(path: Path, model: Model, report: dict[str, Any]) -> None:
    uses, batching = report["float16_uses"], report["batching"]
    more = f", and {len(uses) - _MAX_USES} more" if len(uses) > _MAX_USES else ""
    facts = {field: report[field] for field in ("name", "author", "domain", "version")} | {
        "description": _shortened(model.description),
        "IR version": model.ir_version,
        "opsets": ", ".join(f"{domain or 'ai.onnx'} {v}" for domain, v in model.opsets.items()),
        "float16": ", ".join(uses[:_MAX_USES]) + more,
        "batches": f"{'Yes' if batching['enabled'] else 'No'}. {batching['reason']}",
    }
    show_table(str(path), ["", ""], [(label, fact) for label, fact in facts.items() if fact])
    show_features(model)
    show_table(
        "Metadata", ["key", "value"], [(k, _shortened(v)) for k, v in model.metadata.items()]
    )
    verdicts = [(b["name"], b["support"], _shortened(b["reason"])) for b in report["backends"]]
    show_table("Backends", ["name", "runs it", "reason"], verdicts)


def show_features(model: Model) -> None:
    for title, features in (
        ("Inputs", model.inputs),
        ("Overridable inputs", model.overridable_inputs),
        ("Outputs", model.outputs),
    ):
        rows = [(f.name, f.type_text, f.denotation, _shortened(f.description)) for f in features]
        show_table(title, ["name", "type", "denotation", "description"], rows)


def _shortened(text: str) -> str:
    if len(text) <= _MAX_CELL and text.count("\n") < 5:
        return text
    return f"{' '.join(text[:_MAX_CELL].splitlines())}... ({len(text):,} characters)"
