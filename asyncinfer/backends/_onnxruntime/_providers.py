"""Which execution providers ONNX Runtime has here, and the settings that each one gets."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from collections.abc import Mapping

import onnxruntime as ort

from ..._errors import UnsupportedError
from .._options import LoadOptions

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
WEBGPU = "WebGpuExecutionProvider"
Providers = Mapping[str, Mapping[str, str]]

_PLUG_IN_PREFIX = "onnxruntime_ep_"


@functools.cache
def register_plug_ins() -> dict[str, str]:
    """Register the installed plug-ins. Returns what to say of each if it lists no device."""
    problems = {}
    for module in pkgutil.iter_modules():
        if not module.name.startswith(_PLUG_IN_PREFIX):
            continue
        name = module.name.removeprefix(_PLUG_IN_PREFIX)
        problems[name] = "its provider found no device"
        try:
            plug_in = importlib.import_module(module.name)
            # The user may have registered it already.
            if plug_in.get_ep_name() not in ort.get_available_providers():
                ort.register_execution_provider_library(name, plug_in.get_library_path())
        except Exception as error:
            problems[name] = f"{module.name} did not load: {error}"
    return problems


def chosen_providers(options: LoadOptions, default: str) -> Providers:
    """The providers for a load, in order, with their settings."""
    providers = {}
    for provider in options.providers or [default]:
        name, given = (provider, {}) if isinstance(provider, str) else provider
        if name not in ort.get_available_providers():
            register_plug_ins()
        if name not in (available := ort.get_available_providers()):
            raise UnsupportedError(f"ONNX Runtime has no {name} here, only {', '.join(available)}")
        # Left alone, CUDA multiplies float32 with 10 bits of mantissa.
        is_exact_cuda = name == CUDA and options.precision in (None, "float32")
        defaults = {"use_tf32": "0"} if is_exact_cuda else {}
        providers[name] = defaults | {key: str(value) for key, value in given.items()}
    return providers
