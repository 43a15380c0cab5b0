"""Finds the port of the running loop, or just gives the loop a turn."""

from __future__ import annotations

import threading
from collections.abc import Awaitable
from typing import Any

import sniffio

from ._port import LoopPort


class _LastSeen(threading.local):
    port: LoopPort | None = None


_last_seen = _LastSeen()


def current_port() -> LoopPort:
    port = _last_seen.port
    if port is not None and port.is_current():
        return port
    # Each loop's library is imported only by programs that run on it.
    if sniffio.current_async_library() == "trio":
        from ._trio import TrioPort

        port = TrioPort()
    else:
        from ._asyncio import AsyncioPort

        port = AsyncioPort()
    _last_seen.port = port
    return port


class _NextTurn:
    """All that `asyncio.sleep(0)` does is to yield None once. This does so without a frame."""

    __await__: Any = (None,).__iter__


_NEXT_TURN: Awaitable[None] = _NextTurn()


def checkpoint() -> Awaitable[None]:
    """Let other tasks run, and raise if cancelled."""
    if sniffio.thread_local.name != "trio":
        return _NEXT_TURN
    port: Any = current_port()
    turn: Awaitable[None] = port.checkpoint()
    return turn
