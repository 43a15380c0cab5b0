"""Python functions, scheduled as graphs are."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from .._flow import CallStage, Mappable, RequestStarter, Stage, Starter
from .._scheduler import Endpoint, Lane, Run, Statistics, snapshot


class Scheduled(Mappable):
    """What graphs and functions have in common."""

    def __init__(self, endpoint: Endpoint[Any]) -> None:
        self._endpoint = endpoint

    @property
    def name(self) -> str:
        """What errors, logs and traces call it."""
        name: str = self._endpoint.program.name
        return name

    def statistics(self) -> Statistics:
        """A snapshot of what has become of its requests."""
        return snapshot([self._endpoint.tally()])

    def _starter(self, priority: float) -> Starter:
        return RequestStarter(self._endpoint, priority)

    def _stage(self) -> Stage:
        return CallStage(self._endpoint)


class Function(Scheduled):
    """A Python callable on a pool of its own. Get one from `Runtime.function`.

    Its exceptions reach the caller unchanged. A call that has begun cannot be stopped, so a
    cancellation waits for it to return.
    """

    async def run(
        self,
        argument: Any,
        *,
        after: Iterable[Any] = (),
        priority: float = 0,
        timeout: float | None = None,
    ) -> Any:
        """Call it, in the caller's context. The options are those of `Graph.run`.

        `argument` may be a `Run` or a pending output, or a dict, list or tuple that holds some.
        """
        terms = self._endpoint.terms(priority=priority)
        return await self._endpoint.call(argument, terms, None, after, timeout)

    def run_sync(self, argument: Any, *, priority: float = 0, timeout: float | None = None) -> Any:
        """`run` for a plain thread."""
        terms = self._endpoint.terms(priority=priority)
        return self._endpoint.call_sync(argument, terms, None, (), timeout)

    def submit(
        self,
        nursery: Any,
        argument: Any,
        *,
        after: Iterable[Any] = (),
        priority: float = 0,
        timeout: float | None = None,
        lane: Lane | None = None,
        propagate: bool = True,
    ) -> Run:
        """Start it as a child of `nursery`. The options are those of `Graph.submit`."""
        endpoint = self._endpoint
        terms = endpoint.terms(priority=priority)
        return endpoint.submit(nursery, argument, terms, None, after, timeout, lane, propagate)

    def __repr__(self) -> str:
        return f"<Function {self.name!r}>"
