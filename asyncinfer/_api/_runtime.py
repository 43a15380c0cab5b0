"""The runtime: the owner of workers and graphs."""

from __future__ import annotations

import contextlib
import inspect
import operator
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._batching import Batching
from .._errors import InvalidInputError
from .._flow import Pipeline, function_name
from .._loop import in_thread
from .._model._source import ModelLike
from .._policy import Account
from .._scheduler import (
    Endpoint,
    FunctionProgram,
    Lane,
    ModelProgram,
    Recipe,
    Statistics,
    load_program,
    snapshot,
)
from ..backends import Call, LoadOptions
from ._budget import checked_count, default_threads
from ._function import Function
from ._graph import Graph
from ._owner import Backends, Owner
from ._timeline import Timeline

DEFAULT_BACKEND = "onnxruntime"
MAX_QUEUED = 100_000


def open_runtime(
    *, backends: Backends | None = None, threads: int | None = None, opentelemetry: bool = False
) -> Runtime:
    """Open a runtime. Use it with `async with`, or with plain `with` where there is no loop.

    Args:
        backends: Names such as `"openvino"` or `"onnxruntime:process"`, `Backend` objects, or
            `"auto"` for all local engines and real devices. The default is ONNX Runtime on the CPU.
        threads: The threads that all graphs together may keep busy. The default is
            `ASYNCINFER_THREADS`, or else the smaller of the CPU affinity and the cgroup quota.
        opentelemetry: Report metrics, and a span for each run, through the OpenTelemetry API.
    """
    threads = default_threads() if threads is None else checked_count("threads", threads)
    return Runtime(backends, threads, opentelemetry)


