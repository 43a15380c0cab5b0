"""What the scheduler needs from an engine. Everything here is synchronous.

The scheduler calls a backend from its own threads, never from an event loop, with one exception:
`Session.run` on a session that sets `runs_inline`.
"""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import numpy as np

from .._errors import AsyncInferError, UnsupportedError
from .._tensors import Array, DeviceTensor, Value
from ._options import LoadOptions, RunOptions, chosen

if TYPE_CHECKING:
    from .._model._source import ModelLike, ModelSource


class SupportLevel(enum.StrEnum):
    """How much of a model a backend runs on its own device."""

    NATIVE = "native"
    FALLBACK = "fallback"
    NO = "no"


@attrs.frozen
class Support:
    """Whether a backend runs a model. It is false only for `no`.

    Attributes:
        level: Native, fallback (some nodes run on the CPU) or no.
        reason: Why it is not native.
    """

    level: SupportLevel
    reason: str = ""

    def __bool__(self) -> bool:
        return self.level is not SupportLevel.NO


@attrs.frozen(kw_only=True)
class BackendInfo:
    """One engine on one device.

    Attributes:
        name: What to pass in `backends=`.
        available: Whether it can be used here.
        reason: Why it cannot.
        vendor: Who makes the engine.
        version: The engine's version.
        device: The device's name.
        device_type: `"cpu"`, `"gpu"` or `"npu"`.
        ir_version: The newest ONNX IR version that it reads.
        opsets: The newest opset that it runs, by domain.
        memory_types: Some of `"host"`, `"device"` and `"pinned"`.
        capabilities: Some of `"cancel_run"`, `"cancel_load"`, `"float16"`, `"bfloat16"`,
            `"strings"`, `"sequences"`, `"maps"`, `"optionals"` and `"custom_ops"`.
        attributes: Whatever else the engine says about the device.
    """

    name: str
    available: bool = True
    reason: str = ""
    vendor: str = ""
    version: str = ""
    device: str = ""
    device_type: str = "cpu"
    ir_version: int | None = None
    opsets: Mapping[str, int] = attrs.field(factory=dict, hash=False)
    memory_types: tuple[str, ...] = ("host",)
    capabilities: frozenset[str] = frozenset()
    attributes: Mapping[str, str] = attrs.field(factory=dict, hash=False)
    backend: Backend | None = attrs.field(default=None, repr=False, eq=False)

    def supports(self, model: ModelLike) -> Support:
        """Whether this backend runs `model`: a path, bytes, `ModelProto` or `Model`. Blocks."""
        from .._model._source import open_source

        if self.backend is None or not self.available:
            return Support(SupportLevel.NO, self.reason)
        with open_source(model) as source:
            return self.backend.supports(source)


class Call:
    """The terms of one load or run, and the way to stop it from another thread.

    Attributes:
        threads: For a load, the most threads that any call on the session may use. For a run,
            how many this one may: 1, or that most once `Session.widen` has returned True.
        options: The caller's options for a run.
        keep_on_device: Outputs that a session on a device should return as device tensors.
        inline: Whether it is a call that is known to be short, perhaps on its caller's own thread.
            It is never stopped, and nobody reads its `seconds`.
        recurs: Whether this same object comes again, always with the same outputs and with inputs
            of the same names, shapes and types.
        stopped: Whether nobody waits for the result any more.
        seconds: A session may set this to what the engine's work cost. It is better than the
            scheduler's own reading, which includes the wait for the GIL.
    """

    __slots__ = (
        *("_on_stop", "inline", "keep_on_device", "options"),
        *("recurs", "seconds", "stopped", "threads"),
    )

    def __init__(
        self,
        threads: int = 1,
        options: RunOptions | None = None,
        keep_on_device: Collection[str] = (),
    ) -> None:
        self.threads = threads
        self.options = options
        self.keep_on_device = keep_on_device
        self.inline = self.recurs = False
        self.stopped = False
        self.seconds: float | None = None
        self._on_stop: Callable[[], object] | None = None

    def on_stop(self, callback: Callable[[], object] | None) -> None:
        """Have `callback` interrupt the engine, in place of any earlier one.

        It runs at once if the call is stopped already. It may run on any thread (a loop's too),
        twice, or just after the call has returned. So it must not block, and must not touch
        anything that a later call uses.
        """
        self._on_stop = callback
        if self.stopped and callback is not None:
            callback()

    def stop(self) -> None:
        """Ask the engine to give up."""
        self.stopped = True
        callback = self._on_stop
        if callback is not None:
            callback()


