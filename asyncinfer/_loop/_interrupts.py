"""Keeps Ctrl-C out of the gap between publishing a waiter and parking on it.

Trio raises `KeyboardInterrupt` between any two instructions, unless the function is marked. A
task hit in that gap would be woken later while it is not parked, which crashes trio. Marking needs
trio, which asyncio programs should not have to import, so it is put off until trio is first seen.
"""

from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

PROTECTED: list[Callable[..., Any]] = []


def uninterrupted(function: F) -> F:
    PROTECTED.append(function)
    return function
