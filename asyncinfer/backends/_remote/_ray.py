"""The transport to Ray actors.

Most of Ray's functions start a local Ray if none is running, so each use here comes straight
after a check that one is. Ray does not restart the actors: a restarted one would have lost its
models, so the pool replaces it like any other worker.
"""

from __future__ import annotations

import contextlib
import functools
import os
import tempfile
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

import numpy as np

from ..._errors import BackendUnavailableError
from .._contract import Call, Session
from .._discovery import install_hint
from .._options import LoadOptions
from ._backend import RemoteBackend
from ._protocol import POLL_SECONDS, Blame, Link, Message, WorkerLostError, map_leaves
from ._worker import Worker

if TYPE_CHECKING:
    from ..._model._source import ModelSource


class RayBackend(RemoteBackend):
    """An engine in Ray actors. It attaches to the Ray that you initialised, and never starts one.

    The actors' machines need asyncinfer and the engine installed, but no shared disk.

    Args:
        engine: The backend that the actors run, such as `"onnxruntime:cuda"`.
        actors: How many actors to keep. Each takes one batch at a time.
        num_cpus: The CPUs that Ray reserves for each actor, and so the threads of its calls.
        num_gpus: The GPUs that Ray reserves for each actor.
        resources: Custom Ray resources that each actor needs.
        start_timeout: Seconds to wait for Ray to place an actor. If none is running by then, the
            load or run raises `BackendUnavailableError`.
    """

    def __init__(
        self,
        engine: str = "onnxruntime",
        *,
        actors: int = 1,
        num_cpus: float = 1,
        num_gpus: float = 0,
        resources: Mapping[str, float] | None = None,
        start_timeout: float = 120.0,
    ) -> None:
        if not isinstance(engine, str):
            raise TypeError(f"engine must be a backend's name, got {engine!r}")
        if not isinstance(actors, int) or actors < 1:
            raise ValueError(f"actors must be a whole number, at least 1, got {actors!r}")
        needs = {"num_cpus": num_cpus, "num_gpus": num_gpus}
        for name, amount in {**needs, **(resources or {}), "start_timeout": start_timeout}.items():
            if not amount >= 0:
                raise ValueError(f"{name} must not be negative, got {amount!r}")
        super().__init__(f"{engine}:ray", workers=actors, start_timeout=start_timeout)
        self._engine = engine
        self._threads = max(1, int(num_cpus))
        self._needs = {**needs, "resources": dict(resources or {})}

    def _launch(self) -> Link:
        return ActorLink(self._engine, self._needs)

    def _start(self, call: Call) -> Link:
        try:
            return super()._start(call)
        except WorkerLostError as lost:
            how = f"{lost}; each needs asyncinfer installed, and room for {self._needs}"
            raise WorkerLostError(how, lost.blame) from lost.__cause__

    def load(self, source: ModelSource, options: LoadOptions, call: Call) -> Session:
        """Load a model in one actor. Others get it when they are first needed."""
        session = self._open(source, options, call, self._threads)
        session.slots, session.fixed_threads = self._workers, None
        session.own_threads = self._threads
        return session


def _running_ray() -> Any:
    try:
        import ray
    except ImportError as error:
        raise BackendUnavailableError(install_hint("ray", "ray")) from error
    if not ray.is_initialized():
        raise BackendUnavailableError("Ray is not initialised: call ray.init() first")
    return ray


def _contiguous(message: Message) -> Message:
    """Ray moves a contiguous array with no copy, but pickles any other while holding the GIL."""
    head, values = message
    return head, map_leaves(list(values), np.ndarray, functools.partial(np.asarray, order="C"))


class AsyncInferWorker:
    """The actor. Ray shows it by this name."""

    def __init__(self, engine: str) -> None:
        # `ray.kill` in mid-load can leave files. There, they go with the rest of Ray's session.
        context = _running_ray().get_runtime_context()
        session = os.path.join(context.get_temp_dir(), context.get_session_name())
        if os.path.isdir(session):
            tempfile.tempdir = session
        self._worker = Worker(engine)

    def handle(self, request: Message) -> Message:
        return _contiguous(self._worker.handle(request))

    def stop(self, serial: int) -> None:
        self._worker.stop(serial)


@functools.cache
def _actor_class() -> Any:
    # The second thread takes stops while the first is in the engine.
    return _running_ray().remote(max_concurrency=2, max_restarts=0)(AsyncInferWorker)


class ActorLink(Link):
    # Longer than a child's: the stop crosses a network, and a new actor takes seconds.
    grace_seconds = 0.5

    def __init__(self, engine: str, needs: Mapping[str, object]) -> None:
        super().__init__()
        self._ray = _running_ray()
        self._actor = _actor_class().options(**needs).remote(engine)
        self._news = threading.Event()
        self._reply: Future[Message] = Future()
        self._stop_wanted = self._stop_sent = 0

    def _check_attached(self) -> None:
        if not self._ray.is_initialized():
            raise WorkerLostError("went with Ray's shutdown", Blame.KILLED)

    def _submit(self, method: str, argument: object) -> Any:
        self._check_attached()
        try:
            return getattr(self._actor, method).remote(argument)
        except self._ray.exceptions.RayError as error:
            raise _death(error) from error

    def _send(self, request: Message) -> None:
        self._reply = self._submit("handle", _contiguous(request)).future()
        self._reply.add_done_callback(lambda _: self._news.set())

    def _receive(self) -> Message | None:
        self._news.wait(POLL_SECONDS)
        self._news.clear()
        if not self._reply.done():
            self._check_attached()
            if self._stop_sent < self._stop_wanted == self._serial:
                self._stop_sent = self._serial
                self._submit("stop", self._serial)
            return None
        reply, self._reply = self._reply, Future()
        try:
            head, values = reply.result()
        except self._ray.exceptions.RayError as error:
            raise _death(error) from error
        # Arrays from Ray are read-only views, and would pin its object store.
        return head, map_leaves(values, np.ndarray, np.copy)

    def _interrupt(self, serial: int) -> None:
        # A call into Ray may block, so the waiting thread makes it.
        if serial == self._serial:
            self._stop_wanted = serial
            self._news.set()

    def _kill(self) -> None:
        if self._ray.is_initialized():
            # The handle may be from before a shutdown, and unknown to the present Ray.
            with contextlib.suppress(self._ray.exceptions.RayError):
                self._ray.kill(self._actor)
        self._actor = None


def _death(error: Exception) -> WorkerLostError:
    # Ray tells of its own kills, but reports a crash and a signal from outside in the same words.
    sent = getattr(error, "preempted", False) or "ray.kill" in str(error)
    return WorkerLostError(f"was lost ({error})", Blame.KILLED if sent else Blame.UNKNOWN)
