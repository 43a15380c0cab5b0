"""The stages of a pipeline, and the ways to nest them."""

from __future__ import annotations

import abc
import inspect
import math
import sys
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import chain, islice
from typing import Any, Literal

import anyio
import attrs

from .._errors import InvalidInputError, RunError
from .._scheduler import Endpoint, Event, Fence, FenceState, Lane, ModelProgram
from .._tensors import Feature, FeatureKind

# Each graph stage outranks the one before it by this much, so that work in progress goes first.
LATER_STAGE_BONUS = 1e-6
# A task for every element of a long list would hold the loop, and could overflow a graph's queue.
MOST_SIDE_BY_SIDE = 256


def failure_of(error: BaseException) -> Exception:
    """What a task of ours reports for something that it caught. It raises what is not a failure.

    On asyncio, awaiting a cancelled future raises a cancellation that nobody aimed at this task.
    Left alone, that would end its whole group without a word, and with results missing.
    """
    if isinstance(error, Exception):
        return error
    cancellation = isinstance(error, anyio.get_cancelled_exc_class())
    if not cancellation or anyio.current_effective_deadline() == -math.inf:
        raise error
    failure = RunError("a stage or source was waiting for something that was cancelled")
    failure.__cause__ = error
    return failure


class Turn:
    """An item's place in the order of one stream stage."""

    def __init__(self, lane: Lane) -> None:
        self._passed = Event()
        self.comes: Fence = lane._append(self._passed)

    def give_up(self) -> None:
        if self._passed.state is FenceState.PENDING:
            self._passed.signal()


class Stage(abc.ABC):
    """One step of a pipeline.

    Attributes:
        graphs: How many graph and stream stages it contains.
        streams: How many of those are streams. `apply` gets a turn for each.
        room: The least `max_queued` of the graphs that it runs.
        needs: The inputs that it takes from a dict, if that is known.
        gives: All that its result holds, if that is known.
    """

    name: str
    graphs = 0
    streams = 0
    room = sys.maxsize
    needs: Sequence[Feature] = ()
    gives: Mapping[str, Feature] | None = None

    @abc.abstractmethod
    async def apply(self, item: Any, priority: float, turns: Sequence[Turn]) -> Any: ...


class CallStage(Stage):
    """A graph, or a plain function on its pool."""

    def __init__(self, endpoint: Endpoint[Any]) -> None:
        self._endpoint = endpoint
        program = endpoint.program
        self.name, self.room = program.name, program.account.room
        if isinstance(program, ModelProgram):
            self.graphs = 1
            self.needs = program.signature.inputs
            self.gives = program.signature.output_by_name

    async def apply(self, item: Any, priority: float, turns: Sequence[Turn]) -> Any:
        endpoint = self._endpoint
        inputs = endpoint.program.inputs_from(item)
        result = await endpoint.call(inputs, endpoint.terms(priority=priority))
        # A lambda that wraps an async call looks like a plain function.
        return await result if inspect.iscoroutine(result) else result


class AsyncFunctionStage(Stage):
    def __init__(self, name: str, function: Callable[[Any], Awaitable[Any]]) -> None:
        self.name = name
        self._function = function

    async def apply(self, item: Any, priority: float, turns: Sequence[Turn]) -> Any:
        return await self._function(item)


class _Compound(Stage):
    def __init__(self, parts: Mapping[Any, Stage], in_sequence: bool) -> None:
        self._parts: list[tuple[Any, Stage, float, slice]] = []
        for key, stage in parts.items():
            bonus = self.graphs * LATER_STAGE_BONUS if in_sequence else 0
            self._parts.append(
                (key, stage, bonus, slice(self.streams, self.streams + stage.streams))
            )
            self.graphs += stage.graphs
            self.streams += stage.streams
            self.room = min(self.room, stage.room)


class Chain(_Compound):
    def __init__(self, stages: Sequence[Stage]) -> None:
        super().__init__(dict(enumerate(stages, 1)), in_sequence=True)
        for earlier, later in zip(stages, stages[1:], strict=False):  # noqa: RUF007
            _check_fit(earlier, later)
        self.name = " > ".join(stage.name for stage in stages)
        self.needs, self.gives = stages[0].needs, stages[-1].gives

    async def apply(self, item: Any, priority: float, turns: Sequence[Turn]) -> Any:
        for number, stage, bonus, own in self._parts:
            try:
                item = await stage.apply(item, priority + bonus, turns[own])
            except Exception as error:
                error.add_note(f"in stage {number} of the pipeline: {stage.name}")
                raise
        return item


