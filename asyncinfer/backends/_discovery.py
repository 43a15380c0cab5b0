"""Finds backends through the `asyncinfer.backends` entry-point group.

An entry point is named after its engine. It is a callable that returns a backend, or an iterable
of them with the engine's default first. The iterable is read only as far as needed, so that asking
for the CPU never wakes a GPU driver.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import attrs

from .._errors import BackendUnavailableError
from ._contract import Backend, BackendInfo, Call, Session
from ._options import LoadOptions

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

    from .._model._source import ModelSource

GROUP = "asyncinfer.backends"
DEFAULT = "onnxruntime"


class Unavailable(Backend):
    """Stands for an engine or device that cannot be used here, so that listings can say why."""

    def __init__(
        self, name: str, reason: str, *, device_type: str = "cpu", cause: Exception | None = None
    ) -> None:
        self._info = BackendInfo(name=name, available=False, reason=reason, device_type=device_type)
        self.cause = cause

    @property
    def info(self) -> BackendInfo:
        return self._info

    def load(self, source: ModelSource, options: LoadOptions, call: Call) -> Session:
        raise _refusal(self)


def install_hint(package: str, extra: str) -> str:
    return f'{package} is not installed; in the asyncinfer folder, run: pip install ".[{extra}]"'


def discover_backends() -> list[BackendInfo]:
    """Describe every engine and device, usable or not. It imports each engine, and blocks.

    ONNX Runtime comes first, then the other engines by name. A broken plug-in is listed as
    unavailable, with its error as the reason.
    """
    return [attrs.evolve(backend.info, backend=backend) for backend in _all_backends()]


def auto_backends() -> list[Backend]:
    """What `backends="auto"` means: all local engines and real devices, the default first."""
    return [
        backend
        for backend in _all_backends()
        if backend.info.available and backend.info.attributes.get("auto") != "false"
    ]


def get_backend(name: str) -> Backend:
    """A new backend by name, such as `"onnxruntime:cuda:1"`. It imports only that engine.

    Raises:
        BackendUnavailableError: There is no such backend, or it cannot be used here.
    """
    if name.endswith(":process"):
        from ._remote import ProcessBackend

        return ProcessBackend(name.removesuffix(":process"))
    engine, _, device = name.partition(":")
    entries = engine_entries()
    if engine not in entries:
        raise _unknown(name, list(entries))
    known: list[str] = []
    for backend in backends_of(entries[engine]):
        info = backend.info
        is_default = not known and (not info.available or device in ("", info.device_type))
        is_missing_kind = not info.available and name.startswith(f"{info.name}:")
        if is_default or is_missing_kind or name in (info.name, f"{info.name}:0"):
            if not info.available:
                raise _refusal(backend)
            return backend
        known.append(info.name)
    raise _unknown(name, known)


def engine_entries() -> dict[str, EntryPoint]:
    from importlib.metadata import entry_points  # slow, so `import asyncinfer` does without

    def order(entry: EntryPoint) -> tuple[bool, str, bool, str]:
        is_built_in = entry.value.startswith(f"{GROUP}.")
        return entry.name != DEFAULT, entry.name, not is_built_in, entry.value

    entries: dict[str, EntryPoint] = {}
    for entry in sorted(entry_points(group=GROUP), key=order):
        entries.setdefault(entry.name, entry)
    return entries


def _all_backends() -> list[Backend]:
    return [backend for entry in engine_entries().values() for backend in backends_of(entry)]


def backends_of(entry: EntryPoint) -> Iterator[Backend]:
    try:
        made = entry.load()()
        for backend in [made] if isinstance(made, Backend) else made:
            if not isinstance(backend, Backend) or not isinstance(backend.info, BackendInfo):
                raise TypeError(f"{entry.value} gave {backend!r}, not a Backend with a BackendInfo")
            yield backend
    except Exception as error:
        is_ours = isinstance(error, BackendUnavailableError)
        reason = str(error) if is_ours else f"{type(error).__name__}: {error}"
        yield Unavailable(entry.name, reason, cause=error)


def _refusal(backend: Backend) -> BackendUnavailableError:
    error = BackendUnavailableError(f"{backend.info.name} is unavailable: {backend.info.reason}")
    if isinstance(backend, Unavailable):
        error.__cause__ = backend.cause
    return error


def _unknown(name: str, known: list[str]) -> BackendUnavailableError:
    import difflib

    nearest = difflib.get_close_matches(name.lower(), known, n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    listing = ", ".join(known) or "none, so asyncinfer itself is not installed properly"
    return BackendUnavailableError(f"no backend is called {name!r}; {hint}Known: {listing}")
