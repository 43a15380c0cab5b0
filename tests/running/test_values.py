import types

import ml_dtypes
import numpy as np
import pytest

import asyncinfer
from tests.loops import run_all
from tests.models import parse


@pytest.fixture(scope="module")
def identity():
    with asyncinfer.open_runtime() as runtime:
        yield lambda kind: runtime.load_sync(
            parse(f"m ({kind} x) => ({kind} y) {{ y = Identity(x) }}")
        )


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


CLEAN = np.arange(6, dtype=np.float32).reshape(2, 3)
DISGUISES = {
    "list": CLEAN.tolist(),
    "strided": np.repeat(CLEAN, 2, axis=1)[:, ::2],
    "reversed": CLEAN[::-1].copy()[::-1],
    "fortran": np.asfortranarray(CLEAN),
    "read-only": np.frombuffer(CLEAN.tobytes(), np.float32).reshape(2, 3),
    "unaligned": np.frombuffer(b"." + CLEAN.tobytes(), np.float32, offset=1).reshape(2, 3),
    "big-endian": CLEAN.astype(">f4"),
    "float64": CLEAN.astype(np.float64),
    "integers": CLEAN.astype(np.int64),
    "objects": CLEAN.astype(object),
    "bfloat16": CLEAN.astype(ml_dtypes.bfloat16),
    "masked": np.ma.array(CLEAN),
    "dlpack": OnlyDLPack(CLEAN),
}


@pytest.mark.parametrize("disguise", DISGUISES)
async def test_any_form_of_an_array_gives_the_clean_result_alone_and_batched(identity, disguise):
    graph = identity("float[n, 3]")
    results = [await graph.run(types.MappingProxyType({"x": DISGUISES[disguise]}))]
    results += await run_all(graph, [{"x": DISGUISES[disguise]}, {"x": CLEAN}] * 20)
    for result in results:
        np.testing.assert_array_equal(result["y"], CLEAN, strict=True)


@pytest.mark.parametrize(
    ("kind", "value", "expected"),
    [
        ("float", 2, np.array(2, np.float32)),
        ("int64", np.int8(3), np.array(3)),
        ("int32[n]", [1.0, 2.0], np.array([1, 2], np.int32)),
        ("int64[n]", [2**60 + 1, 1.0], np.array([2**60 + 1, 1])),
        ("int64[n]", [], np.array([], np.int64)),
        ("bool[n]", [0, 1], np.array([False, True])),
        ("float[n]", [np.inf, np.nan], np.array([np.inf, np.nan], np.float32)),
        ("bfloat16[n]", [1.5], np.array([1.5], ml_dtypes.bfloat16)),
        ("string[n]", ["é", ""], np.array(["é", ""], object)),
        ("string[n]", np.array(["é".encode(), b"ab"]), np.array(["é", "ab"], object)),
        ("string[n]", np.array(["a"], np.dtypes.StringDType()), np.array(["a"], object)),
        ("string", b"text", np.array("text", object)),
    ],
)
async def test_conversions_that_lose_nothing(identity, kind, value, expected):
    for result in await run_all(identity(kind), [{"x": value}] * 12):
        np.testing.assert_array_equal(result["y"], expected, strict=True)


