"""A loaded model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import attrs
from numpy.typing import ArrayLike

from .._batching import BatchingVerdict
from .._flow import Stream, Wiring
from .._loop import in_thread, uninterrupted
from .._model._source import ModelLike
from .._scheduler import (
    BackendStatus,
    Endpoint,
    Lane,
    ModelProgram,
    Recipe,
    Run,
    load_program,
    settled,
)
from .._tensors import Feature
from ..backends import Call, RunOptions
from ._function import Scheduled
from ._owner import Owner


class Graph(Scheduled):
    """A loaded model. Get one from `Runtime.load`. Any task or thread may use it."""

    _endpoint: Endpoint[ModelProgram]

    def __init__(self, owner: Owner, recipe: Recipe, program: ModelProgram) -> None:
        super().__init__(Endpoint(program))
        self._owner = owner
        self._recipe = attrs.evolve(recipe, name=program.name)
        self._version = 1
        owner.graphs[self._endpoint] = None

    @property
    def inputs(self) -> tuple[Feature, ...]:
        """The inputs that a run must give."""
        return self._endpoint.program.signature.inputs

    @property
    def outputs(self) -> tuple[Feature, ...]:
        """The outputs that a run can return."""
        return self._endpoint.program.signature.outputs

    @property
    def overridable_inputs(self) -> tuple[Feature, ...]:
        """The inputs that have a default. A run that overrides one is not batched."""
        return self._endpoint.program.signature.overridable_inputs

    @property
    def batching(self) -> BatchingVerdict:
        """Whether requests may share engine calls, and why."""
        return self._endpoint.program.verdict

    @property
    def backends(self) -> tuple[BackendStatus, ...]:
        """Each backend that it was loaded for, and whether it serves or why not."""
        return self._endpoint.program.engines.statuses()

    @property
    def version(self) -> int:
        """1 when it is loaded, and one more after each `swap`."""
        return self._version

    @uninterrupted
    async def run(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Any] | None = None,
        after: Iterable[Any] = (),
        priority: float = 0,
        timeout: float | None = None,
        options: RunOptions | None = None,
    ) -> dict[str, Any]:
        """Run the model, and return its outputs by name.

        If this is cancelled while queued, it never runs. An engine call stops once all of its
        callers have left. The cancellation is raised as soon as no engine can touch your arrays;
        until this returns or raises, leave them as they are.

        Args:
            inputs: A value for each input, shaped as the model declares, batch axis included.
            outputs: The outputs to compute; all of them by default.
            out: Arrays to fill, by output name. The result holds these same arrays.
            after: Fences, or the loop's own events, to wait for before the inputs are read.
            priority: Higher goes first, across all graphs.
            timeout: Seconds after which it raises `TimeoutError`. The deadline of an enclosing
                trio or anyio cancel scope counts too.
            options: Engine settings for this run.

        Raises:
            InvalidInputError: A value does not fit. Nothing was queued.
            OverloadedError: `max_queued` requests are waiting already.
            RunError: The engine failed on these inputs.
            BrokenFenceError: One of `after` failed or was cancelled.
            ClosedError: The graph or its runtime is closed.
        """
        endpoint = self._endpoint
        # The plainest call is the one whose cost shows, so it skips a layer.
        plain = outputs is None and out is None and timeout is None and options is None
        if plain and not after and not priority and (request := endpoint.program.known(inputs)):
            await settled(request)
            if request.error is not None:
                raise request.error
            answer: dict[str, Any] = request.answer
        else:
            terms = endpoint.terms(inputs, outputs, out, priority, options)
            answer = await endpoint.call(inputs, terms, out, after, timeout)
        return answer

    def run_sync(
        self,
        inputs: Mapping[str, Any],
        *,
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Any] | None = None,
        after: Iterable[Any] = (),
        priority: float = 0,
        timeout: float | None = None,
        options: RunOptions | None = None,
    ) -> dict[str, Any]:
        """`run` for a plain thread. Ctrl-C stops it as a cancellation would."""
        terms = self._endpoint.terms(inputs, outputs, out, priority, options)
        answer: dict[str, Any] = self._endpoint.call_sync(inputs, terms, out, after, timeout)
        return answer

    def submit(
        self,
        nursery: Any,
        inputs: Mapping[str, Any] | Run,
        *,
        outputs: Sequence[str] | None = None,
        out: Mapping[str, Any] | None = None,
        after: Iterable[Any] = (),
        priority: float = 0,
        timeout: float | None = None,
        options: RunOptions | None = None,
        lane: Lane | None = None,
        propagate: bool = True,
    ) -> Run:
        """Start a run as a child of `nursery`, and return at once. See `run` for the options.

        The nursery waits for the run, gives it its deadline, and stops it when it is cancelled.

        Args:
            nursery: A trio nursery, an anyio task group or an `asyncio.TaskGroup`.
            inputs: As for `run`. A value may be `other["name"]`, an output of another run that
                this one then waits for.
            outputs: The outputs to compute.
            out: Arrays to fill, which are valid once the run is signalled.
            after: Fences, or the loop's own events, to wait for.
            priority: Higher goes first.
            timeout: Seconds after which it fails with `TimeoutError`.
            options: Engine settings for this run.
            lane: Start only when everything before it in this lane has ended.
            propagate: Whether its own error is raised in the nursery, as well as by `result()`.
                A `BrokenFenceError` never is.
        """
        terms = self._endpoint.terms(inputs, outputs, out, priority, options)
        return self._endpoint.submit(nursery, inputs, terms, out, after, timeout, lane, propagate)

    def bind(self, inputs: Mapping[str, Any], out: Mapping[str, Any]) -> Binding:
        """Check buffers once, for many runs. Each run reads `inputs` afresh and fills `out`."""
        return Binding(self._endpoint, inputs, out)

    def open_stream(
        self,
        *,
        state: Mapping[str, str] | None = None,
        constants: Mapping[str, Any] | None = None,
        overlap: Mapping[str, int] | None = None,
        initial: Mapping[str, Any] | None = None,
    ) -> Stream:
        """A stream of runs that carry state. Use it with `async with`.

        Args:
            state: For each state input, the output that feeds it at the next step.
            constants: Inputs that are the same at every step.
            overlap: For an input, how many of the last values of the step before to put in front
                of it, on its last axis. They are zeros at first.
            initial: The first state, in place of zeros. It is required where the model leaves a
                size open, other than the number of rows.
        """
        program = self._endpoint.program
        declared = state or {}, constants or {}, overlap or {}, initial or {}
        return Stream(self._endpoint, Wiring(program.signature, program.row_axes, *declared))

    async def swap(
        self, model: ModelLike, *, weights: Mapping[str, ArrayLike] | None = None
    ) -> None:
        """Load and warm a model with the same inputs and outputs, and then switch to it.

        Runs that were accepted and streams that are open keep the old model. If this fails or is
        cancelled, nothing changes.

        Raises:
            InvalidModelError: The model is damaged, or its signature differs.
        """
        old = self._endpoint.program
        if old.closed_because:
            raise old.closed_error()

        def load(call: Call) -> ModelProgram:
            return load_program(old.scheduler, self._recipe, model, weights, call, old.signature)

        await self._owner.load(load, self._switch_to)

    def _switch_to(self, program: ModelProgram) -> None:
        self._endpoint.swap(program)
        self._version += 1

    async def aclose(self) -> None:
        """Fail its runs with `ClosedError` and free the model, even if this is cancelled."""
        await in_thread(partial(self._owner.close_graph, self._endpoint))

    def close(self) -> None:
        """`aclose` for a plain thread."""
        self._owner.close_graph(self._endpoint)

    def __repr__(self) -> str:
        verdict = self.batching
        batching = "batched" if verdict.enabled else "not batched"
        return f"<Graph {self.name!r}, {batching}: {verdict.reason}>"


class Binding:
    """Buffers that have been checked for a graph. Get one from `Graph.bind`."""

    def __init__(
        self, endpoint: Endpoint[ModelProgram], inputs: Mapping[str, Any], out: Mapping[str, Any]
    ) -> None:
        self._endpoint = endpoint
        endpoint.program.check_unread(inputs)
        self._terms = endpoint.terms(inputs, None, out)
        self._inputs, self._out = dict(inputs), dict(out)
        # Pooled buffers stay ours for as long as this can run them.
        self._leases = endpoint.scheduler.hooks.pool.leases_of((self._inputs, self._out))

    async def run(
        self, *, after: Iterable[Any] = (), priority: float = 0, timeout: float | None = None
    ) -> dict[str, Any]:
        """`Graph.run` on the bound buffers."""
        terms = self._endpoint.with_priority(self._terms, priority)
        answer: dict[str, Any] = await self._endpoint.call(
            self._inputs, terms, self._out, after, timeout
        )
        return answer

    def submit(
        self,
        nursery: Any,
        *,
        after: Iterable[Any] = (),
        priority: float = 0,
        timeout: float | None = None,
        lane: Lane | None = None,
        propagate: bool = True,
    ) -> Run:
        """`Graph.submit` on the bound buffers."""
        terms = self._endpoint.with_priority(self._terms, priority)
        return self._endpoint.submit(
            nursery, self._inputs, terms, self._out, after, timeout, lane, propagate
        )
