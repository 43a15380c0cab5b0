"""The backend contract, on top of a pool of workers. A transport only says how to start one."""

from __future__ import annotations

import abc
import contextlib
import itertools
import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

import attrs

from ..._errors import AsyncInferError, BackendUnavailableError
from ..._tensors import DeviceTensor, Value
from .._contract import Backend, BackendInfo, Call, Session, Support, SupportLevel
from .._options import LoadOptions, RunOptions
from ._model import ModelCopy
from ._pool import Pool, Tenant
from ._protocol import Description, Link

if TYPE_CHECKING:
    from ..._model._source import ModelSource

Options = TypeVar("Options", LoadOptions, RunOptions)

_keys = itertools.count()


class RemoteBackend(Backend):
    """An engine in workers. All that is known of it here, a worker has said."""

    def __init__(
        self, name: str, *, workers: int | None = None, start_timeout: float = math.inf
    ) -> None:
        self._name = name
        self._workers = workers
        self._start_timeout = start_timeout
        self._description: Description | None = None
        self._refusal, self._refused_until = "", 0.0
        self._pools: dict[int, Pool] = {}

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self._name!r}>"

    @abc.abstractmethod
    def _launch(self) -> Link:
        """Start a worker, without waiting for it."""

    def _start(self, call: Call) -> Link:
        link = self._launch()
        try:
            self._description = link.ask("describe", call=call, timeout=self._start_timeout)
        except Exception:
            link.end()
            raise
        return link

    @property
    def _pool(self) -> Pool:
        # A fork gets workers of its own.
        return self._pools.setdefault(os.getpid(), Pool(self._name, self._start, self._workers))

    def connect(self, call: Call) -> None:
        """Wait for a first worker, after which `info` and the option names answer at once.

        They would wait for one themselves, but only this wait can be stopped.

        Raises:
            BackendUnavailableError: No worker can start.
        """
        if self._description is not None:
            return
        began = time.monotonic()
        if began < self._refused_until:
            raise BackendUnavailableError(self._refusal)
        try:
            self._pool.perform(self._name, lambda link: None, call)
        except BackendUnavailableError as error:
            # A load asks several questions in a row, and should sit through a slow failure once.
            now = time.monotonic()
            self._refusal, self._refused_until = str(error), now + min((now - began) / 10, 1)
            raise

    def _describe(self) -> Description:
        try:
            self.connect(Call())
        except BackendUnavailableError as error:
            # It refuses no option, so that it is the load that fails, and with the true reason.
            return Description(
                BackendInfo(name=self._name, available=False, reason=str(error)),
                frozenset(attrs.fields_dict(LoadOptions)),
                frozenset(attrs.fields_dict(RunOptions)),
                may_differ=True,
            )
        assert self._description is not None
        return self._description

    @property
    def info(self) -> BackendInfo:
        """What the engine says of itself. The first use starts a worker, and waits for it."""
        info = self._describe().info
        return attrs.evolve(
            info,
            name=self._name,
            memory_types=("host",),
            capabilities=info.capabilities | {"cancel_run", "cancel_load"},
            backend=self,
        )

    @property
    def load_options(self) -> frozenset[str]:  # type: ignore[override]
        """The names of the `LoadOptions` that the engine honours."""
        return self._describe().load_options

    @property
    def run_options(self) -> frozenset[str]:  # type: ignore[override]
        """The names of the `RunOptions` that the engine honours."""
        return self._describe().run_options

    def _open(
        self, source: ModelSource, options: LoadOptions, call: Call, threads: int
    ) -> RemoteSession:
        self.connect(call)
        model = ModelCopy(source, call)
        try:
            return RemoteSession(self._pool, model, _portable(options), threads, call)
        except BaseException:
            model.close()
            raise

    def _ask_about(self, source: ModelSource, question: str) -> Any:
        call = Call()
        self.connect(call)
        with contextlib.closing(ModelCopy(source, call)) as model:
            return self._pool.perform(model.name, lambda to: model.ask(to, call, question), call)

    def supports(self, source: ModelSource) -> Support:
        """Whether the engine runs a model. A worker decides."""
        try:
            support: Support = self._ask_about(source, "supports")
        except AsyncInferError as error:
            return Support(SupportLevel.NO, str(error))
        return support

    def differs(self, source: ModelSource) -> str | None:
        """Why the engine could give another answer than ONNX defines, if that is known."""
        try:
            return self._ask_about(source, "differs") if self._describe().may_differ else None
        except AsyncInferError as error:
            return f"it could not be asked: {error}"

    def close(self) -> None:
        """End the workers. A later `load` starts new ones."""
        self._pool.close()


class RemoteSession(Session):
    def __init__(
        self, pool: Pool, model: ModelCopy, options: LoadOptions, threads: int, call: Call
    ) -> None:
        self._pool = pool
        self._model = model
        self._options = options
        self._threads = threads
        self._tenant = Tenant(next(_keys), self._load)
        # Set where the workers' CPUs are their own, and not drawn from the caller's budget.
        self.own_threads: int | None = None
        self.slots, self.fixed_threads = pool.perform(
            model.name, lambda link: self._load(link, call), call
        )
        # It is written now. Later workers would write over it, several at once.
        self._options = attrs.evolve(options, optimized_model_path=None)

    def _load(self, link: Link, call: Call) -> Any:
        traits = self._model.ask(link, call, "load", self._tenant.key, self._options, self._threads)
        self._tenant.holders.add(link)
        return traits

    def run(self, inputs: dict[str, Value], outputs: Sequence[str], call: Call) -> list[Value]:
        values = [
            value.numpy() if isinstance(value, DeviceTensor) else value for value in inputs.values()
        ]
        options = call.options and _portable(call.options)
        threads = self.own_threads or call.threads
        arguments = self._tenant.key, list(inputs), list(outputs), threads, options

        def job(link: Link) -> list[Value]:
            # The journey is part of the cost, but the wait for a new worker is not.
            began = time.perf_counter()
            results: list[Value] = link.ask("run", *arguments, values=values, call=call)
            call.seconds = time.perf_counter() - began
            return results

        return self._pool.perform(self._model.name, job, call, self._tenant)

    def widen(self) -> bool:
        if self.own_threads:
            return False
        key = self._tenant.key
        with contextlib.suppress(AsyncInferError):
            return self._pool.perform(
                self._model.name, lambda link: bool(link.ask("widen", key)), Call(), self._tenant
            )
        return False

    def trim(self) -> None:
        self._pool.trim(self._tenant)

    def close(self) -> None:
        self._pool.evict(self._tenant)
        self._tenant.holders.clear()
        self._model.close()


def _portable(options: Options) -> Options:
    """A copy made of plain types, which can be pickled and which the user cannot change."""
    return type(options)(
        **{name: _plain(value) for name, value in attrs.asdict(options, recurse=False).items()}
    )


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value
