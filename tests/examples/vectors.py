"""The embeddings that the MiniLM examples should give, from bare ONNX Runtime."""

import functools

import numpy as np

from examples.embedding import tokenise
from examples.real_models import minilm
from tests.models import bare


@functools.cache
def session():
    return bare(minilm())


def expected_vector(text):
    total = session().run(None, tokenise(text))[0].sum(axis=(0, 1))
    return total / np.linalg.norm(total)
