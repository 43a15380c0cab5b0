"""Keeps Ctrl-C out of the gap between publishing a waiter and parking on it.

Trio raises `KeyboardInterrupt` between any two instructions, unless the function is marked. A
task hit in that gap would be woken later while it is not parked, which crashes trio. Marking needs
trio, which asyncio programs should not have to import, so it is put off until trio is first seen.
A plain main thread has no such marks, so there the signal itself is put off.
"""

import _signal as signal  # type: ignore[import-not-found]  # a tenth of `signal`'s cost
import threading
from collections.abc import Callable
from typing import Any, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

PROTECTED: list[Callable[..., Any]] = []


def uninterrupted(function: F) -> F:
    PROTECTED.append(function)
    return function


class CtrlCPutOff:
    """A short block that Ctrl-C cannot leave half done. Its handler is called at the end."""

    __slots__ = ("_caught", "_handler")

    def __enter__(self) -> None:
        self._caught: tuple[Any, ...] = ()
        is_main = threading.current_thread() is threading.main_thread()
        self._handler = signal.getsignal(signal.SIGINT) if is_main else None
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._catch)

    def _catch(self, *arguments: Any) -> None:
        self._caught = arguments

    def __exit__(self, *exc_info: object) -> None:
        if callable(self._handler):
            signal.signal(signal.SIGINT, self._handler)
            if self._caught:
                self._handler(*self._caught)