class Runtime:
    """Owns workers and graphs. Get one from `open_runtime`. Any task or thread may use it.

    Closing it refuses new work, fails with `ClosedError` whatever is unfinished, stops the engines
    and joins the workers, even if it is cancelled.
    """

    def __init__(self, backends: Backends | None, threads: int, opentelemetry: bool) -> None:
        if opentelemetry:
            from ._opentelemetry import Reporter
        self._backends = backends
        self._threads = threads
        self._owner = Owner(threads)
        if opentelemetry:
            self._owner.hooks.observers = (Reporter(),)

    @property
    def threads(self) -> int:
        """The thread budget."""
        return self._threads

    def __enter__(self) -> Self:
        self._owner.check_open()
        try:
            if self._backends is not None:
                self._owner.backends(self._backends)  # a wrong name fails here, not at a load
        except BaseException:
            self.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        if self._backends is None:
            return self.__enter__()
        try:
            return await in_thread(self.__enter__)
        except BaseException:
            await self.aclose()
            raise

    async def __aexit__(self, *exc_info: object) -> None:
        await self.aclose()

    def close(self) -> None:
        """Close it from a plain thread. A second time does nothing."""
        self._owner.close()

    async def aclose(self) -> None:
        """Close it. A second time does nothing."""
        await in_thread(self._owner.close)

    async def load(
        self,
        model: ModelLike,
        *,
        name: str | None = None,
        batching: bool | Batching = True,
        weights: Mapping[str, ArrayLike] | None = None,
        options: LoadOptions | None = None,
        backends: Backends | None = None,
        max_threads: int | None = None,
        max_queued: int = MAX_QUEUED,
    ) -> Graph:
        """Load a model, off the loop. A cancellation stops the load.

        Args:
            model: A path, bytes, a `ModelProto` or a `Model`.
            name: What errors, logs and traces call it.
            batching: True batches what is proved independent. `Batching` declares more.
            weights: Values for initializers or inputs, which become part of the model.
            options: Engine settings.
            backends: In place of the runtime's. The first that loads it sets the answers.
            max_threads: The most of the runtime's threads that it may use.
            max_queued: How many requests may wait before more raise `OverloadedError`.

        Raises:
            FileNotFoundError: There is no such file.
            InvalidModelError: It is not a valid ONNX model.
            UnsupportedError: No backend can run it, or one cannot honour an option.
            BatchingError: `batching` names something that the model does not have.
        """
        return await self._owner.load(
            *self._loading(
                model, name, batching, weights, options, backends, max_threads, max_queued
            )
        )

    def load_sync(
        self,
        model: ModelLike,
        *,
        name: str | None = None,
        batching: bool | Batching = True,
        weights: Mapping[str, ArrayLike] | None = None,
        options: LoadOptions | None = None,
        backends: Backends | None = None,
        max_threads: int | None = None,
        max_queued: int = MAX_QUEUED,
    ) -> Graph:
        """`load` for a plain thread."""
        return self._owner.load_sync(
            *self._loading(
                model, name, batching, weights, options, backends, max_threads, max_queued
            )
        )

    def _loading(
        self,
        model: ModelLike,
        name: str | None,
        batching: bool | Batching,
        weights: Mapping[str, ArrayLike] | None,
        options: LoadOptions | None,
        backends: Backends | None,
        max_threads: int | None,
        max_queued: int,
    ) -> tuple[Callable[[Call], ModelProgram], Callable[[ModelProgram], Graph]]:
        """The slow half of a load, and the half that makes it a graph."""
        if not isinstance(options, LoadOptions | None):
            raise TypeError(f"options must be LoadOptions, got {type(options).__name__}")
        threads = (
            self._threads if max_threads is None else checked_count("max_threads", max_threads)
        )
        account = Account(
            max_threads=min(threads, self._threads), room=checked_count("max_queued", max_queued)
        )
        wanted = next(b for b in (backends, self._backends, DEFAULT_BACKEND) if b is not None)
        owner = self._owner
        recipe = Recipe(
            name, batching, options or LoadOptions(), partial(owner.backends, wanted), account
        )
        return partial(load_program, owner.engines, recipe, model, weights), partial(
            Graph, owner, recipe
        )

    def function(
        self, fn: Callable[[Any], Any], *, batched: bool = False, concurrency: int | None = None
    ) -> Function:
        """Schedule a Python callable of one argument as a graph is.

        It has threads of its own, apart from the engines' workers, so it may block or call a graph.

        Args:
            fn: The callable. It must not be async.
            batched: `fn` takes a list of arguments and returns a list of results. A batch that
                raises is tried again in parts, so `fn` may see an argument more than once.
            concurrency: How many calls may run at once. The default is 1 if `batched`, and
                otherwise four more than the runtime's threads.
        """
        if not callable(fn) or inspect.iscoroutinefunction(fn):
            raise TypeError(f"expected a plain function, got {fn!r}")
        if concurrency is None:
            concurrency = 1 if batched else self._threads + 4
        account = Account(max_threads=checked_count("concurrency", concurrency), room=MAX_QUEUED)
        with self._owner.adding():
            pool = self._owner.new_pool(concurrency)
            return Function(
                Endpoint(FunctionProgram(function_name(fn), pool, account, fn, batched))
            )

    def pipeline(self, *stages: Any) -> Pipeline:
        """Join stages in sequence, each taking the result of the one before.

        A stage is a graph, a stream, a plain or async function, a pipeline, or what `each`,
        `branch` or `keep` return. A graph takes from a dict the names that it needs, and a bare
        value as its sole input. A plain function runs as by `function`.

        Raises:
            InvalidInputError: One graph does not give what the next one needs.
        """
        self._owner.check_open()
        return Pipeline(stages, lambda fn: self.function(fn)._stage())

    def lane(self) -> Lane:
        """A new in-order queue of runs."""
        self._owner.check_open()
        return Lane()

    def allocate(
        self,
        shape: int | Sequence[int],
        dtype: DTypeLike,
        *,
        device: str | None = None,
        pinned: bool = False,
    ) -> AbstractContextManager[Any]:
        """A buffer from the pool, for a `with` block. Its contents are whatever it held before.

        It is not reused while a run or a binding has it, even after the block has ended.

        Args:
            shape: Its shape.
            dtype: Its element type.
            device: A backend, such as `"onnxruntime:cuda:0"`, for a `DeviceTensor` in its memory.
                By default it is a host array, aligned to 64 bytes.
            pinned: Give a page-locked host array, for quick copies to `device`.

        Raises:
            UnsupportedError: The backend has no such memory.
        """
        self._owner.check_open()
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        element = np.dtype(dtype)
        if min(sizes, default=0) < 0 or element.hasobject or not element.itemsize:
            raise InvalidInputError(f"cannot allocate a buffer of {element} with shape {sizes}")
        backend = None
        if pinned or device not in (None, "cpu"):
            backend = self._owner.backends(_backend_name(device))[0]
        return self._owner.hooks.pool.allocate(sizes, element, backend, pinned)

    def statistics(self) -> Statistics:
        """A snapshot for all of its graphs together, closed ones included."""
        return snapshot([self._owner.tally()])

    @contextlib.contextmanager
    def trace(self, path: str | os.PathLike[str]) -> Iterator[None]:
        """Write a timeline of the block to `path`, as JSON that Perfetto opens."""
        hooks = self._owner.hooks
        with open(path, "w", encoding="utf-8") as file, Timeline(file) as timeline:
            hooks.observers += (timeline,)
            try:
                yield
            finally:
                hooks.observers = tuple(o for o in hooks.observers if o is not timeline)


def _backend_name(device: str | None) -> str:
    """A bare device, such as `"cuda:1"`, is ONNX Runtime's."""
    if device is None:
        return DEFAULT_BACKEND
    bare = device.partition(":")[0] in ("cpu", "cuda", "webgpu")
    return f"{DEFAULT_BACKEND}:{device}" if bare else device
