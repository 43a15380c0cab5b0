"""What every loop has in common.

A caller sets `waiter.port`, publishes the waiter, and parks with no checkpoint in between. Whoever
finishes the work calls `port.wake` exactly once, unless `abandon` has answered `NOW`.
"""

from __future__ import annotations

import abc
import enum
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextvars import Context
from typing import Any, Protocol, TypeAlias

# A crowd is woken about this many to a turn of the loop. More would hold it up, and would make so
# many objects before any are freed that the garbage collector ran.
SLICE = 128

# Called on the loop before some waiters resume, with their place among all that were woken with
# them. It must not raise, and may be called again.
Preparation: TypeAlias = Callable[[Sequence[Any], int], None]


class Departure(enum.Enum):
    """When a cancelled caller may leave."""

    NOW = enum.auto()  # no wake-up will come
    WHEN_WOKEN = enum.auto()  # something still uses the caller's memory
    TOO_LATE = enum.auto()  # the work is done, and its wake-up is on the way


class Waiter:
    """What a task or a thread parks on.

    To asyncio it is a future-like object, which saves a future and a callback for each request.
    On every loop `abandon` runs at the very moment of a cancellation.
    """

    # A waiter is made for every request, so what has a usual value is not set until it differs.
    _asyncio_future_blocking = True
    interruption: Any = None
    woken = False  # kept for threads and maps only

    _loop: Any
    context: Context
    port: Any
    task: Any

    def abandon(self) -> Departure:
        """The caller was cancelled. Runs on the caller's thread, and must not block."""
        raise NotImplementedError

    def rearm(self) -> None:
        """Call it before parking on the same waiter a second time."""
        self._asyncio_future_blocking = True
        self.interruption = None

    def add_done_callback(self, resume: Callable[[Any], object], context: Context) -> None:
        self.task = resume
        self.context = context

    def done(self) -> bool:
        return self.interruption is not None

    def cancel(self, msg: object = None) -> bool:
        interrupted: bool = self.port.interrupt(self, msg)
        return interrupted


class Port(Protocol):
    """Where finished waiters go."""

    def wake(self, waiters: Sequence[Any]) -> None:
        """Called from any thread, with no lock held."""


class LoopPort(abc.ABC):
    """The port of one running loop. Waiters that finish close together share one wake-up.

    Attributes:
        library: What `sniffio.thread_local.name` is in the loop's tasks.
        thread: While it is set, this is the port of any task of that library on that thread.
    """

    def __init__(self, library: str | None, thread: int | None) -> None:
        self.library = library
        self.thread = thread
        self._finished: deque[tuple[Sequence[Waiter], Preparation | None, int]] = deque()
        self._signalled = False

    def wake(self, waiters: Sequence[Waiter], first: Preparation | None = None) -> None:
        if len(waiters) <= SLICE + SLICE // 4:
            self._finished.append((waiters, first, 0))
        else:
            starts = range(0, len(waiters), SLICE)
            self._finished.extend([(waiters[at : at + SLICE], first, at) for at in starts])
        self._signal()

    def _signal(self) -> None:
        if not self._signalled:
            self._signalled = True
            self._call_soon(self._drain)

    def _drain(self) -> None:
        # Cleared first, so that whatever arrives from here on signals again.
        self._signalled = False
        woken = 0
        for _ in range(len(self._finished)):
            if woken >= SLICE:
                self._signal()
                return
            waiters, first, start = self._finished.popleft()
            remaining = iter(waiters)
            try:
                if first is not None:
                    first(waiters, start)
                    first = None
                self._resume(remaining)
            except BaseException:  # Ctrl-C in one task must not strand the rest
                self._finished.append((list(remaining), first, start))
                self._signal()
                raise
            woken += len(waiters)

    @abc.abstractmethod
    def wake_here(self, waiters: Sequence[Waiter]) -> None:
        """`wake` from one of the loop's own tasks, which needs no signal."""

    @abc.abstractmethod
    def _call_soon(self, callback: Callable[[], None]) -> None:
        """Run `callback` on the loop, from any thread. A loop that has ended drops it."""

    @abc.abstractmethod
    def _resume(self, waiters: Iterator[Waiter]) -> None: ...

    @abc.abstractmethod
    def is_current(self) -> bool:
        """Whether this is the port of the calling task."""

    @abc.abstractmethod
    def park(self, waiter: Waiter) -> Awaitable[None]:
        """Sleep until woken. A cancellation is raised when `waiter.abandon()` allows."""

    @abc.abstractmethod
    def time_left(self) -> float:
        """Seconds until the caller is cancelled: `-inf` if it is already, `inf` if unknown."""
