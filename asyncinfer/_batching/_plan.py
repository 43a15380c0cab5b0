"""Turns the proof and the user's declaration into rules for which requests can be merged."""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from typing import Any

import attrs
import numpy as np

from .._errors import BatchingError, InvalidInputError
from .._model._proto import pb
from .._signature import Signature
from .._tensors import Array, Feature, Value
from .._values import clean
from ._declaration import Batching, BatchingVerdict
from ._proof import Layout, cost_follows_shapes, prove

# A shared input is compared by value for every request. Past this, the request runs alone.
MAX_SHARED_BYTES = 1 << 20


@attrs.frozen
class Padding:
    """One padded axis of one input. Those with the same `group` have the same length."""

    axis: int
    group: int
    fill: Array = attrs.field(eq=False)


@attrs.frozen(eq=False)
class Form:
    """What requests with the same shapes and the same shared values have in common.

    Attributes:
        names: The inputs, in the order of each request's values.
        work: Elements in its batched inputs.
        lengths: Its length in each padding group.
        shared: Our own copies of the shared inputs.
        family: Equal for forms that can be merged.
    """

    names: tuple[str, ...]
    rows: int
    work: int
    lengths: tuple[int, ...]
    shared: Mapping[str, Array]
    family: Hashable


@attrs.frozen(eq=False)
class Plan:
    """How a model is batched.

    Attributes:
        proved: Whether rows are independent by proof, and not only by the user's word.
    """

    signature: Signature
    layout: Layout
    declaration: Batching
    paddings: Mapping[str, tuple[Padding, ...]]
    proved: bool

    def form(self, values: Mapping[str, Value]) -> Form | None:
        """None if this request has to run alone."""
        if values.keys() != self.layout.inputs.keys():
            return None
        row_counts, lengths, shared, family, work = set(), {}, {}, [], 0
        for name, axis in self.layout.inputs.items():
            value = values[name]
            if not isinstance(value, np.ndarray):
                return None
            if axis is None:
                if value.nbytes > MAX_SHARED_BYTES:
                    return None
                shared[name] = value.copy()
                content = tuple(value.flat) if value.dtype.hasobject else value.tobytes()
                family.append((value.dtype, value.shape, content))
                continue
            paddings = self.paddings.get(name, ())
            if value.size == 0 or max([axis, *(p.axis for p in paddings)]) >= value.ndim:
                return None
            shape = list(value.shape)
            row_counts.add(shape[axis])
            shape[axis] = 0
            for padding in paddings:
                lengths[padding.group], shape[padding.axis] = shape[padding.axis], 0
            family.append((value.dtype, tuple(shape), b""))
            work += value.size
        # Inputs that disagree on the row count are broadcast, which would reach across callers.
        if len(row_counts) != 1:
            return None
        ordered = tuple(lengths[group] for group in sorted(lengths))
        # Padding a wide image and a tall one to a common square would be nearly all waste.
        aspect = tuple(round(math.log2(length / ordered[0])) for length in ordered[1:])
        return Form(tuple(values), row_counts.pop(), work, ordered, shared, (*family, aspect))


@attrs.frozen
class Findings:
    """What was found out at a load.

    Attributes:
        plan: None if requests never share a call.
        row_axes: The batch axis of each input, as far as it is known. Streams need it regardless.
        steady: Whether a call's cost follows from the shapes of its inputs.
        steady_by_form: Whether it follows from those and the values of the shared inputs.
    """

    plan: Plan | None
    verdict: BatchingVerdict
    row_axes: Mapping[str, int | None]
    steady: bool = False
    steady_by_form: bool = False


def study(model: pb.ModelProto, signature: Signature, batching: bool | Batching) -> Findings:
    findings = plan_batching(model, signature, batching)
    steady = cost_follows_shapes(model)
    shared = [name for name, axis in findings.row_axes.items() if axis is None]
    by_form = steady or bool(shared and cost_follows_shapes(model, shared))
    return attrs.evolve(findings, steady=steady, steady_by_form=by_form)


