"""Pipelines: stages in sequence, overlapping across items."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any

from .._scheduler import Lane, time_limit
from ._map import Mappable
from ._stages import AsyncFunctionStage, Branch, Chain, Each, Nesting, Stage, Turn
from ._starters import Starter, TaskStarter

WINDOW = 64


class Entry:
    """Lets items into a stage, and fixes their order at its streams as they come in."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self._lanes = [Lane() for _ in range(stage.streams)]

    def enter(self, item: Any, priority: float) -> Callable[[], Awaitable[Any]]:
        if not self._lanes:
            return partial(self.stage.apply, item, priority, ())
        return partial(self._apply_in_turn, item, priority, [*map(Turn, self._lanes)])

    async def _apply_in_turn(self, item: Any, priority: float, turns: Sequence[Turn]) -> Any:
        try:
            return await self.stage.apply(item, priority, turns)
        finally:
            for turn in turns:
                turn.give_up()


class Pipeline(Mappable):
    """Stages in sequence. Get one from `Runtime.pipeline`."""

    def __init__(self, stages: Sequence[Any], plain: Callable[[Any], Stage]) -> None:
        """`plain` makes the stage for a plain function."""
        if not stages:
            raise ValueError("a pipeline needs at least one stage")
        self._entry = Entry(Chain([_as_stage(stage, plain) for stage in stages]))

    async def run(self, item: Any, *, priority: float = 0, timeout: float | None = None) -> Any:
        """Take one item through every stage.

        A stage's error is raised as it is, with a note that names the stage. A cancellation stops
        the stage that is running, or waits for it if it is a plain function.

        Args:
            item: What the first stage is given.
            priority: The priority of its runs in every stage.
            timeout: Seconds for the whole pipeline, after which it raises `TimeoutError`.
        """
        if timeout is None:
            return await self._entry.enter(item, priority)()
        with time_limit(self._entry.stage.name, timeout):
            return await self.run(item, priority=priority)

    def _starter(self, priority: float) -> Starter:
        window = max(min(WINDOW, self._entry.stage.room), 1)
        return TaskStarter(partial(self._entry.enter, priority=priority), window)

    def _stage(self) -> Stage:
        return self._entry.stage

    def __repr__(self) -> str:
        return f"<Pipeline {self._entry.stage.name}>"


def function_name(function: Any) -> str:
    return getattr(function, "__name__", None) or type(function).__name__


def _as_stage(thing: Any, plain: Callable[[Any], Stage]) -> Stage:
    if isinstance(thing, Mappable):
        return thing._stage()
    if isinstance(thing, Nesting):
        stages = {key: _as_stage(stage, plain) for key, stage in thing.stages.items()}
        return Each(stages[""]) if thing.how == "each" else Branch(stages, thing.how == "keep")
    if not callable(thing):
        raise TypeError(
            f"{thing!r} is not a graph, stream, function, pipeline, each, branch or keep"
        )
    if inspect.iscoroutinefunction(thing) or inspect.iscoroutinefunction(type(thing).__call__):
        return AsyncFunctionStage(function_name(thing), thing)
    return plain(thing)
