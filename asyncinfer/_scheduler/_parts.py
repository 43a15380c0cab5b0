"""Runs one oversized request as several short calls, between which others get their turn."""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .._loop import Departure
from ._request import ABANDONED, Batch, Request

if TYPE_CHECKING:
    from ._scheduler import Scheduler


class _Parts:
    """The port of the parts. When the last has ended, it settles the whole."""

    def __init__(self, scheduler: Scheduler, whole: Batch, parts: list[Request]) -> None:
        self._scheduler = scheduler
        self._whole = whole
        self._parts = parts
        self._lock = threading.Lock()
        self._unfinished = len(parts)
        self._error: BaseException | None = None

    def wake(self, parts: Sequence[Request]) -> None:
        errors = [part.error for part in parts if part.error not in (None, ABANDONED)]
        if errors and self._error is None:
            self._error = errors[0]
            self.stop()
        self._count(len(parts))

    def stop(self) -> None:
        self._count(sum(part.abandon() is Departure.NOW for part in self._parts))

    def _count(self, finished: int) -> None:
        with self._lock:
            self._unfinished -= finished
            if self._unfinished or not finished:
                return
        whole, parts, self._parts = self._whole, self._parts, []
        whole.call.on_stop(None)
        answers, error = [], self._error
        if any(part.error is not None for part in parts):
            error = error or ABANDONED
        else:
            try:
                answers = [whole.program.join(whole.requests[0], [part.answer for part in parts])]
                self._scheduler.server.fill(whole, answers)
            except Exception as caught:
                error = caught
        self._scheduler.server.settle(whole, answers, error)


def queue_parts(scheduler: Scheduler, whole: Batch, parts: list[Request]) -> None:
    """Queue the parts of a batch's one request. Called with the scheduler's lock held."""
    (request,) = whole.requests
    port = _Parts(scheduler, whole, parts)
    whole.call.on_stop(port.stop)
    # Just ahead of the whole's siblings, if it is a part itself, so that they are cut one by one.
    arrived = math.nextafter(request.arrived, -math.inf)
    for part in parts:
        part.port, part.arrived = port, arrived
        part.kind.tally.admitted += 1
    in_hand = whole.program.account.in_hand
    in_hand.append(parts)
    for part in parts:
        scheduler.policy.add(part.kind, part)
    in_hand.clear()
