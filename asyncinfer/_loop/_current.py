"""Finds the port of the running loop."""

from __future__ import annotations

import threading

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
