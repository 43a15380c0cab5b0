"""ONNX Runtime, on the CPU and on every device that it has a provider for."""

from collections.abc import Iterator

from .._contract import Backend
from .._native import preload


def backends() -> Iterator[Backend]:
    """The entry point."""
    preload("onnxruntime", "capi/onnxruntime_pybind11_state*.so")
    from ._backend import OnnxRuntimeBackend

    yield OnnxRuntimeBackend()

    from ._devices import device_backends

    yield from device_backends()
