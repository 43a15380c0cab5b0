"""What a runtime shares with all of its schedulers: the buffer pool, and those who watch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Protocol

from ._buffers import BufferPool
from ._request import Batch, Request

logger = logging.getLogger("asyncinfer")


class Observer(Protocol):
    def observe(self, requests: Sequence[Request], batch: Batch | None, now: float) -> None:
        """These requests have ended; by the end of `batch`, if there is one. Any thread."""


class Hooks:
    def __init__(self) -> None:
        self.pool = BufferPool()
        self.leased = self.pool.leased
        self.observers: tuple[Observer, ...] = ()

    def report(self, requests: Sequence[Request], batch: Batch | None, now: float) -> None:
        for observer in self.observers:
            try:
                observer.observe(requests, batch, now)
            except Exception:
                logger.exception("could not record the end of a request")
