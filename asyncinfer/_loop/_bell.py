"""A reusable wake-up for one task."""

from __future__ import annotations

import threading

from ._current import current_port
from ._interrupts import uninterrupted
from ._port import Departure, Waiter


class Bell(Waiter):
    """Rung from any thread. A ring with nobody waiting ends the next wait at once."""

    __slots__ = ("_lock", "_parked", "_rung")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._parked = self._rung = False

    def ring(self) -> None:
        if self._rung:
            return
        with self._lock:
            parked, self._parked = self._parked, False
            self._rung = not parked
        if parked:
            self.port.wake([self])

    @uninterrupted
    async def wait(self) -> None:
        port = self.port = current_port()
        with self._lock:
            self._parked = parks = not self._rung
            self._rung = False
        if parks:
            self.rearm()
            await port.park(self)

    def abandon(self) -> Departure:
        with self._lock:
            parked, self._parked = self._parked, False
        return Departure.NOW if parked else Departure.TOO_LATE