@pytest.mark.parametrize(
    ("kind", "inputs", "message"),
    [
        ("float[n, 3]", {}, "'x' .* is missing"),
        ("float[n, 3]", {"x": CLEAN, "xx": CLEAN}, "no input 'xx'; did you mean 'x'"),
        ("float[n, 3]", CLEAN, "must be a dict"),
        ("float[n, 3]", {"x": CLEAN[0]}, "rank 1, not 2; is the batch axis missing"),
        ("float[n, 3]", {"x": CLEAN.T}, r"float32\[n, 3\], got shape \[3, 2\]"),
        ("float[n, 3]", {"x": [[1, 2, 3], [4]]}, "got list"),
        ("float[n]", {"x": None}, "got None"),
        ("float[n]", {"x": [1, None]}, "NoneType"),
        ("float[n]", {"x": ["1"]}, "got text"),
        ("float[n]", {"x": [1j]}, "complex"),
        ("float[n]", {"x": [1e300]}, "out of range"),
        ("float[n]", {"x": np.ma.array([1.0], mask=[True])}, "masked"),
        ("float[n]", {"x": np.broadcast_to(np.float64(1), 10 << 30)}, "over the limit"),
        ("int64[n]", {"x": [1.5]}, "1.5, a fraction"),
        ("int64[n]", {"x": [np.nan]}, "nan"),
        ("int64[n]", {"x": [2**63]}, "out of range"),
        ("int64[n]", {"x": [2**70]}, "does not fit"),
        ("uint8[n]", {"x": [-1]}, "out of range"),
        ("bool[n]", {"x": [2]}, "out of range"),
        ("string[n]", {"x": ["a", 1]}, "int at element 1"),
        ("string[n]", {"x": [b"\xff"]}, "not UTF-8"),
        ("seq(float[n])", {"x": CLEAN}, "not a list"),
    ],
)
def test_anything_else_is_refused_before_queuing(identity, kind, inputs, message):
    graph = identity(kind)
    with pytest.raises(asyncinfer.InvalidInputError, match=message):
        graph.run_sync(inputs)
    assert graph.statistics().engine_calls == 0


@pytest.mark.parametrize(
    ("kind", "fits", "misfits"),
    [
        ("float", [np.inf, np.nan, 1e-60], [1, 1e39, np.inf]),
        ("float16", [-np.inf, 65504.0, 0.1], [7e4, 0, 0]),
        ("int32", [-(2**31), 0, 1], [0, 0, 2**31]),
        ("int64", [1.0, 2.0, 3.0], [1.0, 2.5, 3.0]),
    ],
)
def test_a_conversion_is_checked_even_when_its_shape_is_known(identity, kind, fits, misfits):
    graph = identity(f"{kind}[n]")
    expected = np.array(fits).astype(graph.inputs[0].dtype)
    for _ in range(2):
        actual = graph.run_sync({"x": np.array(fits)})["y"]
        np.testing.assert_array_equal(actual, expected, strict=True)
    with pytest.raises(asyncinfer.InvalidInputError, match=r"out of range|a fraction"):
        graph.run_sync({"x": np.array(misfits)})


def test_strings_are_checked_every_time(identity):
    graph = identity("string[n]")
    graph.run_sync({"x": np.array(["a"], object)})
    assert graph.run_sync({"x": np.array([b"b"], object)})["y"] == ["b"]


def test_sequences_optionals_and_maps(identity):
    sequence = identity("seq(float[n])").run_sync({"x": [[1], np.ones(2)]})["y"]
    assert [item.tolist() for item in sequence] == [[1], [1, 1]]
    optional = identity("optional(float[n])")
    assert optional.run_sync({}) == optional.run_sync({"x": None}) == {"y": None}
    assert optional.run_sync({"x": [3]}) == {"y": 3}
    model = parse(
        "m (map(string, float) x) => (float[1, 2] y) "
        '{ y = ai.onnx.ml.DictVectorizer <string_vocabulary = ["a", "b"]> (x) }'
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    with asyncinfer.open_runtime() as runtime:
        assert runtime.load_sync(model).run_sync({"x": {"b": 2}})["y"].tolist() == [[0, 2]]


def test_inputs_must_agree_on_a_named_dimension():
    with asyncinfer.open_runtime() as runtime:
        graph = runtime.load_sync(
            parse("m (float[n] a, float[n] b) => (float[n] y) { y = Add(a, b) }")
        )
        with pytest.raises(asyncinfer.InvalidInputError, match="n = 1, but it is 2 in 'a'"):
            graph.run_sync({"a": [1, 2], "b": [1]})


async def test_a_large_conversion_is_checked_like_a_small_one(identity):
    graph = identity("int32[n]")
    values = np.arange(3 << 20, dtype=np.float64)
    assert (await graph.run({"x": values}))["y"][-1] == values[-1]
    with pytest.raises(asyncinfer.InvalidInputError, match="fraction"):
        await graph.run({"x": values + 0.5})