class Branch(_Compound):
    def __init__(self, stages: Mapping[str, Stage], keeps: bool) -> None:
        super().__init__(stages, in_sequence=False)
        self._keeps = keeps
        listed = ", ".join(f"{key}={stage.name}" for key, stage in stages.items())
        self.name = f"{'keep' if keeps else 'branch'}({listed})"
        self.needs = [feature for stage in stages.values() for feature in stage.needs]

    async def apply(self, item: Any, priority: float, turns: Sequence[Turn]) -> Any:
        if self._keeps and not isinstance(item, Mapping):
            raise InvalidInputError(
                f"{self.name} needs a dict to add to, got {type(item).__name__}"
            )
        results = await _gather(
            (f"in branch {key!r}: {stage.name}", partial(stage.apply, item, priority, turns[own]))
            for key, stage, _, own in self._parts
        )
        added = {key: result for (key, *_), result in zip(self._parts, results, strict=True)}
        return {**item, **added} if self._keeps else added


class Each(Stage):
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self.name = f"each({stage.name})"
        self.graphs, self.streams, self.room = stage.graphs, stage.streams, stage.room

    async def apply(self, item: Any, priority: float, turns: Sequence[Turn]) -> Any:
        if not isinstance(item, Iterable) or isinstance(item, Mapping | str | bytes):
            raise InvalidInputError(f"{self.name} needs a list, got {type(item).__name__}")
        # Within the item's own turn, its elements pass a stream in the order of the list.
        lanes = [Lane() for _ in turns]
        for lane, turn in zip(lanes, turns, strict=True):
            lane.wait_for(turn.comes)
        results = await _gather(
            (
                f"in element {index}",
                partial(self._stage.apply, element, priority, [*map(Turn, lanes)]),
            )
            for index, element in enumerate(item)
        )
        for turn in turns:
            turn.give_up()
        return results


async def _gather(jobs: Iterable[tuple[str, Callable[[], Awaitable[Any]]]]) -> list[Any]:
    """Run jobs side by side. The first error stops the rest and is raised bare, with its note."""
    waiting = enumerate(jobs)
    results: dict[int, Any] = {}
    errors: list[Exception] = []

    async def work(first: tuple[int, tuple[str, Callable[[], Awaitable[Any]]]]) -> None:
        for index, (note, job) in chain([first], waiting):
            if errors:
                return
            try:
                results[index] = await job()
            except Exception as error:
                error.add_note(note)
                raise

    async def work_as_task(first: Any, group: anyio.CancelScope) -> None:
        try:
            await work(first)
        except BaseException as error:
            errors.append(failure_of(error))
            group.cancel()

    firsts = list(islice(waiting, MOST_SIDE_BY_SIDE))
    if len(firsts) == 1:
        await work(firsts[0])
    else:
        async with anyio.create_task_group() as tasks:
            for first in firsts:
                tasks.start_soon(work_as_task, first, tasks.cancel_scope)
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(results))]


def _check_fit(earlier: Stage, later: Stage) -> None:
    if earlier.gives is None:
        return
    for needed in later.needs:
        given = earlier.gives.get(needed.name)
        if given is None and needed.kind is not FeatureKind.OPTIONAL:
            problem = f"gives only {', '.join(map(repr, earlier.gives))}"
        elif given is not None and not _may_fit(given, needed):
            problem = f"gives it as {given.type_text}"
        else:
            continue
        raise InvalidInputError(
            f"{later.name} needs {needed.name!r} as {needed.type_text}, "
            f"but {earlier.name} {problem}"
        )


def _may_fit(given: Feature, needed: Feature) -> bool:
    if given.element is not None or needed.element is not None:
        return given.kind is needed.kind or FeatureKind.OPTIONAL in (given.kind, needed.kind)
    if given.dtype is not None and needed.dtype is not None:
        text = given.dtype.hasobject != needed.dtype.hasobject
        if text or (given.dtype.kind == "f" and needed.dtype.kind in "iub"):
            return False
    if given.shape is None or needed.shape is None:
        return True
    return len(given.shape) == len(needed.shape) and all(
        ours == theirs or not (isinstance(ours, int) and isinstance(theirs, int))
        for ours, theirs in zip(given.shape, needed.shape, strict=True)
    )


@attrs.frozen
class Nesting:
    """What `each`, `branch` and `keep` return. It becomes a stage in `Runtime.pipeline`."""

    how: Literal["each", "branch", "keep"]
    stages: Mapping[str, Any]


def each(stage: Any) -> Nesting:
    """A stage that applies `stage` to every element of a list, 256 at a time, and gives a list."""
    return Nesting("each", {"": stage})


def branch(**stages: Any) -> Nesting:
    """A stage that gives its item to all of `stages` side by side, and gives a dict by name."""
    return Nesting("branch", stages)


def keep(**stages: Any) -> Nesting:
    """Like `branch`, but the results are added to a copy of the incoming dict."""
    return Nesting("keep", stages)
