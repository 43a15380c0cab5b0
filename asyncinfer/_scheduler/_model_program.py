"""A loaded model, as the scheduler sees it.

Checking inputs and planning their merge is done once for each set of shapes. After that, making
a request is one look-up.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from operator import attrgetter
from time import monotonic, sleep
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy import ndarray

from .._batching import (
    BatchingVerdict,
    Findings,
    Merger,
    Packing,
    Uncut,
    join_parts,
    merge,
    slice_rows,
)
from .._errors import AsyncInferError, BatchingError, InvalidInputError
from .._policy import Account, Route
from .._signature import Signature
from .._tensors import DeviceTensor, Value, shape_text
from ..backends import Call, RunOptions
from ._engines import Engines
from ._hooks import logger
from ._program import Program
from ._request import PLAIN, Batch, Kind, Request, Terms

if TYPE_CHECKING:
    from ._scheduler import Scheduler

KINDS_REMEMBERED = 4096
SHARED_BYTES_REMEMBERED = 16 << 20
# Converting more elements than this would hold the loop for milliseconds.
SLOW_TO_CONVERT = 1 << 20
# A call this long, or with this much data, leaves a peak in the engine's pools.
HUGE_SECONDS = 0.25
HUGE_BYTES = 32 << 20

T = TypeVar("T")
Pairs = tuple[tuple[str, T], ...]

_describe = attrgetter("__class__", "shape", "dtype")


class ModelProgram(Program):
    reads_devices = True

    def __init__(
        self,
        scheduler: Scheduler,
        account: Account,
        signature: Signature,
        engines: Engines,
        findings: Findings,
    ) -> None:
        self.all_outputs = tuple(signature.output_by_name)
        super().__init__(signature.model, scheduler, account, engines.placement)
        self.signature = signature
        self.engines = engines
        self.runs_inline = findings.steady and engines.first.runs_inline
        self.forms_run_inline = findings.steady_by_form and engines.first.runs_inline
        self.has_device = engines.has_device
        self.row_axes = findings.row_axes
        self._verdict = findings.verdict
        self._merger = Merger(findings.plan) if findings.plan else None
        self._kinds: dict[Hashable, Kind] = {}
        self._last: tuple[str, object, object, Kind] = "", None, None, self.unread
        self._shared_bytes = 0
        self._probed_in_parts: set[tuple[str, ...]] = set()  # by outputs
        self._inline: set[Request] = set()
        if self._merger is not None:
            self.placement.max_requests = self._merger.max_requests
            self.placement.max_rows = self._merger.plan.declaration.max_size or 1 << 62

    @property
    def verdict(self) -> BatchingVerdict:
        refutation = self._merger.refutation if self._merger else None
        return BatchingVerdict(False, refutation) if refutation else self._verdict

    # Making requests.

    def known(self, inputs: Any, terms: Terms = PLAIN) -> Request | None:
        try:
            # Most models have one input, and most requests are like the last.
            name, shape, dtype, kind = self._last
            value = inputs.get(name)
            if (
                type(value) is ndarray
                and value.shape == shape
                and value.dtype is dtype
                and len(inputs) == 1
                and kind.terms is terms
            ):
                values: tuple[Value, ...] = (value,)
            else:
                values = (*inputs.values(),)
                kind = self._kinds[terms, *inputs, *map(_describe, values)]
                if kind.shared_at:
                    kind = self._kinds[_shared_key(kind, values)]
                elif len(values) == 1:
                    self._last = kind.names[0], values[0].shape, values[0].dtype, kind
        except (AttributeError, TypeError):
            return None
        except KeyError:
            converted = self.signature.with_own_types(inputs)
            return None if converted is None else self.known(converted, terms)
        request = Request()
        request.kind, request.values, request.place = kind, values, None
        hooks = self.hooks
        if hooks.leased or hooks.observers:
            request.extras = self.extras(values)
        return request

    def request(self, inputs: Any, terms: Terms = PLAIN) -> Request:
        request = self.known(inputs, terms)
        if request is not None:
            return request
        cleaned = self.signature.clean(inputs)
        values = tuple(cleaned.values())
        descriptions = [_describe(v) if hasattr(v, "shape") else _work(v) for v in values]
        key: Hashable = (terms, *cleaned, *descriptions)
        if not all(type(value) is ndarray and value.dtype != object for value in values):
            # Their shapes do not show that these are clean, so `known` must not find them.
            key = key, *[value.backend for value in values if isinstance(value, DeviceTensor)]
        kind = self._kind(key, cleaned, terms)
        if kind.shared_at:
            kind = self._kind(_shared_key(kind, values), cleaned, terms)
        return self.request_of(kind, values)

    def _kind(self, key: Hashable, values: dict[str, Value], terms: Terms) -> Kind:
        kind = self._kinds.get(key)
        if kind is not None:
            return kind
        plan = self._merger.plan if self._merger else None
        form = plan.form(values) if plan and not terms.keep_on_device else None
        if plan is None or form is None:
            devices = [v.backend for v in values.values() if isinstance(v, DeviceTensor)]
            work = max(sum(map(_work, values.values())), 1)
            kind = Kind(self, terms, tuple(values), work=work, prefers=next(iter(devices), None))
        else:
            # Hashed once here, as the policy looks families up for every batch.
            family = _Family((self, terms.outputs, terms.options, form.family))
            kind = Kind(
                self,
                terms,
                form.names,
                form,
                family=family,
                rows=form.rows,
                work=form.work,
                divisible=plan.proved
                and form.rows > (self.placement.max_rows if terms.is_part else 1),
            )
            kind.is_confirmed = self._merger is not None and self._merger.trusts(kind.outputs)
            self._shared_bytes += sum(value.nbytes for value in form.shared.values())
        if len(self._kinds) >= KINDS_REMEMBERED or self._shared_bytes > SHARED_BYTES_REMEMBERED:
            self._kinds, self._shared_bytes = {}, 0
        self._kinds[key] = kind
        return kind

    def packed(
        self, step: Request, given: tuple[str, ...], links: Pairs[str], overlap: Pairs[int]
    ) -> Kind | None:
        """The kind for a stream's further steps like this one, if they can be packed."""
        kind, merger = step.kind, self._merger
        packed = self._kinds.get(key := (kind, given, links, overlap))
        if packed is None and merger and kind.form and merger.trusts(self.all_outputs):
            wiring = (
                kind.name_inputs(*step.values),
                given,
                dict(links),
                dict(overlap),
            )
            packed = kind
            if Packing.suits(merger.plan, *wiring):
                packed = Kind(self, kind.terms, family=_Family(key), rows=kind.rows, work=kind.work)
                packed.packing = Packing(merger.plan, kind.form, *wiring)
                packed.runs_inline = False
            self._kinds[key] = packed
        return None if packed is kind else packed

    def is_slow_to_convert(self, inputs: Any) -> bool:
        features = self.signature.input_by_name
        return isinstance(inputs, Mapping) and any(
            isinstance(value, np.ndarray)
            and value.size * (64 if value.dtype.kind in "OSUT" else 1) > SLOW_TO_CONVERT
            and name in features
            and (value.dtype != features[name].dtype or value.dtype.hasobject)
            for name, value in inputs.items()
        )

    def terms(
        self,
        inputs: Any,
        outputs: Sequence[str] | None,
        out: Mapping[str, Any] | None,
        priority: float,
        options: RunOptions | None,
    ) -> Terms:
        selected = self.signature.select(outputs)
        if out is not None:
            self.signature.check_out(out, selected, inputs)
        if options is not None:
            if not isinstance(options, RunOptions):
                raise TypeError(f"options must be RunOptions, got {type(options).__name__}")
            self.engines.check(options)
        on_device = [name for name, array in (out or {}).items() if isinstance(array, DeviceTensor)]
        return Terms(selected, priority, options, tuple(on_device), fills=bool(out))

    def inputs_from(self, item: Any) -> Any:
        return self.signature.pick(item, self.signature.inputs)

    def check_unread(self, inputs: Any) -> None:
        self.signature.check_unread(inputs)

    def check_output(self, name: Any, terms: Terms) -> None:
        self.signature.output(name)
        if name not in (terms.outputs or self.all_outputs):
            raise InvalidInputError(f"{self.name}: {name!r} is not among this run's `outputs`")

    # Answering them.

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

    # Upkeep.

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


class _Family:
    __slots__ = ("_hash", "_key")

    def __init__(self, key: Hashable) -> None:
        self._key, self._hash = key, hash(key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Family) and self._key == other._key


def _shared_key(kind: Kind, values: tuple[Value, ...]) -> Hashable:
    key: Hashable = kind
    for at in kind.shared_at:
        key = key, values[at].tobytes()
    return key


def _work(value: Value) -> int:
    if isinstance(value, list):
        return sum(map(_work, value))
    return len(value) if isinstance(value, dict) else int(np.prod(getattr(value, "shape", ())))
