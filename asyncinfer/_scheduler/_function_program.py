"""A Python callable, as the scheduler sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextvars import copy_context
from time import monotonic
from typing import TYPE_CHECKING, Any

from .._errors import RunError
from .._policy import Account, Placement, Route
from ..backends import RunOptions
from ._program import Program
from ._request import PLAIN, Batch, Kind, Request, Terms

if TYPE_CHECKING:
    from ._scheduler import Scheduler

KINDS_REMEMBERED = 256
LARGEST_BATCH = 1024


class FunctionProgram(Program):
    # Python code cannot be stopped, and has its caller's own objects until it returns.
    always_borrows = True

    def __init__(
        self,
        name: str,
        scheduler: Scheduler,
        account: Account,
        fn: Callable[[Any], Any],
        batched: bool,
    ) -> None:
        placement = Placement([Route("python")], widest=account.max_threads, predictable=False)
        placement.max_requests = LARGEST_BATCH if batched else 1
        super().__init__(name, scheduler, account, placement)
        self._fn = fn
        self._batched = batched
        self._kinds: dict[Terms, Kind] = {}

    def request(self, inputs: Any, terms: Terms = PLAIN) -> Request:
        kind = self._kinds.get(terms)
        if kind is None:
            if len(self._kinds) >= KINDS_REMEMBERED:
                self._kinds = {}
            kind = self._kinds[terms] = Kind(self, terms, family=self if self._batched else None)
        return self.request_of(kind, (inputs, copy_context()))

    def terms(
        self,
        inputs: Any,
        outputs: Sequence[str] | None,
        out: Mapping[str, Any] | None,
        priority: float,
        options: RunOptions | None,
    ) -> Terms:
        return Terms(priority=priority)

    def compute(self, batch: Batch) -> list[Any]:
        arguments = [request.values[0] for request in batch.requests]
        context = batch.requests[0].values[1]
        batch.engine_calls += 1
        if not self._batched:
            return [context.run(self._fn, arguments[0])]
        started = monotonic()
        answers = list(context.run(self._fn, arguments))
        if len(answers) != len(batch.requests):
            raise RunError(
                f"{self.name}: a batched function must return one result for each argument, "
                f"but gave {len(answers)} for {len(batch.requests)}"
            )
        batch.seconds = monotonic() - started
        return answers
