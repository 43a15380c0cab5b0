"""Tensors in a device's memory, and page-locked arrays on the host."""

from __future__ import annotations

import types
from typing import Any

import numpy as np
import onnxruntime as ort

from ..._errors import BackendUnavailableError, InvalidInputError, UnsupportedError
from ..._tensors import ELEMENT_NAMES, Array, DeviceTensor, element_dtype, shape_text
from ._values import PACKED_BITS


def new_value(backend: str, memory: Any, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    """An unfilled engine tensor in `memory`, an `OrtMemoryInfo`."""
    if dtype.name not in ELEMENT_NAMES or dtype.name in PACKED_BITS or not dtype.isnative:
        raise UnsupportedError(f"{backend} has no buffers of {dtype}")
    element_type = ELEMENT_NAMES.index(dtype.name)
    try:
        return ort.OrtValue.ortvalue_from_shape_and_type(shape, element_type, memory_info=memory)
    except Exception as error:
        raise BackendUnavailableError(
            f"{backend} could not allocate {dtype}{shape_text(shape)}: {error}"
        ) from error


def host_view(value: Any) -> Array:
    """An array over an engine tensor in host memory, which it keeps alive."""
    shape, dtype = value.shape(), element_dtype(value.element_type())
    if 0 in shape:
        return np.empty(shape, dtype)
    interface = {
        "version": 3,
        "data": (value.data_ptr(), False),
        "shape": (value.tensor_size_in_bytes(),),
        "typestr": "|u1",
    }
    owner = types.SimpleNamespace(value=value, __array_interface__=interface)
    return np.asarray(owner).view(dtype).reshape(shape)


class EngineTensor(DeviceTensor):
    def __init__(self, backend: str, value: Any) -> None:
        self.backend = backend
        self.shape = tuple(value.shape())
        self.dtype = element_dtype(value.element_type())
        self.value = value

    def numpy(self) -> Array:
        array = np.empty(self.shape, self.dtype)
        self._copy(self.value, self._on_host(array))
        return array

    def write(self, array: Array | DeviceTensor) -> None:
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise InvalidInputError(
                f"cannot fill {self} from {array.dtype}{shape_text(array.shape)}"
            )
        if isinstance(array, EngineTensor) and array.backend == self.backend:
            if array is not self:
                self._copy(array.value, self.value)
        else:
            host = array.numpy() if isinstance(array, DeviceTensor) else array
            self._copy(self._on_host(np.asarray(host, order="C")), self.value)

    def _on_host(self, array: Array) -> Any:
        return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, self.value.element_type())

    def _copy(self, source: Any, target: Any) -> None:
        try:
            ort.copy_tensors([source], [target])
        except Exception as error:
            raise BackendUnavailableError(f"a copy of {self} failed: {error}") from error

    def __repr__(self) -> str:
        return f"<DeviceTensor {self.dtype}{shape_text(self.shape)} on {self.backend}>"
