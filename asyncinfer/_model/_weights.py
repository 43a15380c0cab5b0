"""Puts weights that were supplied apart from a model into it."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from .._errors import InvalidInputError
from .._tensors import Feature, FeatureKind
from .._values import clean
from ._features import OVERRIDABLE_SINCE, checked_type, describe
from ._names import remove_if, remove_initializers, suggestion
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
    remove_initializers(graph, weights.__contains__)
    graph.initializer.extend(tensors)
    if result.skeleton.ir_version >= OVERRIDABLE_SINCE:
        remove_if(graph.input, lambda v: v.name in weights and v.name not in initializers)
    return result
