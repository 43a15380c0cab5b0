"""What a stream carries from one step to the next, and what it starts from."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import attrs
import numpy as np

from .._errors import InvalidInputError
from .._signature import Signature
from .._tensors import Array, Feature, Value, shape_text
from .._values import check_size, clean


class Wiring:
    """A stream's declaration, checked against the model.

    Attributes:
        links: Each state input, with the output that feeds it.
        step_inputs: The inputs that are left for each step to give.
    """

    def __init__(
        self,
        signature: Signature,
        row_axes: Mapping[str, int | None],
        state: Mapping[str, str],
        constants: Mapping[str, Any],
        overlap: Mapping[str, int],
        initial: Mapping[str, Any],
    ) -> None:
        self.signature = signature
        self.links = tuple(state.items())
        self.state_outputs = tuple(set(state.values()))
        self.overlap = tuple(overlap.items())
        self._row_axes = row_axes
        model = signature.model
        self.step_inputs = [f for f in signature.inputs if f.name not in {*state, *constants}]
        for name, output in self.links:
            ours, theirs = signature.input(name), signature.output(output)
            if name in constants:
                raise InvalidInputError(f"{model}: {name!r} is both a state and a constant")
            if ours.element_type != theirs.element_type:
                raise InvalidInputError(
                    f"{model}: {output!r} ({theirs.type_text}) cannot feed "
                    f"{name!r} ({ours.type_text})"
                )
        for name in initial.keys() - state.keys():
            raise InvalidInputError(f"{model}: {name!r} is in `initial` but not in `state`")
        for name, size in self.overlap:
            if (
                signature.input(name) not in self.step_inputs
                or not isinstance(size, int)
                or size < 1
            ):
                raise InvalidInputError(
                    f"{model}: overlap needs an input of each step and a positive number of "
                    f"values, got {name!r}: {size!r}"
                )
        # Copies, so that what the user does to theirs later changes nothing.
        self._given = {
            name: copy.deepcopy(clean(model, signature.input(name), value))
            for name, value in {**constants, **initial}.items()
        }
        self._zeros = {name: self._zero_shape(name) for name in state if name not in initial}

    def _row_axis(self, feature: Feature) -> int | None:
        if feature.name in self._row_axes:
            return self._row_axes[feature.name]
        # With no proof to go by, a state's rows are the dimension that a step's inputs start with.
        firsts = {f.shape[0] for f in self.step_inputs if f.shape and isinstance(f.shape[0], str)}
        return next((axis for axis, size in enumerate(feature.shape or ()) if size in firsts), None)

    def _zero_shape(self, name: str) -> tuple[int | None, ...]:
        """Its shape, with None for the number of rows."""
        feature = self.signature.input(name)
        row_axis = self._row_axis(feature)
        free = {axis for axis, size in enumerate(feature.shape or ()) if not isinstance(size, int)}
        if feature.shape is None or feature.element is not None or free - {row_axis}:
            raise InvalidInputError(
                f"{self.signature.model}: state {name!r} is {feature.type_text}, so its first "
                "value must be given in `initial`"
            )
        return tuple(size if isinstance(size, int) else None for size in feature.shape)

    def start(self, inputs: Mapping[str, Any]) -> dict[str, Value]:
        """The constants and the first state, with as many rows as these first inputs have."""
        rows = 1
        for feature in self.step_inputs:
            axis = self._row_axis(feature)
            if axis is not None and feature.name in inputs:
                shape = self.clean_chunk(feature.name, inputs[feature.name]).shape
                rows = shape[axis] if axis < len(shape) else 1
                break
        return self._given | {
            name: np.zeros(
                [rows if size is None else size for size in shape], self.signature.input(name).dtype
            )
            for name, shape in self._zeros.items()
        }

    def clean_chunk(self, name: str, chunk: Any) -> Array:
        """A step's value before the overlap is put in front of it, so of any shape."""
        feature = attrs.evolve(self.signature.input(name), shape=None)
        cleaned: Array = clean(self.signature.model, feature, chunk)
        return cleaned

    def overlapped(self, name: str, size: int, tail: Array | None, chunk: Any) -> Array:
        """`chunk` behind `tail`, the end of the step before."""
        if tail is None or type(chunk) is not np.ndarray or chunk.dtype is not tail.dtype:
            chunk = self.clean_chunk(name, chunk)
            if tail is None:
                tail = np.zeros((*chunk.shape[:-1], size), chunk.dtype)
        check_size(self.signature.model, repr(name), chunk.nbytes)
        try:
            return np.concatenate((tail, chunk), -1)
        except ValueError:
            raise InvalidInputError(
                f"{self.signature.model}: {name!r} has shape {shape_text(chunk.shape)}, which "
                f"cannot follow an overlap of shape {shape_text(tail.shape)}"
            ) from None
