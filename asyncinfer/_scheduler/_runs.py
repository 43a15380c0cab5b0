"""A run: a request that waits on fences, and is one itself.

It is reserved with its scheduler when it is made, *armed* once a task watches over it, and queued
by whichever thread signals the last of its fences. Its fence is settled only after its request is,
so the scheduler's lock decides every race between starting, cancelling and closing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import copy_context
from functools import partial
from typing import Any

import attrs

from .._loop import Departure, in_thread, uninterrupted
from .._tensors import DeviceTensor
from ._fences import LOCK, Fence, FenceState, FenceWaiter, broken, cascade, hand_over
from ._program import Program
from ._request import ABANDONED, Extras, Request, Terms

_labels = itertools.count(1)


@attrs.frozen(eq=False)
class PendingOutput:
    """An output of a run that may not have finished. Use it as an input of another run.

    Attributes:
        run: The run that computes it.
        name: Which of its outputs it is.
    """

    run: Run
    name: Any


class Run(Fence):
    """A submitted run. As a fence, it is signalled when its outputs are valid."""

    __slots__ = (
        "_answer",
        "_error",
        "_fences",
        "_inputs",
        "_kept",
        "_label",
        "_linked",
        "_made",
        "_out",
        "_program",
        "_request",
        "_stopped_as",
        "_terms",
        "_unsignalled",
    )

    def __init__(
        self,
        program: Program,
        inputs: Any,
        terms: Terms,
        out: Mapping[str, Any] | None,
        fences: Iterable[Fence],
        defer: bool,
    ) -> None:
        """`defer` says that more fences will be added before it is armed."""
        super().__init__()
        sources = producers(inputs)
        self._fences = dict.fromkeys([*fences, *sources])
        self._out = out
        self._inputs = dict(inputs) if type(inputs) is dict else inputs
        self._terms = terms
        self._made: Request | None = None
        if not (self._fences or defer):
            self._made = program.request(inputs, terms)
        elif not isinstance(inputs, Run | PendingOutput):
            program.check_unread(inputs)
        self._label = next(_labels)
        self._linked: tuple[str, ...] = ()  # outputs that other runs may read
        self._kept: tuple[str, ...] = ()  # those of them that are left on a device for that
        self._answer: Any = None
        self._error: BaseException | None = None
        self._stopped_as: tuple[FenceState, BaseException | None, BaseException] | None = None
        self._unsignalled = 0

        # A pending output may be a pooled buffer that its run fills.
        leases = program.hooks.pool.leases_of((inputs, out, *(run._out for run in sources)))
        request = program.request_of(program.unread, ())
        request.extras = Extras(out, leases, copy_context(), self._label)
        request.port, request.task = _RUNS, self
        self._request: Request | None = request
        self._program = program
        program.scheduler.reserve(request)
        self._program = request.kind.program

    async def result(self) -> Any:
        """Wait for the outputs.

        Raises:
            BrokenFenceError: It was cancelled, or something that it waited for was broken.
            AsyncInferError: Whatever else it failed with.
        """
        await self._settling()
        return await self._outcome()

    def cancel(self) -> None:
        """Stop it, and all that depend on it. Nothing is raised in its nursery. Any thread."""
        self._stop(FenceState.CANCELLED, None, broken(self._subject, FenceState.CANCELLED, None))

    def __getitem__(self, name: Any) -> PendingOutput:
        """One of its outputs, as an input for another run, which then waits for this one."""
        self._program.check_output(name, self._terms)
        if name not in self._linked:
            self._linked += (name,)
        return PendingOutput(self, name)

    # Without this, `__getitem__` would make it look like an endless sequence.
    __iter__ = None

    def __repr__(self) -> str:
        return f"<Run of {self._program.name!r} {self._state}>"

    @property
    def _subject(self) -> str:
        return f"{self._program.name}: the run"

    @property
    def _failed_by_itself(self) -> bool:
        return self._state is FenceState.FAILED and self._cause is self._error

    def _waiter(self) -> FenceWaiter:
        if self._program.scheduler.lifetimes.disowned and self._state is FenceState.PENDING:
            raise self._program.closed_error()  # only the parent's workers could end it
        return super()._waiter()

    async def _outcome(self) -> Any:
        if self._error is not None:
            raise self._error
        return await in_thread(self._answer_on_host) if self._kept else self._answer

    def _answer_on_host(self) -> Any:
        if not self._kept:
            return self._answer
        return {name: self._output_on_host(name) for name in self._answer}

    def _output_on_host(self, name: Any) -> Any:
        value = self._answer[name]
        return value.numpy() if name in self._kept and isinstance(value, DeviceTensor) else value

    def _arm(self, deadline: float) -> None:
        """In a cascade: start it as soon as its fences allow."""
        request, fences = self._request, self._fences
        if request is None:
            return
        request.deadline = deadline
        self._unsignalled = len(fences)
        if not fences:
            self._start()
        for fence in fences:
            fence._subscribe(self._fence_settled)
        if self._request is None:  # another thread has ended it meanwhile
            self._unsubscribe_from(fences)

    def _unsubscribe_from(self, fences: Iterable[Fence]) -> None:
        for fence in fences:
            if fence._state is FenceState.PENDING:
                fence._unsubscribe(self._fence_settled)

    def _fence_settled(self, fence: Fence) -> None:
        if fence._state is not FenceState.SIGNALLED:
            subject = f"{self._subject} did not start, as something that it waited for"
            self._stop(fence._state, fence._cause, broken(subject, fence._state, fence._cause))
            return
        with LOCK:
            self._unsignalled -= 1
            if self._unsignalled:
                return
        self._start()

    def _start(self) -> None:
        request, program = self._request, self._program
        extras = request.extras if request else None
        if request is None or extras is None or extras.context is None:
            return
        if self._linked and program.has_device:
            self._kept = tuple(name for name in self._linked if name not in (self._out or ()))
            kept = (*self._terms.keep_on_device, *self._kept)
            self._terms = self._terms._replace(keep_on_device=kept)
        made = self._made
        if made is None or made.kind.terms != self._terms or made.kind.program is not program:
            try:
                inputs = _resolved(self._inputs, _value if program.reads_devices else _host_value)
                made = extras.context.copy().run(program.request, inputs, self._terms)
            except Exception as error:
                self._stop(FenceState.FAILED, error, error)
                return
        if made.extras is not None:
            extras.leases += made.extras.leases
        if program.hooks.observers:
            extras.follows = tuple(fence._label for fence in self._fences if isinstance(fence, Run))
        hand_over(program.scheduler.release, (request, made, bool(self._fences)))

    @uninterrupted
    def _stop(self, state: FenceState, cause: BaseException | None, error: BaseException) -> None:
        """End it early, unless it has ended already."""
        with LOCK:
            request = self._request
            if request is None or self._stopped_as is not None:
                return
            self._stopped_as = state, cause, error
        left = state is FenceState.CANCELLED or isinstance(error, TimeoutError)
        if self._program.scheduler.withdraw(request, ABANDONED if left else error) is Departure.NOW:
            cascade([(Run._end, self)])

    def _end(self) -> None:
        """In a cascade, once its request is settled."""
        request, fences = self._request, self._fences
        assert request is not None
        self._request = self._inputs = self._made = request.task = None
        self._fences = {}
        self._unsubscribe_from(fences)
        error = request.error
        if error is None:
            self._answer = request.answer
            self._settle(FenceState.SIGNALLED)
        elif self._stopped_as is not None and error in (ABANDONED, self._stopped_as[2]):
            state, cause, self._error = self._stopped_as
            self._settle(state, cause)
        else:
            self._error = error
            self._settle(FenceState.FAILED, error)


class _RunPort:
    def wake(self, requests: Sequence[Request]) -> None:
        cascade([(Run._end, request.task) for request in requests])


_RUNS = _RunPort()


def _members(inputs: Any) -> Iterable[Any]:
    if isinstance(inputs, Mapping):
        return inputs.values()
    return inputs if type(inputs) in (list, tuple) else (inputs,)


def producers(inputs: Any) -> list[Run]:
    """The runs whose results are among these inputs."""
    return [
        member.run if isinstance(member, PendingOutput) else member
        for member in _members(inputs)
        if isinstance(member, PendingOutput | Run)
    ]


def _resolved(inputs: Any, value_of: Callable[[Any], Any]) -> Any:
    if isinstance(inputs, PendingOutput | Run) or not producers(inputs):
        return value_of(inputs)
    if isinstance(inputs, Mapping):
        return {name: value_of(member) for name, member in inputs.items()}
    return type(inputs)(map(value_of, inputs))


def _value(member: Any) -> Any:
    if isinstance(member, PendingOutput):
        return member.run._answer[member.name]
    return member._answer if isinstance(member, Run) else member


def _host_value(member: Any) -> Any:
    if isinstance(member, PendingOutput):
        return member.run._output_on_host(member.name)
    return member._answer_on_host() if isinstance(member, Run) else member


def arm(runs: Iterable[Run], deadline: float) -> None:
    """Arm runs in one cascade, so that those that are ready are queued together."""
    step: Callable[[Run], None] = partial(Run._arm, deadline=deadline)
    cascade([(step, run) for run in runs])
