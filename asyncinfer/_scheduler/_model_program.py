"""Answers the requests for a loaded model, and sees to the upkeep of its engines."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import partial
from time import monotonic, sleep
from typing import Any

from .._batching import Merger, Uncut, join_parts, merge, slice_rows
from .._errors import AsyncInferError, BatchingError, InvalidInputError
from .._policy import Route
from .._tensors import DeviceTensor, Value, shape_text
from ..backends import Call
from ._hooks import logger
from ._model_intake import ModelIntake
from ._request import Batch, Kind, Request

# A call this long, or with this much data, leaves a peak in the engine's pools.
HUGE_SECONDS = 0.25
HUGE_BYTES = 32 << 20


class ModelProgram(ModelIntake):
    """It shares its state with the intake, which sets all of it up."""

    def compute(self, batch: Batch) -> list[Any] | Uncut:
        kind, requests = batch.groups[0]
        outputs = kind.outputs

        def engine(inputs: dict[str, Value]) -> list[Value]:
            return self.engines.run(inputs, outputs, batch)

        if kind.packing is not None:
            return kind.packing.run([request.values for request in batch.requests], outputs, engine)
        if len(batch.requests) == 1:
            answer = kind.name_outputs(*engine(kind.name_inputs(*requests[0].values)))
            if batch.decision.probe_rows:
                self._plan_probe(batch, answer)
            return [answer]

        merger = self._merger
        assert merger is not None
        groups: Any = [(kind.form, [r.values for r in alike]) for kind, alike in batch.groups]
        answers = None
        try:
            answers = merger.run(groups, outputs, engine)
        finally:
            if not isinstance(answers, Uncut):  # it was a probe, or it failed
                batch.seconds = None
                self._heed_probe(merger)
        return answers

    def _plan_probe(self, batch: Batch, answer: dict[str, Value]) -> None:
        """Have the request tried in parts, once, on copies, so that its caller need not wait."""
        (request,), merger = batch.requests, self._merger
        assert merger is not None
        kind = request.kind
        kind.is_confirmed = merger.trusts(kind.outputs)
        if kind.is_confirmed or kind.outputs in self._probed_in_parts:
            return
        self._probed_in_parts.add(kind.outputs)
        slices, whole = deepcopy((self._slices(request, batch.decision.probe_rows), answer))

        def probe() -> None:
            with contextlib.suppress(AsyncInferError):  # such requests then stay whole
                run = self.engines.first.run
                parts = [kind.name_outputs(*run(inputs, kind.outputs, Call())) for inputs in slices]
                merger.probe_parts(whole, parts, kind.rows)
                self._heed_probe(merger)

        batch.errand = probe

    def _heed_probe(self, merger: Merger) -> None:
        self.placement.max_requests = merger.max_requests
        if merger.refutation:
            logger.info("%s: batching is off: %s", self.name, merger.refutation)

    def merged_call(self, kind: Kind, requests: list[Request]) -> Callable[[], Uncut] | None:
        merger, outputs = self._merger, kind.outputs
        if merger is None or kind.form is None or not merger.trusts(outputs):
            return None
        groups = [(kind.form, [request.values for request in requests])]
        feeds, run = merge(merger.plan, groups), self.engines.first.run
        return lambda: merger.split(groups, outputs, run(feeds, outputs, kind.round_call), {})

    def run_inline(self, request: Request, followers: Sequence[Request] = ()) -> bool:
        # It takes no lock. `release` comes after the flags are set, and waits for this set.
        kind, tally = request.kind, self.tally
        try:
            self._inline.add(request)
            if self.closed_because or self.drained:
                return False
            if followers:
                seconds = self._run_together(kind, [request, *followers])
                tally.inline_followers += len(followers)
            else:
                inputs = kind.name_inputs(*request.values)
                started = monotonic()
                values = self.engines.first.run(inputs, kind.outputs, kind.inline_call)
                seconds = monotonic() - started
                request.answer = kind.name_outputs(*values)
                if kind.terms.fills:
                    self.fill(request, request.answer)
                kind.note_alone(seconds)
        except Exception:
            return False
        finally:
            self._inline.discard(request)
        tally.inline_runs += 1
        tally.inline_seconds += seconds
        return True

    def _run_together(self, kind: Kind, requests: list[Request]) -> float:
        if (job := self.merged_call(kind, requests)) is None:
            raise BatchingError("no probe has confirmed such a batch")
        started = monotonic()
        uncut = job()
        seconds = monotonic() - started
        if not uncut.is_quick_to_cut:
            kind.gathers = False
            raise BatchingError("cutting up such a batch would hold the loop")
        for request, answer in zip(requests, uncut.cut(), strict=True):
            request.answer = answer
        kind.note_call(len(requests), seconds)
        return seconds

    def fill(self, request: Request, answer: Any) -> None:
        assert request.extras is not None
        out = request.extras.out or {}
        for name, target in out.items():
            value = answer[name]
            if (target.shape, target.dtype) != (value.shape, value.dtype):
                raise InvalidInputError(
                    f"{self.name}: {name!r} came out as {value.dtype}{shape_text(value.shape)}, "
                    f"but the array to fill is {target.dtype}{shape_text(target.shape)}"
                )
        for name, target in out.items():
            value, answer[name] = answer[name], target
            on_device = isinstance(value, DeviceTensor)
            if isinstance(target, DeviceTensor):
                target.write(
                    value.numpy() if on_device and value.backend != target.backend else value
                )
            else:
                target[...] = value.numpy() if on_device else value

    def divide(self, request: Request, rows: int) -> list[Request]:
        terms = request.kind.terms._replace(fills=False, is_part=True)
        return [self.request(inputs, terms) for inputs in self._slices(request, rows)]

    def _slices(self, request: Request, rows: int) -> list[dict[str, Value]]:
        assert self._merger is not None
        plan, kind = self._merger.plan, request.kind
        values = kind.name_inputs(*request.values)
        return [slice_rows(plan, values, at, at + rows) for at in range(0, kind.rows, rows)]

    def join(self, request: Request, answers: list[Any]) -> Any:
        assert self._merger is not None
        return join_parts(self._merger.plan, answers, request.kind.rows)

    def errand(self, batch: Batch, answers: list[Any]) -> Callable[[], None] | None:
        if self.closed_because:
            return None
        if batch.errand is not None:
            return batch.errand
        if batch.decision.widen:
            return partial(self._widen, batch.decision.way.route)
        rows = batch.decision.work // batch.groups[0][0].row_work
        if self.engines.claim_form_for_batches(batch.route, rows):
            return partial(self._load_for_batches, batch.route)
        seconds = monotonic() - batch.started
        if len(batch.requests) == 1 and seconds > HUGE_SECONDS / 25:
            values = [*batch.requests[0].values, *(v for a in answers for v in a.values())]
            size = sum([getattr(value, "nbytes", 0) for value in values])
            if (seconds > HUGE_SECONDS or size > HUGE_BYTES) and not self.account.queued:
                return partial(self.engines.trim, batch.route)
        return None

    def _widen(self, route: Route) -> None:
        if self.engines.widen(route):
            with self.scheduler.lock:
                self.placement.add_wide(route)

    def _load_for_batches(self, route: Route) -> None:
        if (form := self.engines.load_for_batches(route)) is not None:
            with self.scheduler.lock:
                self.engines.add_form_for_batches(route, form)

    def release(self) -> None:
        while self._inline:
            sleep(0.001)
        self._kinds = {}
        self.engines.close()
