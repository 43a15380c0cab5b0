import os

import ml_dtypes
import numpy as np
import onnxruntime as ort
import pytest

from asyncinfer._errors import (
    BackendUnavailableError,
    InvalidInputError,
    UnsupportedError,
)
from asyncinfer._values import close_enough
from asyncinfer.backends import (
    Call,
    DeviceTensor,
    LoadOptions,
    auto_backends,
    discover_backends,
    get_backend,
)
from asyncinfer.backends._onnxruntime import _memory, _providers
from tests.backends.helpers import differs, f32, load, python, run
from tests.models import bare, digits_mlp, minilm, parse, ppocr

NEGATE = parse("g (float[n] x) => (float[n] y, float[n] z) { y = Neg(x) z = Abs(x) }")


def filled(backend, array):
    tensor = backend.allocate(array.shape, array.dtype, pinned=False)
    tensor.write(array)
    return tensor


def test_the_software_adapter_is_listed_but_never_chosen_unasked(webgpu):
    info = next(info for info in discover_backends() if info.name == "onnxruntime:webgpu")
    assert info.available
    assert info.memory_types == ("host", "device")
    assert info.attributes["provider"] == "WebGpuExecutionProvider"
    is_chosen = info.name in [backend.info.name for backend in auto_backends()]
    assert is_chosen == (info.device_type == "gpu")
    assert get_backend("onnxruntime:webgpu:0").info == info


def test_a_real_model_gives_the_cpus_answer(webgpu):
    path = ppocr("classify")
    inputs = {"x": np.random.default_rng(0).random((2, 3, 48, 192), np.float32)}
    session = load(webgpu, path)
    assert session.slots
    assert not session.runs_inline
    actual = session.run(inputs, ["save_infer_model/scale_0.tmp_1"], Call())
    assert close_enough(bare(str(path)).run(None, inputs), actual)


def test_an_output_stays_on_the_device_for_another_model(webgpu):
    first, second = load(webgpu, NEGATE), load(webgpu, NEGATE)
    y, z = first.run({"x": f32(1, 9, -2)[::2]}, ["y", "z"], Call(keep_on_device={"y"}))
    first.close()
    assert isinstance(y, DeviceTensor)
    assert (y.backend, y.shape, y.dtype) == ("onnxruntime:webgpu", (2,), np.float32)
    assert z.tolist() == [1, 2]
    assert run(second, x=y).tolist() == [1, -2]
    target = filled(webgpu, f32(0, 0))
    target.write(y)
    y.write(f32(7, 7))
    assert target.numpy().tolist() == [-1, 2]


def test_a_kept_output_is_not_the_callers_own_buffer(webgpu):
    session = load(webgpu, parse("g (float[n] x) => (float[n] y) { y = Identity(x) }"))
    x = filled(webgpu, f32(1, 2))
    (y,) = session.run({"x": x}, ["y"], Call(keep_on_device={"y"}))
    x.write(f32(0, 0))
    assert y.numpy().tolist() == [1, 2]


@pytest.mark.parametrize(
    "array",
    [
        np.array(2.5, np.float32),
        np.zeros((0, 3), np.float32),
        np.array([2**40 + 1]),
        np.array([True, False, True]),
        np.arange(6, dtype=np.uint8).reshape(2, 3).T,
        np.array([1.5], ml_dtypes.bfloat16),
    ],
)
def test_buffers_hold_what_was_written(webgpu, array):
    assert close_enough(array, filled(webgpu, array).numpy())


def test_buffers_refuse_what_does_not_fit(webgpu):
    with pytest.raises(InvalidInputError, match=r"float32\[2\].*float32\[1\]"):
        filled(webgpu, f32(1, 2)).write(f32(1))
    with pytest.raises(UnsupportedError, match="object"):
        webgpu.allocate((1,), np.dtype(object), pinned=False)


def test_supports_tells_native_from_fallback(webgpu):
    assert webgpu.info.supports(NEGATE).level == "native"
    support = webgpu.info.supports(digits_mlp())
    assert support.level == "fallback"
    assert "ArrayFeatureExtractor" in support.reason


def test_unchecked_indices_are_named(webgpu):
    assert "indices" in differs(webgpu, minilm())
    assert differs(webgpu, ppocr("recognise")) is None


def test_providers_by_option(webgpu, onnxruntime):
    providers = [("WebGpuExecutionProvider", {"preferredLayout": "NCHW"}), "CPUExecutionProvider"]
    for backend in (onnxruntime, webgpu):
        session = load(backend, NEGATE, providers=providers)
        assert session.slots
        assert run(session, x=f32(1)) == -1
        with pytest.raises(UnsupportedError, match="sideways"):
            load(backend, NEGATE, providers=[(providers[0][0], {"preferredLayout": "sideways"})])
    with pytest.raises(UnsupportedError, match="runs on WebGpu"):
        load(webgpu, NEGATE, providers=["CPUExecutionProvider"])


def test_with_no_driver_nothing_falls_back_to_the_cpu(webgpu, tmp_path):
    code = """
import pytest
from asyncinfer._errors import BackendUnavailableError, UnsupportedError
from tests.backends.test_devices import NEGATE, get_backend, load
with pytest.raises(UnsupportedError):
    load(get_backend("onnxruntime"), NEGATE, providers=["WebGpuExecutionProvider"])
with pytest.raises(BackendUnavailableError, match="did not start"):
    load(get_backend("onnxruntime:webgpu"), NEGATE)
"""
    python(code, env=os.environ | {"VK_DRIVER_FILES": str(tmp_path / "none.json")})


def test_cuda_without_its_provider_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [_providers.CPU])
    monkeypatch.setattr(ort, "get_ep_devices", list)
    monkeypatch.setattr("asyncinfer.backends._onnxruntime._devices.register_plug_ins", dict)
    for name, command in (("cuda:1", "onnxruntime-gpu"), ("webgpu", r"\.\[webgpu\]")):
        with pytest.raises(BackendUnavailableError, match=f"pip install .?{command}"):
            get_backend(f"onnxruntime:{name}")


def test_cuda_gets_no_tf32_unless_asked(monkeypatch):
    monkeypatch.setattr(ort, "get_available_providers", lambda: [_providers.CUDA])
    for precision, expected in ((None, {"use_tf32": "0"}), ("float16", {})):
        providers = _providers.chosen_providers(LoadOptions(precision=precision), _providers.CUDA)
        assert providers == {_providers.CUDA: expected}


def test_a_host_view_keeps_its_engine_memory():
    # Pinned memory is read this way, and no provider without a GPU has any.
    value = ort.OrtValue.ortvalue_from_shape_and_type([2, 3], np.float32)
    view = _memory.host_view(value)
    view[:] = 5
    assert (value.numpy() == 5).all()
    assert view.base.base.value is value
