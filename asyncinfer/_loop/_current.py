"""Finds the port of the running loop, or just gives the loop a turn."""

from __future__ import annotations

import os
import threading
from collections.abc import Awaitable
from threading import get_ident
from typing import Any

import sniffio

from ._port import LoopPort


class _LastSeen(threading.local):
    port: LoopPort | None = None


_last_seen = _LastSeen()
# On any thread. Reading a thread-local costs as much as checking a request does.
_latest: LoopPort | None = None
_running = sniffio.thread_local


def current_port() -> LoopPort:
    port = _latest
    if port is not None and port.thread == get_ident() and port.library == _running.name:
        return port
    return _find_port()


def _find_port() -> LoopPort:
    global _latest
    port = _last_seen.port
    if port is None or not port.is_current():
        # Each loop's library is imported only by programs that run on it.
        if sniffio.current_async_library() == "trio":
            from ._trio import port_of_this_run

            port = port_of_this_run()
        else:
            from ._asyncio import AsyncioPort

            port = AsyncioPort()
        _last_seen.port = port
    _latest = port
    return port


def _forget_latest() -> None:
    global _latest
    _latest = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_latest)


class _NextTurn:
    """All that `asyncio.sleep(0)` does is to yield None once. This does so without a frame."""

    __await__: Any = (None,).__iter__


_NEXT_TURN: Awaitable[None] = _NextTurn()


def checkpoint() -> Awaitable[None]:
    """Let other tasks run, and raise if cancelled."""
    if _running.name != "trio":
        return _NEXT_TURN
    port: Any = current_port()
    turn: Awaitable[None] = port.checkpoint()
    return turn
