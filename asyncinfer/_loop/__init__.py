"""The seam between the scheduler and its callers: park a task, and wake it from any thread."""

from ._bell import Bell
from ._current import checkpoint, current_port
from ._interrupts import uninterrupted
from ._port import Departure, LoopPort, Port, Waiter
from ._threads import THREADS, block, in_thread

__all__ = [
    "THREADS",
    "Bell",
    "Departure",
    "LoopPort",
    "Port",
    "Waiter",
    "block",
    "checkpoint",
    "current_port",
    "in_thread",
    "uninterrupted",
]
