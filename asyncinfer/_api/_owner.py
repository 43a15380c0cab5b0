"""What a runtime owns, and how all of it is stopped: at a close, at exit and after a fork."""

from __future__ import annotations

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias, TypeVar

from .._errors import ClosedError, InvalidStateError
from .._loop import checkpoint, in_thread
from .._scheduler import Endpoint, Hooks, ModelProgram, Scheduler, Tally
from ..backends import Backend, Call, auto_backends, get_backend

Backends: TypeAlias = str | Backend | Sequence[str | Backend]
T = TypeVar("T")

# A function's threads end when they have been idle this long, so a dropped pipeline leaves none.
FUNCTION_IDLE_SECONDS = 5.0

_open: set[Owner] = set()


class Owner:
    def __init__(self, threads: int) -> None:
        self.hooks = Hooks()
        self.engines = Scheduler("asyncinfer-worker", threads, self.hooks)
        self.graphs: dict[Endpoint[ModelProgram], None] = {}
        self._pools: weakref.WeakSet[Scheduler] = weakref.WeakSet()
        self._closed_graphs = Tally()
        self._named: dict[str, list[Backend]] = {}
        self._backends: dict[int, Backend] = {}
        self._loads: set[Call] = set()
        self._changed = threading.Condition()
        self._closed_because: str | None = None
        # Apart from `_changed`, which a loop takes: a backend may be slow to close.
        self._closing_backends = threading.Lock()
        _open.add(self)

    def check_open(self) -> None:
        if self._closed_because:
            raise ClosedError(self._closed_because)

    @contextlib.contextmanager
    def adding(self) -> Iterator[None]:
        """A close comes wholly before this block, which then raises, or wholly after it."""
        self.check_open()
        with self._changed:
            self.check_open()
            yield

    def new_pool(self, threads: int) -> Scheduler:
        """Call it while `adding`."""
        pool = Scheduler("asyncinfer-function", threads, self.hooks, FUNCTION_IDLE_SECONDS)
        self._pools.add(pool)
        return pool

    def backends(self, wanted: Backends) -> list[Backend]:
        """The backends that these names stand for. It may import an engine."""
        found: dict[int, Backend] = {}
        for item in [wanted] if isinstance(wanted, str | Backend) else wanted:
            if not isinstance(item, str | Backend):
                raise TypeError(f"a backend is a name or a Backend, got {item!r}")
            if isinstance(item, str) and item not in self._named:
                self._named.setdefault(
                    item, auto_backends() if item == "auto" else [get_backend(item)]
                )
            for backend in self._named[item] if isinstance(item, str) else [item]:
                found[id(backend)] = backend
        if not found:
            raise ValueError("backends is empty; leave it out to use ONNX Runtime on the CPU")
        self._backends.update(found)
        return list(found.values())

    def load_sync(
        self, load: Callable[[Call], ModelProgram], install: Callable[[ModelProgram], T]
    ) -> T:
        loaded: list[ModelProgram] = []
        try:
            self._load(load, Call(), loaded)
            return self._install(loaded, install)
        finally:
            for program in loaded:
                program.release()

    async def load(
        self, load: Callable[[Call], ModelProgram], install: Callable[[ModelProgram], T]
    ) -> T:
        """Load on a thread, and install only if the caller is still there to be told."""
        self.check_open()
        await checkpoint()
        call = Call()
        loaded: list[ModelProgram] = []
        try:
            await in_thread(partial(self._load, load, call, loaded), call.stop)
            return self._install(loaded, install)
        finally:
            for program in loaded:
                await in_thread(program.release)

    def _load(
        self, load: Callable[[Call], ModelProgram], call: Call, loaded: list[ModelProgram]
    ) -> None:
        with self.adding():
            self._loads.add(call)
        try:
            loaded.append(load(call))
            if self._closed_because:
                loaded.pop().release()
        except Exception:
            self.check_open()
            raise
        finally:
            with self._changed:
                self._loads.remove(call)
                self._changed.notify_all()

    def _install(self, loaded: list[ModelProgram], install: Callable[[ModelProgram], T]) -> T:
        with self.adding():
            installed = install(loaded[0])
        loaded.clear()
        return installed

    def tally(self) -> Tally:
        total = Tally()
        with self._changed:
            for tally in (self._closed_graphs, *(graph.tally() for graph in self.graphs)):
                total.absorb(tally)
        return total

    def close_graph(self, graph: Endpoint[Any]) -> None:
        if self.engines.lifetimes.disowned:
            return
        self.engines.deliver(graph.refuse("the graph is closed"))
        graph.release()
        with self._changed:
            if self.graphs.pop(graph, False) is None:
                self._closed_graphs.absorb(graph.tally())

    def close(self) -> None:
        """Stop everything, and block until it has stopped. Harmless to repeat."""
        if self.engines.lifetimes.disowned:
            return
        with self._changed:
            schedulers = [self.engines, *self._pools]
            if any(scheduler.workers.includes_caller() for scheduler in schedulers):
                raise InvalidStateError(
                    "a runtime cannot be closed by a function that it is running"
                )
            reason = self._closed_because = "the runtime is closed"
            loads = list(self._loads)
        for call in loads:
            call.stop()
        # All are refused before any is told, so that each run fails for the closing itself and
        # not for that of its predecessor.
        programs = {scheduler: list(scheduler.lifetimes.programs) for scheduler in schedulers}
        ended = {s: s.lifetimes.refuse(programs[s], reason) for s in schedulers}
        for scheduler, requests in ended.items():
            scheduler.deliver(requests)
        for scheduler in schedulers:
            scheduler.lifetimes.release_when_drained(programs[scheduler])
            scheduler.lifetimes.end_workers()
        with self._changed:
            self._changed.wait_for(lambda: not self._loads)
        with self._closing_backends:
            self.hooks.pool.clear()
            while self._backends:
                self._backends.popitem()[1].close()
        _open.discard(self)

    def disown(self) -> None:
        self._changed = threading.Condition()
        reason = self._closed_because = (
            "the runtime was opened before a fork; open one in this process"
        )
        for scheduler in (self.engines, *self._pools):
            scheduler.lifetimes.disown(reason)


@atexit.register
def _close_all() -> None:
    # An interpreter that exits while a thread is inside an engine aborts.
    for owner in list(_open):
        owner.close()


def _disown_all() -> None:
    import ctypes

    for owner in _open:
        owner.disown()
        # Freeing an engine would wait for threads that exist only in the parent.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(owner))
    _open.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown_all)
