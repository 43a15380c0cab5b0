"""ONNX's node tests, through the public interface."""

import re

import numpy as np
import pytest

import asyncinfer
from tests.backends.node_cases import data, matches, node_cases
from tests.models import bare


def bare_passes(case, inputs, expected):
    try:
        return matches(case, list(expected.values()), bare(case.model).run(list(expected), inputs))
    except Exception:
        return False


async def failure(runtime, case, inputs, expected):
    try:
        graph = await runtime.load(case.model)
        try:
            actual = await graph.run(inputs)
        finally:
            await graph.aclose()
    except asyncinfer.AsyncInferError as error:
        return repr(error)
    is_right = matches(case, list(expected.values()), [actual[name] for name in expected])
    return None if is_right else "wrong answer"


async def test_all_that_bare_onnxruntime_passes():
    results = {}
    async with asyncinfer.open_runtime() as runtime:
        for case in node_cases():
            inputs, expected = data(case)
            if bare_passes(case, inputs, expected):
                results[case.name] = await failure(runtime, case, inputs, expected)
    assert {name: problem for name, problem in results.items() if problem} == {}
    assert len(results) > 1500


async def test_types_that_bare_onnxruntime_cannot_pass():
    answered = 0
    async with asyncinfer.open_runtime() as runtime:
        for case in node_cases():
            if re.match(r"test_cast(like)?_FLOAT(16)?_to_U?INT[24]", case.name):
                continue  # they cast values out of range, for which ONNX defines no result
            inputs, expected = data(case)
            values = (*inputs.values(), *expected.values())
            if any(isinstance(each, np.ndarray) and each.dtype.isbuiltin == 2 for each in values):
                problem = await failure(runtime, case, inputs, expected)
                assert problem != "wrong answer", case.name
                answered += problem is None
    assert answered > 100


@pytest.mark.slow
async def test_the_reference_evaluator_passes_nearly_all():
    async with asyncinfer.open_runtime(backends=["reference"]) as runtime:
        problems = [await failure(runtime, case, *data(case)) for case in node_cases()]
    assert problems.count(None) > 0.97 * len(problems)
