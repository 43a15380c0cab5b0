"""Engines and devices: the contract that each one meets, and how they are found."""

import os
from typing import TYPE_CHECKING, Any

from .._model._source import ModelSource
from .._tensors import DeviceTensor
from ._contract import Backend, BackendInfo, Call, Session, Support, SupportLevel
from ._discovery import auto_backends, discover_backends, get_backend
from ._options import LoadOptions, RunOptions

if TYPE_CHECKING:
    from ._remote import ProcessBackend, RayBackend

# Each engine reports home unless its switch is set before it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

__all__ = [
    "Backend",
    "BackendInfo",
    "Call",
    "DeviceTensor",
    "LoadOptions",
    "ModelSource",
    "ProcessBackend",
    "RayBackend",
    "RunOptions",
    "Session",
    "Support",
    "SupportLevel",
    "auto_backends",
    "discover_backends",
    "get_backend",
]


def __getattr__(name: str) -> Any:
    if name in ("ProcessBackend", "RayBackend"):
        from . import _remote

        return getattr(_remote, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
