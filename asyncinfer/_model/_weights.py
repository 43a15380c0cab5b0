"""Puts weights that were supplied apart from a model into it."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._errors import InvalidInputError
from .._tensors import Feature, FeatureKind
from .._values import clean
from ._features import OVERRIDABLE_SINCE, checked_type, describe
from ._stored import Stored, make_tensor


def with_weights(stored: Stored, weights: Mapping[str, ArrayLike]) -> Stored:
    """A copy in which each named initializer or input holds the given value."""
    result = stored.copy()
    graph = result.skeleton.graph
    inputs = {value.name: describe(stored.name, value) for value in graph.input}
    shapes = [(tensor, tensor.dims) for tensor in graph.initializer]
    shapes += ((sparse.values, sparse.dims) for sparse in graph.sparse_initializer)
    initializers = {
        tensor.name: Feature(
            tensor.name,
            element_type=checked_type(stored.name, tensor.name, tensor.data_type),
            shape=tuple(dims),
        )
        for tensor, dims in shapes
    }
    features = initializers | inputs
    tensors = []
    for name, value in weights.items():
        if name not in features:
            raise InvalidInputError(
                f"{stored.name}: weights name {name!r}, which is no initializer or input"
                + suggestion(name, features)
            )
        feature = features[name]
        array = clean(stored.name, feature, value) if feature.kind is FeatureKind.TENSOR else None
        if not isinstance(array, np.ndarray):
            raise InvalidInputError(f"{stored.name}: the weight {name!r} must be a host tensor")
        tensors.append(make_tensor(name, array, result.payloads))
    remove_named(graph.initializer, weights.keys())
    for index in reversed(range(len(graph.sparse_initializer))):
        if graph.sparse_initializer[index].values.name in weights:
            del graph.sparse_initializer[index]
    graph.initializer.extend(tensors)
    if result.skeleton.ir_version >= OVERRIDABLE_SINCE:
        remove_named(graph.input, weights.keys() - initializers.keys())
    return result


def remove_named(messages: Any, names: Collection[str]) -> None:
    for index in reversed(range(len(messages))):
        if messages[index].name in names:
            del messages[index]


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    return f"; did you mean {by_lower[near[0]]!r}?" if near else ""
