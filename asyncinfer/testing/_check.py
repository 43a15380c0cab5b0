"""The front of the conformance suite, whose checks import `onnx` and so are loaded late."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable

from ..backends import Backend, get_backend


def check_names() -> list[str]:
    """The names of the checks in `check_backend`, to make a test of each."""
    from ._conformance import CHECKS

    return list(CHECKS)


def check_backend(backend: Backend | str, *, only: Iterable[str] | None = None) -> None:
    """Check that a backend keeps the contract, on small models of standard operators.

    It blocks for a few seconds, needs no test framework, and closes the backend afterwards.

    Args:
        backend: The backend, or its name.
        only: Some of `check_names()`. By default, all of them.

    Raises:
        AssertionError: Naming each check that failed, with all of their errors as the cause.
    """
    from ._conformance import CHECKS

    checks = CHECKS if only is None else {name: CHECKS[name] for name in only}
    failures: dict[str, Exception] = {}
    with contextlib.closing(
        get_backend(backend) if isinstance(backend, str) else backend
    ) as opened:
        for name, check in checks.items():
            try:
                check(opened)
            except Exception as error:
                failures[name] = error
    if failures:
        lines = (f"\n  {name}: {type(error).__name__}: {error}" for name, error in failures.items())
        cause = ExceptionGroup("failed checks", list(failures.values()))
        raise AssertionError(f"{opened.info.name} breaks the contract:{''.join(lines)}") from cause
