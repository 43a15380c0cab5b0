"""OpenVINO on the CPU."""

import importlib.util

from ..._errors import BackendUnavailableError
from .._contract import Backend
from .._discovery import install_hint
from .._native import preload


def backends() -> Backend:
    """The entry point."""
    if importlib.util.find_spec("openvino") is None:
        raise BackendUnavailableError(install_hint("OpenVINO", "openvino"))
    preload("openvino", "_pyopenvino*.so")
    from ._backend import OpenVinoBackend

    return OpenVinoBackend()
