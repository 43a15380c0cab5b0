"""Checks a whole request against a model's inputs and outputs."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from ._errors import InvalidInputError
from ._tensors import DeviceTensor, Feature, FeatureKind, Value
from ._values import as_numbers, check_shape, clean, clean_all, misfit

QUICK_TO_CONVERT = 1 << 16


@attrs.frozen(eq=False)
class Signature:
    model: str
    inputs: tuple[Feature, ...]
    outputs: tuple[Feature, ...]
    overridable_inputs: tuple[Feature, ...]
    input_by_name: Mapping[str, Feature] = attrs.field(init=False)
    output_by_name: Mapping[str, Feature] = attrs.field(init=False)

    @input_by_name.default
    def _index_inputs(self) -> Mapping[str, Feature]:
        return {feature.name: feature for feature in (*self.inputs, *self.overridable_inputs)}

    @output_by_name.default
    def _index_outputs(self) -> Mapping[str, Feature]:
        return {feature.name: feature for feature in self.outputs}

    def input(self, name: str) -> Feature:
        return self._look_up("input", self.input_by_name, name)

    def output(self, name: str) -> Feature:
        return self._look_up("output", self.output_by_name, name)

    def _look_up(self, role: str, features: Mapping[str, Feature], name: str) -> Feature:
        if name in features:
            return features[name]
        nearest = difflib.get_close_matches(str(name), features, n=1)
        hint = f"did you mean {nearest[0]!r}?" if nearest else f"it has {_listed(features)}"
        raise InvalidInputError(f"{self.model}: there is no {role} {name!r}; {hint}")

    def check_names(self, inputs: Any) -> None:
        if not isinstance(inputs, Mapping):
            raise InvalidInputError(
                f"{self.model}: inputs must be a dict with {_listed(f.name for f in self.inputs)}, "
                f"got {type(inputs).__name__}"
            )
        for name in inputs:
            self.input(name)
        for feature in self.inputs:
            if feature.name not in inputs and feature.kind is not FeatureKind.OPTIONAL:
                raise InvalidInputError(
                    f"{self.model}: input {feature.name!r} ({feature.type_text}) is missing"
                )

    def pick(self, item: Any, needed: Sequence[Feature]) -> Any:
        """From a dict, the `needed` inputs and any overrides. A bare value is the sole input."""
        if type(item) is not np.ndarray and isinstance(item, Mapping):
            names = [feature.name for feature in (*needed, *self.overridable_inputs)]
            picked = {name: item[name] for name in names if name in item}
            if picked or len(needed) != 1 or needed[0].kind is not FeatureKind.MAP:
                # With nothing to pick, the whole dict makes for the more helpful error.
                return picked or item
        return {needed[0].name: item} if len(needed) == 1 else item

    def check_unread(self, inputs: Any) -> dict[str, Any]:
        """Check what can be checked while the arrays may still hold garbage. Returns them."""
        self.check_names(inputs)
        arrays = {k: v for k, v in inputs.items() if isinstance(v, np.ndarray | DeviceTensor)}
        for name, array in arrays.items():
            feature = self.input_by_name[name]
            if feature.element is None:
                check_shape(self.model, feature, array.shape)
                if array.dtype != feature.dtype:
                    clean(self.model, attrs.evolve(feature, shape=None), np.empty(0, array.dtype))
        return arrays

    def with_own_types(self, inputs: Mapping[str, Any]) -> dict[str, Any] | None:
        """A quick `clean` of small arrays' types, and nothing else. None if it did not apply."""
        converted, changed = {}, False
        for name, value in inputs.items():
            if type(value) is not np.ndarray or (feature := self.input_by_name.get(name)) is None:
                return None
            dtype = feature.dtype
            if dtype is not None and value.dtype != dtype:
                if dtype.hasobject or value.dtype.hasobject or value.size > QUICK_TO_CONVERT:
                    return None
                try:
                    value, changed = as_numbers(self.model, feature, value, dtype), True
                except InvalidInputError:
                    return None
            converted[name] = value
        return converted if changed else None

    def clean(self, inputs: Any) -> dict[str, Value]:
        self.check_names(inputs)
        given = [(self.input_by_name[name], value) for name, value in inputs.items()]
        values = clean_all(self.model, given)
        for feature in self.inputs:
            values.setdefault(feature.name, None)
        if len(values) > 1:
            self._named_sizes(values)
        return values

    def _named_sizes(self, values: Mapping[str, Value]) -> dict[str, int]:
        """The size of each named dimension. Engines would broadcast inputs that disagree on one."""
        sizes: dict[str, tuple[int, str]] = {}
        for name, value in values.items():
            feature = self.input_by_name[name]
            if feature.element is not None or feature.shape is None:
                continue
            for dimension, size in zip(feature.shape, value.shape, strict=True):
                if _is_a_name(dimension):
                    expected, source = sizes.setdefault(str(dimension), (size, name))
                    if size != expected:
                        got = f"{dimension} = {size}, but it is {expected} in {source!r}"
                        raise misfit(self.model, feature, got)
        return {dimension: size for dimension, (size, _) in sizes.items()}

    def select(self, outputs: Iterable[str] | None) -> tuple[str, ...] | None:
        if outputs is None:
            return None
        names = (outputs,) if isinstance(outputs, str) else tuple(dict.fromkeys(outputs))
        if not names:
            raise InvalidInputError(f"{self.model}: `outputs` is empty; leave it out to get all")
        return tuple(self.output(name).name for name in names)

    def check_out(self, out: Any, selected: Collection[str] | None, inputs: Any) -> None:
        """Check the arrays that a run is to fill, as far as the model's declarations allow."""
        if not isinstance(out, Mapping):
            raise InvalidInputError(f"{self.model}: `out` must be a dict, got {type(out).__name__}")
        sizes = self._named_sizes(self.check_unread(inputs)) if isinstance(inputs, Mapping) else {}
        for name, array in out.items():
            feature = self.output(name)
            if selected is not None and name not in selected:
                raise InvalidInputError(f"{self.model}: {name!r} is in `out` but not in `outputs`")
            if feature.element is not None or not isinstance(array, np.ndarray | DeviceTensor):
                raise misfit(self.model, feature, f"{type(array).__name__} to fill, not an array")
            if feature.dtype is not None and array.dtype != feature.dtype:
                raise misfit(self.model, feature, f"an array of {array.dtype} to fill")
            if isinstance(array, np.ndarray) and not array.flags.writeable:
                raise misfit(self.model, feature, "a read-only array to fill")
            if feature.shape is not None:
                shape = tuple(sizes.get(d, d) if isinstance(d, str) else d for d in feature.shape)
                check_shape(self.model, attrs.evolve(feature, shape=shape), array.shape)

    def difference(self, other: Signature) -> str | None:
        """How `other` would break this one's callers. Names of dimensions do not count."""
        for role in ("inputs", "outputs", "overridable_inputs"):
            ours, theirs = ({f.name: f for f in getattr(side, role)} for side in (self, other))
            if ours.keys() != theirs.keys():
                return f"its {role} are {_listed(theirs)}, not {_listed(ours)}"
            for name, feature in ours.items():
                if _essence(feature) != _essence(theirs[name]):
                    return f"{name!r} is {theirs[name].type_text}, not {feature.type_text}"
        return None


def _is_a_name(dimension: object) -> bool:
    # Some exporters write "None" or "-1" for every free size.
    return isinstance(dimension, str) and dimension not in ("None", "-1")


def _essence(feature: Feature) -> object:
    shape = feature.shape and tuple(d if isinstance(d, int) else None for d in feature.shape)
    element = feature.element and _essence(feature.element)
    return feature.kind, feature.element_type, feature.key_type, shape, element


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"
