"""What the scheduler runs: one loaded model, or one Python function."""

from __future__ import annotations

import abc
import threading
from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from typing import TYPE_CHECKING, Any

from .._batching import Uncut
from .._errors import ClosedError
from .._policy import Account, Placement
from ..backends import RunOptions
from ._request import PLAIN, Batch, Extras, Kind, Request, Terms
from ._statistics import Tally

if TYPE_CHECKING:
    from ._scheduler import Scheduler


class Program(abc.ABC):
    """Turns callers' inputs into requests, and batches of requests into answers.

    Its counts and flags change only under the scheduler's lock.

    Attributes:
        runs_inline: Whether a request that is known to be short may run on its caller's thread.
        has_device: Whether it can leave an output in a device's memory.
        reads_devices: Whether it takes such an output as it is.
        forms_run_inline: The same for a request with a form, which fixes its shared inputs.
        costly: Whether requests take long enough for their deadlines to be worth finding out.
        waiting: Its requests that wait on fences.
        busy: Workers, errands and inline calls that are using its engines.
        holders: Open streams, which keep it after a swap.
        gatherings: These keep it too. Like `passing_checkpoint`, it changes without the lock.
        successor: What it was swapped for.
        closed_because: Set once it is being closed.
        drained: Whether it is swapped or closed, and nothing uses it any more.
    """

    # Python finds attributes more slowly in a dict of over thirty, which a subclass would reach.
    __slots__ = (
        *("account", "batches", "busy", "closed_because", "costly", "drained", "gatherings"),
        *("holders", "hooks", "last_batch_size", "name", "part_tally", "passing_checkpoint"),
        *("placement", "release_lock", "scheduler", "successor", "tally", "unread", "waiting"),
    )

    all_outputs: tuple[str, ...] = ()
    always_borrows = False
    runs_inline = forms_run_inline = False
    has_device = False
    reads_devices = False

    def __init__(
        self, name: str, scheduler: Scheduler, account: Account, placement: Placement
    ) -> None:
        self.name = name
        self.scheduler = scheduler
        self.account = account
        self.placement = placement
        self.hooks = scheduler.hooks
        self.costly = True
        self.last_batch_size = 0
        self.passing_checkpoint = 0  # callers who mean to run alone on their own loop next
        self.tally = Tally()
        self.part_tally = Tally()
        self.waiting: dict[Request, None] = {}
        self.batches: set[Batch] = set()
        self.busy = 0
        self.holders = self.gatherings = 0
        self.successor: Program | None = None
        self.closed_because: str | None = None
        self.drained = False
        self.release_lock = threading.Lock()
        # For requests whose inputs have not been read yet.
        self.unread = Kind(self, PLAIN)

    def closed_error(self) -> ClosedError:
        return ClosedError(f"{self.name}: {self.closed_because}")

    def extras(self, values: Sequence[Any]) -> Extras:
        hooks = self.hooks
        context = copy_context() if hooks.observers else None
        return Extras(leases=hooks.pool.leases_of(values), context=context)

    def request_of(self, kind: Kind, values: tuple[Any, ...]) -> Request:
        request = Request()
        request.kind, request.values, request.place = kind, values, None
        hooks = self.hooks
        if hooks.leased or hooks.observers:
            request.extras = self.extras(values)
        return request

    def known(self, inputs: Any, terms: Terms = PLAIN) -> Request | None:
        """A request, if inputs just like these have been checked before."""
        return None

    @abc.abstractmethod
    def request(self, inputs: Any, terms: Terms = PLAIN) -> Request:
        """Check and convert inputs."""

    def is_slow_to_convert(self, inputs: Any) -> bool:
        return False

    @abc.abstractmethod
    def terms(
        self,
        inputs: Any,
        outputs: Sequence[str] | None,
        out: Mapping[str, Any] | None,
        priority: float,
        options: RunOptions | None,
    ) -> Terms:
        """Check everything about a request but its inputs."""

    def inputs_from(self, item: Any) -> Any:
        """The inputs for an item of a pipeline or a map."""
        return item

    def check_unread(self, inputs: Any) -> None:  # noqa: B027
        """Check inputs whose values must not be read yet."""

    def check_output(self, name: Any, terms: Terms) -> None:  # noqa: B027
        """Check that a run on these terms will have this output."""

    @abc.abstractmethod
    def compute(self, batch: Batch) -> list[Any] | Uncut:
        """An answer for each request of the batch. Called on a worker."""

    def merged_call(self, kind: Kind, requests: list[Request]) -> Callable[[], Uncut] | None:
        """The short call that answers these, if their inputs can be merged beforehand."""
        return None

    def may_inline(self, kind: Kind, crowd: int, seconds: float) -> bool:
        """Whether each of a crowd should run on its own thread, to save a trip of `seconds`."""
        # As a batch they would cost the trip, and one of their calls at least.
        alone = kind.alone_seconds
        return (
            alone < seconds
            and alone * (crowd - 1) < seconds
            and alone * (self.last_batch_size - 1) < seconds
            and self.is_free_to_inline(kind)
        )

    def is_free_to_inline(self, kind: Kind) -> bool:
        account, scheduler = self.account, self.scheduler
        if account.queued or self.hooks.observers or not scheduler.policy.free_threads:
            return False
        if not account.work_in_flight:
            return kind.runs_inline
        # Half of a small crowd is with a worker. Unless the rest stay here, they always will be.
        whole = kind.seconds_for(2 * account.work_in_flight // kind.work)
        return (
            kind.runs_inline
            and not self.costly
            and whole < scheduler.workers.hop_seconds
            and account.threads_in_use < account.max_threads
        )

    def run_inline(self, request: Request, followers: Sequence[Request] = ()) -> bool:
        """Answer in one call on this thread. False leaves it to a worker, which handles errors."""
        return False

    def fill(self, request: Request, answer: Any) -> None:
        """Copy an answer into the arrays that its caller gave."""
        raise NotImplementedError

    def divide(self, request: Request, rows: int) -> list[Request]:
        """Cut a request into parts of this many rows."""
        raise NotImplementedError

    def join(self, request: Request, answers: list[Any]) -> Any:
        """The answer to a request, from those to its parts."""
        raise NotImplementedError

    def errand(self, batch: Batch, answers: list[Any]) -> Callable[[], None] | None:
        """Slow upkeep that this batch has made worthwhile, to be done on a thread of its own."""
        return None

    def release(self) -> None:  # noqa: B027
        """Free its engines. A second time does nothing."""
