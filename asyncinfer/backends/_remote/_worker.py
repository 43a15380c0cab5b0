"""The far end of the protocol: holds an engine and its sessions, and answers requests."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import attrs

from ..._errors import BackendUnavailableError, RunError
from ..._model._scratch import scratch_folder
from ..._model._source import ModelSource, open_source
from ..._tensors import Array, Value
from .._contract import Backend, Call, Session, Support
from .._discovery import get_backend
from .._options import LoadOptions, RunOptions
from ._protocol import Description, Failure, Message


class Worker:
    """Each method after `stop` is a request. Only `stop` may come while another is in hand."""

    def __init__(self, engine: str) -> None:
        self._engine = engine
        self._inbox: Path | None = None
        self._inbox_life = contextlib.ExitStack()
        self._sessions: dict[int, Session] = {}
        self._widened: dict[int, Future[bool]] = {}
        self._widener = ThreadPoolExecutor(1)
        self._lock = threading.Lock()
        self._serial = self._last_stopped = 0
        self._call = Call()

    @functools.cached_property
    def _backend(self) -> Backend:
        return get_backend(self._engine)

    def handle(self, request: Message) -> Message:
        (serial, method, arguments), values = request
        with self._lock:
            self._serial, self._call = serial, Call()
            # A stop travels apart from its request, and may have overtaken it.
            self._call.stopped = serial <= self._last_stopped
        try:
            result = getattr(self, method)(*arguments, *([values] if values else []))
        except Exception as error:
            failure = Failure.of(error, RunError if method == "run" else BackendUnavailableError)
            return (failure, None), []
        if isinstance(result, list):
            return (None, []), result
        return (None, result), []

    def stop(self, serial: int) -> None:
        with self._lock:
            self._last_stopped = max(serial, self._last_stopped)
            if serial == self._serial:
                self._call.stop()

    def ping(self) -> None:
        pass

    def describe(self) -> Description:
        backend = self._backend
        info = backend.info
        if not info.available:
            raise BackendUnavailableError(info.reason)
        return Description(
            attrs.evolve(
                info, backend=None, opsets=dict(info.opsets), attributes=dict(info.attributes)
            ),
            backend.load_options,
            backend.run_options,
            may_differ=type(backend).differs is not Backend.differs,
        )

    def append(self, file: str, chunk: list[Array]) -> None:
        """Add to a file of the model that the next `load`, `supports` or `differs` is about."""
        path = self._path(file)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as stream:
            stream.write(chunk[0].data)

    def discard(self) -> None:
        self._inbox = None
        self._inbox_life.close()

    def _path(self, file: str) -> Path:
        if self._inbox is None:
            self._inbox = self._inbox_life.enter_context(scratch_folder())
        return self._inbox / file

    @contextlib.contextmanager
    def _received(self, name: str, file: str) -> Iterator[ModelSource]:
        try:
            with open_source(self._path(file), name=name) as source:
                yield source
        finally:
            self.discard()

    def supports(self, name: str, file: str) -> Support:
        with self._received(name, file) as source:
            return self._backend.supports(source)

    def differs(self, name: str, file: str) -> str | None:
        with self._received(name, file) as source:
            return self._backend.differs(source)

    def load(
        self, name: str, file: str, key: int, options: LoadOptions, threads: int
    ) -> tuple[int | None, int | None]:
        self._call.threads = threads
        with self._received(name, file) as source:
            session = self._sessions[key] = self._backend.load(source, options, self._call)
        return session.slots, session.fixed_threads

    def _widening(self, key: int) -> Future[bool]:
        if key not in self._widened:
            self._widened[key] = self._widener.submit(self._sessions[key].widen)
        return self._widened[key]

    def widen(self, key: int) -> bool:
        return self._widening(key).result()

    def run(
        self,
        key: int,
        inputs: list[str],
        outputs: list[str],
        threads: int,
        options: RunOptions | None,
        values: list[Value] | tuple[()] = (),
    ) -> list[Value]:
        call = self._call
        call.options = options
        if threads > 1:
            # The caller has widened one worker. Each of the others follows when first asked, and
            # keeps to one thread meanwhile, since a run must not wait for a slow second load.
            wide = self._widening(key)
            if wide.done() and wide.exception() is None and wide.result():
                call.threads = threads
        return list(self._sessions[key].run(dict(zip(inputs, values, strict=True)), outputs, call))

    def trim(self, key: int) -> None:
        self._sessions[key].trim()

    def unload(self, key: int) -> None:
        if (widening := self._widened.pop(key, None)) is not None:
            widening.exception()  # waits for it
        self._sessions.pop(key).close()

    def close(self) -> None:
        for key in list(self._sessions):
            self.unload(key)
        self._backend.close()
