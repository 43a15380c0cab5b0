"""Makes up inputs for `bench` from their declared shapes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import attrs
import numpy as np

from .._model._names import suggestion
from .._tensors import STRING, Array, Feature, FeatureKind
from .._values import check_size
from ._text import CommandError, split_pair, whole_numbers


@attrs.frozen
class Sizes:
    """The user's choices for dynamic sizes: by their names, and as inputs' whole shapes."""

    named: dict[str, int]
    shapes: dict[str, list[int]]

    @classmethod
    def parse(cls, dims: Sequence[str], shapes: Sequence[str]) -> Sizes:
        named = {}
        for name, text in (split_pair(dim, "--dim", "NAME=SIZE") for dim in dims):
            named[name], *extra = whole_numbers(text, "--dim")
            if extra:
                raise CommandError(f"--dim takes one size, got {text!r}")
        pairs = (split_pair(shape, "--shape", "INPUT=N,N,...") for shape in shapes)
        return cls(named, {name: whole_numbers(text, "--shape") for name, text in pairs})


def make_up(model: str, features: Sequence[Feature], sizes: Sizes) -> dict[str, Array]:
    dimensions = {size for f in features for size in f.shape or () if isinstance(size, str)}
    for option, asked, known in (
        ("--dim", sizes.named, dimensions),
        ("--shape", sizes.shapes, {feature.name for feature in features}),
    ):
        for name in asked.keys() - known:
            hint = suggestion(name, known) or f"; it may be one of {sorted(known)}"
            raise CommandError(f"{option} {name!r} fits no input that is to be made up{hint}")
    return {feature.name: _make_one(model, feature, sizes) for feature in features}


def _make_one(model: str, feature: Feature, sizes: Sizes) -> Array:
    name, dtype = feature.name, feature.dtype
    if feature.kind is not FeatureKind.TENSOR or dtype is None:
        raise CommandError(f"cannot make up {name!r}, a {feature.type_text}: give its value")
    if name in sizes.shapes:
        shape = sizes.shapes[name]
    elif feature.shape is None:
        raise CommandError(f"the rank of {name!r} is not declared: give --shape {name}=N,N,...")
    else:
        shape = [d if isinstance(d, int) else sizes.named.get(d or "", 1) for d in feature.shape]
    check_size(model, repr(name), math.prod(max(size, 1) for size in shape) * dtype.itemsize)
    if "float" in dtype.name:
        return np.asarray(np.random.default_rng(0).random(shape, np.float32), dtype)
    # One is sound as a mask, a length and most indices.
    return np.full(shape, "text" if feature.element_type == STRING else 1, dtype)
