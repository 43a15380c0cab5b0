"""Turns callers' inputs into requests for a loaded model.

Checking inputs and planning their merge is done once for each set of shapes. After that, making
a request is one look-up.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy import ndarray

from .._batching import BatchingVerdict, Findings, Merger, Packing
from .._errors import InvalidInputError
from .._policy import Account
from .._signature import Signature
from .._tensors import DeviceTensor, Value
from ..backends import RunOptions
from ._engines import Engines
from ._program import Program
from ._request import PLAIN, Kind, Request, Terms

if TYPE_CHECKING:
    from ._scheduler import Scheduler

KINDS_REMEMBERED = 4096
SHARED_BYTES_REMEMBERED = 16 << 20
# Converting more elements than this would hold the loop for milliseconds.
SLOW_TO_CONVERT = 1 << 20

T = TypeVar("T")
Pairs = tuple[tuple[str, T], ...]

_describe = attrgetter("__class__", "shape", "dtype")


class ModelIntake(Program):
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
