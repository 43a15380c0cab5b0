"""Loads a model on its backends. Everything here blocks, so a loop calls it on a thread."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from .._batching import Batching, study
from .._errors import AsyncInferError, BackendUnavailableError, InvalidModelError
from .._model._source import ModelLike, ModelSource, open_source
from .._policy import Account, Route
from .._signature import Signature
from .._tensors import STRING
from ..backends import Backend, Call, LoadOptions
from ..backends._contract import check_options
from ._engines import BackendStatus, Engine, Engines
from ._hooks import logger
from ._model_program import ModelProgram
from ._scheduler import Scheduler

LARGEST_WARM_UP = 1 << 22
# A rough cost for each weight and input element, until a call has been measured.
SECONDS_PER_WEIGHT = 5e-12


@attrs.frozen
class Recipe:
    """How a graph was loaded, and so how a model that replaces it is."""

    name: str | None
    batching: bool | Batching
    options: LoadOptions
    backends: Callable[[], Sequence[Backend]]  # called off the loop: it may import an engine
    account: Account


def load_program(
    scheduler: Scheduler,
    recipe: Recipe,
    model: ModelLike,
    weights: Mapping[str, Any] | None,
    call: Call,
    replacing: Signature | None = None,
) -> ModelProgram:
    threads = call.threads = recipe.account.max_threads
    with (
        open_source(model, name=recipe.name, weights=weights) as source,
        contextlib.ExitStack() as undo,
    ):
        signature = Signature(source.name, source.inputs, source.outputs, source.overridable_inputs)
        if replacing is not None and (difference := replacing.difference(signature)):
            raise InvalidModelError(f"{replacing.model}: cannot swap in this model: {difference}")
        findings = study(source.skeleton, signature, recipe.batching)
        candidates = _open_sessions(source, recipe, call, undo)
        engines = Engines(source.name, candidates, threads=threads, predictable=findings.steady)
        weight_count = sum(math.prod(tensor.dims) for tensor in source.skeleton.graph.initializer)
        engines.placement.guessed_rate = weight_count * SECONDS_PER_WEIGHT
        program = ModelProgram(scheduler, recipe.account, signature, engines, findings)
        if replacing is not None and findings.steady_by_form:
            _warm(program, call)
        undo.pop_all()
    logger.debug("%s: loaded; batching: %s", source.name, findings.verdict.reason)
    return program


def _open_sessions(
    source: ModelSource, recipe: Recipe, call: Call, undo: contextlib.ExitStack
) -> list[Engine | BackendStatus]:
    candidates: list[Engine | BackendStatus] = []
    errors: list[AsyncInferError] = []
    backends = recipe.backends()
    for backend in backends:
        # One that is unavailable says so again when it is asked to load, and is passed over.
        with contextlib.suppress(BackendUnavailableError):
            backend.connect(call)
            check_options(backend, recipe.options)
    lone_reason = None
    for backend in backends:
        name = backend.info.name
        is_first = len(errors) == len(candidates)
        difference = backend.differs(source) if len(backends) > 1 else None
        if not is_first and (reason := lone_reason or difference):
            candidates.append(BackendStatus(name, "passed over", reason))
            continue
        try:
            session = backend.load(source, recipe.options, call)
        except AsyncInferError as error:
            if call.stopped:
                raise
            logger.info("%s: passing over %s: %s", source.name, name, error)
            errors.append(error)
            candidates.append(BackendStatus(name, "passed over", str(error)))
            continue
        undo.callback(session.close)
        if difference:
            lone_reason = f"{name} comes first, and could answer differently: {difference}"
        threads = min(session.fixed_threads or 1, call.threads)
        candidates.append(Engine(backend, session, Route(name, session.slots, threads)))
    if len(errors) == len(candidates):
        for other in errors[1:]:
            errors[0].add_note(f"also: {other}")
        raise errors[0]
    return candidates


def _warm(program: ModelProgram, call: Call) -> None:
    """Spare the first real request an engine's slow first run. Made-up inputs may well fail."""
    inputs = {}
    for feature in program.signature.inputs:
        shape = [size if isinstance(size, int) else 1 for size in feature.shape or ()]
        if feature.element is not None or np.prod(shape) > LARGEST_WARM_UP:
            return
        # Ones, since an integer division by zero can kill the process.
        inputs[feature.name] = np.full(
            shape, "" if feature.element_type == STRING else 1, feature.dtype
        )
    call.threads = 1
    with contextlib.suppress(AsyncInferError):
        program.engines.first.run(inputs, list(program.signature.output_by_name), call)