class Session(abc.ABC):
    """One model, loaded on one backend.

    Attributes:
        slots: None if a call computes on this machine's CPUs, and so draws on the thread budget.
            Otherwise how many calls are worth having in flight on the device or cluster.
        fixed_threads: The threads that every call uses, if the user has fixed them.
        runs_inline: Whether a short call may be made on the event loop's own thread.
        load_for_batches: Loads another form of the model that may be quicker for many rows, or
            returns None. It is called at most once, when such batches come. The session that it
            gives is put on trial, placed by measurement and closed, like a second backend's.
    """

    slots: int | None = None
    fixed_threads: int | None = None
    runs_inline: bool = False
    load_for_batches: Callable[[], Session | None] | None = None

    @abc.abstractmethod
    def run(self, inputs: dict[str, Value], outputs: Sequence[str], call: Call) -> list[Value]:
        """Compute `outputs`, in that order. Called from many threads at once.

        Inputs have the declared dtype in native byte order, and may be read-only or strided. They
        must not be changed, nor touched after the return. Outputs are writable, belong to the
        caller, and share memory with nothing else.

        Raises:
            RunError: The model failed on these inputs, or the call was stopped. The session
                must still give right answers afterwards.
            BackendUnavailableError: The backend is at fault, and another might succeed.
        """

    def widen(self) -> bool:
        """Get ready for calls that use all the threads of the load; return whether it can.

        It may be slow, and is called at most once, while other calls run.
        """
        return False

    def trim(self) -> None:  # noqa: B027
        """Give back the memory that a huge call left in the engine's pools."""

    def close(self) -> None:  # noqa: B027
        """Release the model. No call is running, and none follows."""


class Backend(abc.ABC):
    """An engine on a device. Subclass it to add one.

    Attributes:
        load_options: The names of the `LoadOptions` that it honours.
        run_options: The names of the `RunOptions` that it honours.
    """

    load_options: frozenset[str] = frozenset()
    run_options: frozenset[str] = frozenset()

    @property
    @abc.abstractmethod
    def info(self) -> BackendInfo:
        """What it is. Set its `backend` to `self`, so that `supports` works."""

    def connect(self, call: Call) -> None:  # noqa: B027
        """Wait, until `call` is stopped, for whatever `info` and the option names need."""

    @abc.abstractmethod
    def load(self, source: ModelSource, options: LoadOptions, call: Call) -> Session:
        """Load a model. The source's files may be gone once this returns.

        Raises:
            InvalidModelError: The model breaks ONNX's rules.
            UnsupportedError: The model is valid, but this backend cannot run it.
            BackendUnavailableError: The backend cannot run anything.
        """

    def supports(self, source: ModelSource) -> Support:
        """Whether it runs a model. By default, it tries to load it."""
        try:
            self.load(source, LoadOptions(), Call()).close()
        except AsyncInferError as error:
            return Support(SupportLevel.NO, str(error))
        return Support(SupportLevel.NATIVE)

    def differs(self, source: ModelSource) -> str | None:
        """Why some input could get another answer here than ONNX defines, if that is known.

        A backend that names a reason never shares a graph with another.
        """
        return None

    def allocate(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], *, pinned: bool
    ) -> DeviceTensor | Array:
        """A new buffer on the device or, if `pinned`, a page-locked host array."""
        memory = "pinned" if pinned else "device"
        raise UnsupportedError(f"{self.info.name} has no {memory} memory")

    def close(self) -> None:  # noqa: B027
        """Release what sessions shared, such as child processes. A later `load` starts afresh."""


def check_options(backend: Backend, options: LoadOptions | RunOptions) -> None:
    """Refuse options that the backend would otherwise ignore."""
    known = backend.load_options if isinstance(options, LoadOptions) else backend.run_options
    if refused := sorted(chosen(options) - known):
        raise UnsupportedError(f"{backend.info.name} cannot honour: {', '.join(refused)}")
