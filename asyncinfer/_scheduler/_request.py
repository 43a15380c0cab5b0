"""One caller's request, from admission to its answer."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextvars import Context
from math import inf
from typing import TYPE_CHECKING, Any, NamedTuple

import attrs

from .._batching import Form, Packing, Uncut
from .._errors import AsyncInferError, RunError
from .._loop import Departure, Port, Waiter
from .._policy import Bucket, Decision
from .._tensors import Value, namer
from ..backends import Call, RunOptions

if TYPE_CHECKING:
    from ._gathering import Gathering
    from ._program import Program
    from ._statistics import Tally

# A request's `place` is one of these, None (queued), SHELVED, its Gathering or its Batch.
WAITING = object()  # on a fence
SETTLED = object()
# Merging more elements than this would hold the lock, or the loop, for too long.
MOST_WORK_UNDECIDED = 1 << 17


class Terms(NamedTuple):
    """Everything about a request but its inputs."""

    outputs: tuple[str, ...] | None = None
    priority: float = 0
    options: RunOptions | None = None
    keep_on_device: tuple[str, ...] = ()
    fills: bool = False  # it has arrays to fill
    is_part: bool = False  # it is a slice of a larger request


PLAIN = Terms()


class Kind(Bucket):
    """A bucket, with what has been worked out once for all of its requests."""

    def __init__(
        self,
        program: Program,
        terms: Terms,
        names: tuple[str, ...] = (),
        form: Form | None = None,
        **bucket: Any,
    ) -> None:
        bucket.update(priority=terms.priority, is_part=terms.is_part)
        super().__init__(program.account, program.placement, **bucket)
        self.program = program
        self.terms = terms
        self.names = names
        self.outputs = terms.outputs or program.all_outputs
        self.name_inputs, self.name_outputs = namer(names), namer(self.outputs)
        self.form = form
        self.packing: Packing | None = None
        # Where its shared inputs are among a request's values.
        self.shared_at = tuple(map(names.index, form.shared)) if form else ()
        allowed = program.forms_run_inline if form else program.runs_inline
        # A copy to or from a device waits for it, which the loop must not.
        self.runs_inline = allowed and not (self.prefers or terms.keep_on_device)
        self.gathers = form is not None
        self.gathering: Gathering | None = None
        self.inline_call, self.round_call = Call(1, terms.options), Call(1, terms.options)
        self.inline_call.inline = self.inline_call.recurs = self.round_call.inline = True
        self.tally: Tally = program.part_tally if terms.is_part else program.tally

    def fits_one_call(self, count: int) -> bool:
        """Whether this many may be merged into a call that the policy has not decided on."""
        placement = self.placement
        return (
            count <= min(self.account.room, placement.max_requests)
            and count * self.rows <= placement.max_rows
            and count * self.work <= MOST_WORK_UNDECIDED
        )


@attrs.define(eq=False)
class Extras:
    """What only some requests carry.

    Attributes:
        leases: Keep pooled buffers from being reused.
        context: The caller's context variables.
        label: How a trace refers to it.
        follows: The labels of the runs that it waited for.
    """

    out: Mapping[str, Any] | None = None
    leases: list[object] = attrs.field(factory=list)
    context: Context | None = None
    label: int | None = None
    follows: tuple[int, ...] = ()


class Request(Waiter):
    """It has no `__init__`, whose call would be a twentieth of a small request's whole cost."""

    deadline = inf
    error: BaseException | None = None
    extras: Extras | None = None

    kind: Kind
    values: tuple[Value, ...]
    place: Any
    answer: Any
    arrived: float
    item: Any  # what a map made it from

    def abandon(self) -> Departure:
        return self.kind.program.scheduler.withdraw(self)


class AbandonedError(Exception):
    """The outcome of a request whose caller left. It is never raised."""


ABANDONED = AbandonedError()


def outcome(request: Request) -> str:
    if request.error is None:
        return "completed"
    return "cancelled" if request.error is ABANDONED else "failed"


class Batch:
    """Requests that are being answered together.

    Attributes:
        staying: How many of their callers still wait.
        borrowing: Whether the callers' own arrays are in use, so that none may leave yet.
        leavers: Those who were cancelled while that was so.
        is_settled: Whether all of its requests are settled, though their `place` is still this.
        round: How many rounds have gone before it since the policy decided.
        job: Its engine call, if its inputs are merged already.
        port: The port of all its requests, if that is known and none has extras.
        errand: Upkeep to start when it has ended.
        uncut: Its outputs, if they are left for `hand_out`.
    """

    def __init__(
        self, groups: list[tuple[Any, list[Request]]], decision: Decision, started: float
    ) -> None:
        """Call it with the scheduler's lock held."""
        self.groups: list[tuple[Kind, list[Request]]] = groups
        self.decision = decision
        kind, requests = self.groups[0]
        self.fills = kind.terms.fills
        if len(groups) > 1:
            self.fills = any(kind.terms.fills for kind, _ in self.groups)
            requests = [request for _, alike in groups for request in alike]
        self.requests = requests
        self.program = kind.program
        self.staying = len(requests)
        self.borrowing = self.staying == 1 or kind.program.always_borrows
        self.leavers: set[Request] = set()
        self.call = Call(decision.way.threads or 1, kind.terms.options, kind.terms.keep_on_device)
        self.started = started
        self.route = decision.way.route  # the one that answered, in the end
        self.engine_calls = 0
        self.is_brief = self.is_settled = False
        self.round = 0
        self.job: Callable[[], Uncut] | None = None
        self.port: Port | None = None
        self.errand: Callable[[], None] | None = None
        self.uncut: Uncut | None = None
        self.seconds: float | None = None  # its cost, if that is typical of such a batch
        for request in requests:
            request.place = self

    def count_as_running(self, arrived: list[float]) -> None:
        """`arrived` has, for each group, the sum of the times at which its requests did."""
        for (kind, requests), total in zip(self.groups, arrived, strict=True):
            kind.tally.running += len(requests)
            kind.tally.queue_seconds += max(self.started * len(requests) - total, 0.0)
        self.program.batches.add(self)

    def hand_out(self, requests: Sequence[Any], start: int) -> None:
        """Give its requests from `start` on their parts of `uncut`, once they are settled."""
        assert self.uncut is not None
        if len(requests) < len(self.requests):
            self.requests.clear()  # so that each slice is freed as it is woken
        try:
            answers = self.uncut.cut(start, start + len(requests))
            for request, answer in zip(requests, answers, strict=True):
                request.place, request.answer = SETTLED, answer
        except Exception as error:
            for request in requests:
                request.place, request.error = SETTLED, own_copy(translated(self.program, error))


def translated(program: Program, error: BaseException) -> BaseException:
    """A function's own errors reach its caller as they are; any other that is not ours is a bug."""
    if isinstance(error, AsyncInferError) or (
        program.always_borrows and isinstance(error, Exception)
    ):
        return error
    ours = RunError(f"{program.name}: {type(error).__name__}: {error}")
    ours.__cause__ = error
    return ours


def own_copy(error: Any) -> BaseException:
    """Callers add tracebacks and notes to an error, so no two may share one."""
    if not isinstance(error, AsyncInferError):
        shared: BaseException = error
        return shared
    own = copy.copy(error)
    own.__cause__ = error.__cause__
    return own
