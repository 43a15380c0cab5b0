import numpy as np
import pytest

from asyncinfer import InvalidInputError
from asyncinfer._tensors import ELEMENT_NAMES, Feature
from asyncinfer._values import clean


def cleaned(kind, value):
    return clean("m", Feature("x", element_type=ELEMENT_NAMES.index(kind)), value)


def test_an_array_of_objects_keeps_its_imaginary_parts_or_is_refused():
    objects = np.array([np.complex64(1 + 2j), 1], object)
    assert cleaned("complex64", objects).tolist() == [1 + 2j, 1]
    with pytest.raises(InvalidInputError, match="complex"):
        cleaned("float32", objects)


def test_lists_nested_beyond_any_rank_are_refused():
    value = [0]
    for _ in range(10_000):
        value = [value]
    with pytest.raises(InvalidInputError):
        cleaned("float32", value)