def plan_batching(
    model: pb.ModelProto, signature: Signature, batching: bool | Batching
) -> Findings:
    declaration = Batching() if isinstance(batching, bool) else batching
    if not isinstance(declaration, Batching):
        raise TypeError(f"batching must be True, False or a Batching, got {batching!r}")
    try:
        axes = _declared_axes(signature, declaration.axes or {})
        paddings = _paddings(signature, declaration.pad or {})
    except InvalidInputError as error:
        raise BatchingError(str(error)) from None

    proof = prove(model, axes or None)
    layout, reason = proof.layout, proof.reason
    if batching is False:
        verdict = BatchingVerdict(False, "switched off by batching=False")
        return Findings(None, verdict, layout.inputs if layout else {})
    if layout is None:
        if declaration.exact and not axes:
            return Findings(None, BatchingVerdict(False, reason), {})
        layout = _assumed_layout(signature, axes)
        word = "axes are declared" if declaration.exact else "exact=False accepts coupled rows"
        reason = f"{word}; not proved: {reason}"
    for name, padded in paddings.items():
        if layout.inputs.get(name) in (None, *(padding.axis for padding in padded)):
            raise BatchingError(
                f"{signature.model}: {name!r} can be padded only if it is batched, and not along "
                "its batch axis"
            )
    plan = Plan(signature, layout, declaration, paddings, proved=proof.layout is not None)
    return Findings(plan, BatchingVerdict(True, reason), layout.inputs)


def _axis_of(signature: Signature, feature: Feature, axis: int) -> int:
    """`axis` counted from the front."""
    if feature.element is not None and axis == 0:
        return 0
    rank = None if feature.shape is None else len(feature.shape)
    if rank is None and axis >= 0:
        return axis
    if rank is None or not -rank <= axis < rank:
        raise BatchingError(
            f"{signature.model}: {feature.name!r} is {feature.type_text}, which has no axis {axis}"
        )
    if feature in signature.inputs and isinstance((feature.shape or ())[axis], int):
        raise BatchingError(
            f"{signature.model}: {feature.name!r} is {feature.type_text}, so axis {axis} is fixed"
        )
    return axis % rank


def _declared_axes(signature: Signature, axes: Mapping[str, int | None]) -> dict[str, int | None]:
    declared = {}
    for name, axis in axes.items():
        feature = signature.output_by_name.get(name) or signature.input(name)
        declared[name] = None if axis is None else _axis_of(signature, feature, axis)
    return declared


def _paddings(signature: Signature, pad: Mapping[Any, Any]) -> dict[str, tuple[Padding, ...]]:
    paddings: dict[str, dict[int, Padding]] = {}
    # A declaration by input and axis overrides one by dimension name.
    ordered = sorted(pad.items(), key=lambda item: not isinstance(item[0], str))
    for group, (key, fill) in enumerate(ordered):
        if isinstance(key, str):
            places = [
                (feature, axis)
                for feature in signature.inputs
                for axis, dimension in enumerate(feature.shape or ())
                if dimension == key
            ]
            if not places:
                raise BatchingError(f"{signature.model}: no input has a dimension named {key!r}")
        else:
            feature = signature.input(key[0])
            places = [(feature, _axis_of(signature, feature, key[1]))]
        for feature, axis in places:
            value = clean(signature.model, attrs.evolve(feature, shape=()), fill)
            paddings.setdefault(feature.name, {})[axis] = Padding(axis, group, value)
    used = sorted({padding.group for by_axis in paddings.values() for padding in by_axis.values()})
    return {
        name: tuple(attrs.evolve(p, group=used.index(p.group)) for p in by_axis.values())
        for name, by_axis in paddings.items()
    }


def _assumed_layout(signature: Signature, axes: Mapping[str, int | None]) -> Layout:
    """The declared axes and, for the rest, the likeliest ones. The probe tests them."""
    batch_names = {
        feature.shape[axis]
        for feature in signature.inputs
        if feature.shape and (axis := axes.get(feature.name, 0)) is not None
        if isinstance(feature.shape[axis], str) and (feature.name in axes or not axes)
    }

    def likeliest(feature: Feature) -> int | None:
        if feature.name in axes:
            return axes[feature.name]
        if feature.shape is None or feature.element is not None:
            return 0
        named = [axis for axis, size in enumerate(feature.shape) if size in batch_names]
        free = [axis for axis, size in enumerate(feature.shape) if not isinstance(size, int)]
        return next(iter(named or free), None)

    return Layout(
        {feature.name: likeliest(feature) for feature in signature.inputs},
        {feature.name: likeliest(feature) for feature in signature.outputs},
    )
