"""The threads of one scheduler, and how they sleep and are woken.

At most one worker is on its way to look for work at a time. If it finds some and there is more,
it calls the next. So a burst of requests costs one wake-up, and threads are started only as far
as they are used. Every method but `join` is called with the scheduler's lock held.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from math import inf
from time import monotonic

# What our own bookkeeping adds to a hop, and the most that a hop is ever taken to cost.
HOP_BOOKKEEPING = 120e-6
LONGEST_HOP = 250e-6


class Workers:
    """A lazily grown set of threads.

    Attributes:
        looking: Workers that will look for work before they sleep.
        hop_seconds: What a trip to a worker and back has been measured to cost.
    """

    def __init__(
        self, name: str, lock: threading.Lock, work: Callable[[], None], idle_seconds: float
    ) -> None:
        self.looking = 0
        self.hop_seconds = HOP_BOOKKEEPING
        self._name = name
        self._lock = lock
        self._work = work
        self._idle_seconds = idle_seconds
        self._sleepers: list[threading.Lock] = []
        self._threads: list[threading.Thread] = []
        self._errands: list[threading.Thread] = []
        self._summoned_at = 0.0

    def summon(self) -> None:
        if self.looking:
            return
        if self._sleepers:
            # The last to sleep has the warmest caches.
            self._summoned_at = monotonic()
            self._sleepers.pop().release()
        else:
            self._threads = [thread for thread in self._threads if thread.is_alive()]
            self._threads.append(_start(self._work, f"{self._name}-{len(self._threads)}"))
        self.looking += 1

    def sleep(self, until: float) -> bool:
        """Let go of the lock until summoned, or `until`. False if this worker should end."""
        bell = threading.Lock()
        bell.acquire()
        self._sleepers.append(bell)
        seconds = self._idle_seconds if until == inf else max(until - monotonic(), 0)
        self._lock.release()
        try:
            rung = bell.acquire(timeout=-1 if seconds == inf else seconds)
        finally:
            self._lock.acquire()
        if not rung and bell in self._sleepers:
            self._sleepers.remove(bell)
            return until != inf
        self.looking -= 1
        self.hop_seconds = min(2 * (monotonic() - self._summoned_at) + HOP_BOOKKEEPING, LONGEST_HOP)
        return True

    def start_errand(self, job: Callable[[], None]) -> None:
        self._errands = [thread for thread in self._errands if thread.is_alive()]
        self._errands.append(_start(job, f"{self._name}-errand"))

    def wake_all(self) -> None:
        while self._sleepers:
            self.looking += 1
            self._sleepers.pop().release()

    def join(self) -> None:
        for thread in (*self._threads, *self._errands):
            thread.join()

    def includes_caller(self) -> bool:
        return threading.current_thread() in self._threads


def _start(job: Callable[[], None], name: str) -> threading.Thread:
    # A daemon, so that exit reaches the handler that stops the engines and then joins it.
    thread = threading.Thread(target=job, name=name, daemon=True)
    thread.start()
    return thread
