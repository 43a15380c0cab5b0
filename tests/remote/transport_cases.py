"""What must hold whatever carries the protocol.

A subclass gives a `backend` fixture, and `workers()`, which lists that backend's processes.
"""

import platform
import shutil
import types
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest

from asyncinfer._errors import InvalidModelError, RunError, UnsupportedError
from asyncinfer.backends import Call, RunOptions, get_backend
from asyncinfer.testing import check_backend
from tests.models import parse
from tests.remote.helpers import (
    COUNT,
    DIVIDE,
    FATAL,
    FOREVER,
    NEGATE,
    STUBBORN,
    image,
    is_gone,
    loaded,
    run,
    wait_until,
    wait_until_computing,
)

needs_fatal_division = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="only x86 traps on the division that overflows"
)

TENSORS = {
    "float": np.arange(24, dtype=np.float32).reshape(4, 6)[::-1, ::2],
    "double": np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    "int64": np.broadcast_to(np.int64(2**62 + 1), (2, 3)),
    "bool": np.zeros((0, 3), bool),
    "uint8": np.arange(6 << 20).astype(np.uint8).reshape(2, -1),
    "float16": np.array([[0.5, np.inf]], np.float16),
    "bfloat16": np.array([[1.5, -2.0]], ml_dtypes.bfloat16),
    "string": np.array([["", "naïve ☃"]], object),
}


class TransportCases:
    @pytest.mark.parametrize("element", TENSORS)
    def test_tensors_cross_and_belong_to_the_caller(self, backend, element):
        x = TENSORS[element]
        model = parse(f"same ({element}[a, b] x) => ({element}[a, b] y) {{ y = Identity(x) }}")
        with loaded(backend, model) as session:
            y = run(session, {"x": x})
            run(session, {"x": x[:, ::-1]})
        np.testing.assert_array_equal(y, x, strict=True)
        assert y.flags.writeable
        assert y.flags.owndata

    def test_scalars_sequences_maps_and_optionals_cross(self, backend):
        model = parse("""
            kinds (seq(float[n]) s, optional(float[n]) o, float[1, 2] p)
                => (seq(float[n]) t, bool has, seq(map(int64, float)) m) {
                t = Identity(s)
                has = OptionalHasElement(o)
                m = ai.onnx.ml.ZipMap<classlabels_int64s = [7, 9]>(p)
            }""")
        model.opset_import.add(domain="ai.onnx.ml", version=1)
        parts = [np.ones(2, np.float32), np.zeros(3, np.float32)]
        inputs = {"s": parts, "o": None, "p": np.array([[0.25, 0.75]], np.float32)}
        with loaded(backend, model) as session:
            m, has, t = session.run(inputs, ["m", "has", "t"], Call())
        assert m == [{7: 0.25, 9: 0.75}]
        np.testing.assert_array_equal(has, np.array(False), strict=True)
        assert [part.tolist() for part in t] == [[1, 1], [0, 0, 0]]
        assert all(part.flags.writeable for part in t)

    def test_errors_keep_their_type_and_the_engines_words(self, backend):
        model = parse("pick (float[3] x, int64[1] i) => (float[1] y) { y = Gather(x, i) }")
        x = np.arange(3, dtype=np.float32)
        with loaded(backend, model) as session:
            with pytest.raises(RunError, match=r"pick.*out of data bounds") as caught:
                run(session, {"x": x, "i": np.array([5])})
            assert "out of data bounds" in str(caught.value.__cause__)
            assert run(session, {"x": x, "i": np.array([2])}) == [2]
        unknown = parse("odd (float[1] x) => (float[1] y) { y = NoSuchOperator(x) }")
        with (
            pytest.raises((InvalidModelError, UnsupportedError), match="NoSuchOperator"),
            loaded(backend, unknown),
        ):
            pass
        assert "NoSuchOperator" in backend.info.supports(unknown).reason

    def test_it_follows_the_engine(self, backend):
        engine = get_backend("onnxruntime")
        assert backend.info.version == engine.info.version
        assert backend.info.opsets == engine.info.opsets
        assert backend.load_options == engine.load_options
        assert backend.run_options == engine.run_options
        assert backend.info.supports(NEGATE).level == "native"

    def test_options_reach_the_engine(self, backend, tmp_path):
        saved = tmp_path / "optimized.onnx"
        config = types.MappingProxyType({"memory.enable_memory_arena_shrinkage": "nowhere:0"})
        with loaded(backend, NEGATE, optimized_model_path=saved) as session:
            assert saved.exists()
            with pytest.raises(RunError, match="nowhere"):
                run(session, {"x": np.ones(1, np.float32)}, Call(1, RunOptions(config=config)))

    def test_a_stopped_run_spares_its_worker(self, backend):
        with loaded(backend, COUNT) as session, ThreadPoolExecutor() as threads:
            call = Call()
            running = threads.submit(run, session, FOREVER, call)
            worker = wait_until_computing(self.workers())
            call.stop()
            with pytest.raises(RunError, match="stopped"):
                running.result()
            later = threads.submit(run, session, {"n": np.array(20_000)})
            call.stop()
            assert later.result() == 20_000
            assert not is_gone(worker)

    def test_a_run_that_will_not_stop_is_killed(self, backend):
        with loaded(backend, STUBBORN) as session, ThreadPoolExecutor() as threads:
            call = Call()
            running = threads.submit(run, session, image(2000), call)
            worker = wait_until_computing(self.workers())
            call.stop()
            with pytest.raises(RunError, match="stopped"):
                running.result()
            wait_until(lambda: is_gone(worker))
            assert run(session, image(1000)) == 1

    def test_new_workers_need_none_of_the_users_files(self, backend, tmp_path):
        weights = np.random.default_rng(0).random(1_500_000, np.float32)  # more than one chunk
        model = parse("look (int64[n] i) => (float[n] y) { y = Gather(w, i) }")
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
        path = tmp_path / "model" / "look.onnx"
        (path.parent / "deep").mkdir(parents=True)
        onnx.save(model, path, save_as_external_data=True, location="deep/weights.bin")
        with loaded(backend, path) as session:
            shutil.rmtree(path.parent)
            for worker in self.workers():
                worker.kill()
            np.testing.assert_array_equal(run(session, {"i": np.array([0, -1])}), weights[[0, -1]])

    @needs_fatal_division
    def test_a_crash_fails_only_its_own_call(self, backend):
        with loaded(backend, DIVIDE) as session, ThreadPoolExecutor() as threads:
            guilty = threads.submit(run, session, FATAL)
            innocent = {"a": np.array([12]), "b": np.array([4])}
            while not guilty.done():
                assert run(session, innocent) == [3]
            with pytest.raises(RunError, match=r"divide: every .* worker .* died"):
                guilty.result()
            assert run(session, innocent) == [3]

    def test_it_keeps_the_contract(self, backend):
        check_backend(backend)
