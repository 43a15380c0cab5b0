"""Streams: runs of one graph that carry state from each step to the next.

A step is an ordinary request, with the stream's own arrays among its inputs. So steps of different
streams are batched like any others, and no state is kept where another stream could reach it.
"""

from __future__ import annotations

import copy
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from .._batching import RECORD
from .._errors import ClosedError, InvalidInputError, InvalidStateError
from .._loop import uninterrupted
from .._scheduler import (
    PLAIN,
    Endpoint,
    Event,
    FenceState,
    ModelProgram,
    Request,
    prepare,
    settled,
    time_limit,
)
from .._tensors import Array, Value
from ._map import Mappable
from ._pipelines import Entry
from ._stages import Stage, Turn
from ._starters import Starter, TaskStarter
from ._state import Wiring

# Steps run one at a time, so a map only needs the next few at hand.
WINDOW = 4
# From this many requests in a batch, carrying bytes is quicker than carrying arrays.
WORTH_PACKING = 8


class Stream(Mappable):
    """A sequence of runs that share state. Get one from `Graph.open_stream`.

    It belongs to one loop.
    """

    def __init__(self, endpoint: Endpoint[ModelProgram], wiring: Wiring) -> None:
        self._endpoint = endpoint
        self._wiring = wiring
        self._program: ModelProgram | None = None
        self._carried: dict[str, Value] | None = None  # constants and state; None before step one
        self._tails: dict[str, Array] = {}
        # In a crowd, the state and the tails are in `_record` instead, for this kind of request.
        self._packed: Any = None
        self._record = b""
        self._stepping = False
        self._next_steps: OrderedDict[Event, None] = OrderedDict()

    async def __aenter__(self) -> Self:
        if self._program is not None:
            raise InvalidStateError(f"{self._wiring.signature.model}: the stream is open already")
        self._program = self._endpoint.hold()
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        program, self._program = self._program, None
        if program is not None:
            program.scheduler.lifetimes.let_go(program)

    @property
    def state(self) -> dict[str, Any]:
        """A copy of the state, by input name. It can be the `initial` of another stream."""
        carried = self._unpacked()[0] or self._wiring.start({})
        return {name: copy.deepcopy(carried[name]) for name, _ in self._wiring.links}

    def reset(self) -> None:
        """Start again from the first state, with zeros for the overlap."""
        self._carried, self._tails, self._packed = None, {}, None

    @uninterrupted
    async def step(
        self, inputs: Mapping[str, Any], *, priority: float = 0, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run one step, and return the outputs that are not state.

        Steps run in the order of their calls. One that raises or is cancelled leaves the state as
        it was.

        Args:
            inputs: The inputs that are neither state nor constant.
            priority: Higher goes first.
            timeout: Seconds after which it raises `TimeoutError`.
        """
        if timeout is not None:
            with time_limit(self._wiring.signature.model, timeout):
                return await self.step(inputs, priority=priority)
        if self._stepping:
            await self._wait_for_earlier_steps()
        self._stepping = True
        try:
            program, kind = self._program, self._packed
            if program is None:
                raise ClosedError(f"{self._wiring.signature.model}: the stream is not open")
            if type(inputs) is not dict:
                inputs = self._as_dict(inputs)
            values = None
            if kind is not None and not priority and program.last_batch_size > 1:
                values = kind.packing.step(inputs, self._record)
            if values is None:
                return await self._step_with_arrays(program, inputs, priority)
            request = program.request_of(kind, values)
            await settled(request)
            if request.error is not None:
                raise request.error
            outputs: dict[str, Any] = request.answer
            self._record = outputs.pop(RECORD)
            return outputs
        finally:
            self._let_next_step_go()

    async def _step_with_arrays(
        self, program: ModelProgram, inputs: dict[str, Any], priority: float
    ) -> dict[str, Any]:
        self._unpack()
        wiring, tails = self._wiring, self._tails
        carried = self._carried or wiring.start(inputs)
        feeds = inputs | carried
        if len(feeds) != len(inputs) + len(carried):
            raise self._clash(inputs, carried)
        for name, size in wiring.overlap:
            if name in inputs:
                feeds[name] = wiring.overlapped(name, size, tails.get(name), inputs[name])
        terms = self._endpoint.terms(priority=priority) if priority else PLAIN
        request = program.known(feeds, terms) or await prepare(program, feeds, terms)
        await settled(request)
        if request.error is not None:
            raise request.error

        outputs: dict[str, Any] = request.answer
        if self._tails is tails:  # or else it was reset meanwhile
            self._carried = carried
            for name, output in wiring.links:
                carried[name] = outputs[output]
            for name, size in wiring.overlap:
                tails[name] = feeds[name][..., -size:]
            if program.last_batch_size >= WORTH_PACKING and not priority and request.kind.form:
                self._pack(program, request, inputs, feeds, carried)
        for output in wiring.state_outputs:
            del outputs[output]
        return outputs

    def _pack(
        self,
        program: ModelProgram,
        request: Request,
        inputs: dict[str, Any],
        feeds: dict[str, Value],
        carried: dict[str, Value],
    ) -> None:
        wiring = self._wiring
        if any(carried[name].shape != feeds[name].shape for name, _ in wiring.links):
            return
        kind = program.packed(request, tuple(inputs), wiring.links, wiring.overlap)
        # Inputs that need converting would be unpacked again at every step.
        if kind is not None and kind.packing is not None and kind.packing.step(inputs, b""):
            self._packed, self._record = kind, kind.packing.pack(carried, self._tails)

    def _unpack(self) -> None:
        if self._packed is not None:
            self._carried, self._tails = self._unpacked()
            self._packed = None

    def _unpacked(self) -> tuple[dict[str, Value] | None, dict[str, Array]]:
        if self._packed is None or self._carried is None:
            return self._carried, self._tails
        carried, tails = self._packed.packing.unpack(self._record)
        return self._carried | carried, tails

    def _as_dict(self, inputs: Any) -> dict[str, Any]:
        if not isinstance(inputs, Mapping):
            self._wiring.signature.check_names(inputs)
        return dict(inputs)

    def _clash(self, inputs: Mapping[str, Any], carried: Mapping[str, Any]) -> InvalidInputError:
        names = ", ".join(map(repr, inputs.keys() & carried.keys()))
        return InvalidInputError(f"{self._wiring.signature.model}: the stream itself gives {names}")

    async def _wait_for_earlier_steps(self) -> None:
        go = Event()
        self._next_steps[go] = None
        try:
            await go.wait()
        except BaseException:
            if go.state is FenceState.PENDING:
                del self._next_steps[go]
            else:
                self._let_next_step_go()
            raise

    def _let_next_step_go(self) -> None:
        if self._next_steps:
            self._next_steps.popitem(last=False)[0].signal()
        else:
            self._stepping = False

    def _stage(self) -> Stage:
        return _StreamStage(self, self._wiring)

    def _starter(self, priority: float) -> Starter:
        return TaskStarter(partial(Entry(self._stage()).enter, priority=priority), WINDOW)

    def __repr__(self) -> str:
        return f"<Stream of {self._wiring.signature.model!r}>"


class _StreamStage(Stage):
    graphs = streams = 1

    def __init__(self, stream: Stream, wiring: Wiring) -> None:
        self._stream = stream
        self._wiring = wiring
        signature = wiring.signature
        self.name = f"stream of {signature.model}"
        self.needs = [f for f in wiring.step_inputs if f.name not in dict(wiring.overlap)]
        self.gives = {f.name: f for f in signature.outputs if f.name not in wiring.state_outputs}

    async def apply(self, item: Any, priority: float, turns: Sequence[Turn]) -> Any:
        (turn,) = turns
        inputs = self._wiring.signature.pick(item, self._wiring.step_inputs)
        if turn.comes.state is FenceState.PENDING:
            await turn.comes.wait()
        outputs = await self._stream.step(inputs, priority=priority)
        turn.give_up()
        return outputs
