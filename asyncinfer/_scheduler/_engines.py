"""The backends that serve one model, and what happens when one disagrees or fails."""

from __future__ import annotations

from collections.abc import Sequence
from time import monotonic

import attrs

from .._errors import AsyncInferError, InvalidInputError, RunError
from .._policy import Placement, Route, Standing, Way
from .._tensors import DeviceTensor, Value
from .._values import close_enough
from ..backends import Backend, Call, RunOptions, Session
from ..backends._contract import check_options
from ._hooks import logger
from ._request import Batch

REFUSALS_TO_REST = 3
# From this many rows in a call, a session's form for batches is worth loading and trying.
MANY_ROWS = 3


@attrs.frozen
class BackendStatus:
    """What one backend is doing for a graph.

    Attributes:
        name: The backend's name.
        state: `"serving"`; `"on trial"` while its answers are compared with the first backend's;
            `"resting"` after a failure, until it is tried again; or `"passed over"`.
        reason: Why it is resting or passed over.
        calls: The engine calls that workers have made on it.
    """

    name: str
    state: str
    reason: str = ""
    calls: int = 0

    @property
    def serving(self) -> bool:
        """Whether requests can be placed on it now."""
        return self.state == "serving"


@attrs.frozen(eq=False)
class Engine:
    backend: Backend
    session: Session
    route: Route


class Engines:
    def __init__(
        self,
        model: str,
        candidates: Sequence[Engine | BackendStatus],
        *,
        threads: int,
        predictable: bool,
    ) -> None:
        """`candidates` has a status for each backend that was passed over."""
        self._model = model
        self._candidates = [c.route if isinstance(c, Engine) else c for c in candidates]
        self._engines = {c.route: c for c in candidates if isinstance(c, Engine)}
        self._forms: dict[Route, list[Route]] = {}  # of the routes that have been asked for one
        self.first = next(iter(self._engines.values())).session
        self.has_device = any(
            "device" in engine.backend.info.memory_types for engine in self._engines.values()
        )
        self.placement = Placement(list(self._engines), widest=threads, predictable=predictable)

    def statuses(self) -> tuple[BackendStatus, ...]:
        return tuple(self._status(c) if isinstance(c, Route) else c for c in self._candidates)

    def _status(self, route: Route) -> BackendStatus:
        calls = route.calls + sum(form.calls for form in self._forms.get(route, ()))
        if route.standing is Standing.REFUSED:
            return BackendStatus(route.name, "passed over", route.reason, calls)
        if route.rests_until > monotonic():
            return BackendStatus(route.name, "resting", route.reason, calls)
        state = "serving" if route.standing is Standing.TRUSTED else "on trial"
        return BackendStatus(route.name, state, calls=calls)

    def check(self, options: RunOptions) -> None:
        for engine in self._engines.values():
            check_options(engine.backend, options)

    def run(self, inputs: dict[str, Value], outputs: Sequence[str], batch: Batch) -> list[Value]:
        """Make one call for a batch, on another backend if the chosen one fails."""
        route, call = batch.route, batch.call
        failures: dict[Route, Exception] = {}
        while True:
            if call.stopped:
                raise RunError(f"{self._model}: the run was stopped")
            batch.engine_calls += 1
            started = monotonic()
            try:
                values = self._call(route, inputs, outputs, call, batch)
                break
            except Exception as error:
                failures[route] = error
                stand_in = None if call.stopped else self._stand_in(route, error, failures)
                if stand_in is None:
                    raise
                route, call.threads, call.seconds = stand_in, 1, None

        if failures:
            batch.route = route
            for failed, failure in failures.items():
                self._take_out(failed, failure)
        elif batch.engine_calls == 1:
            batch.seconds = call.seconds or monotonic() - started
            if batch.decision.trial is not None and not call.keep_on_device:
                self._try(batch.decision.trial, inputs, outputs, values, batch)
        return values

    def _call(
        self,
        route: Route,
        inputs: dict[str, Value],
        outputs: Sequence[str],
        call: Call,
        batch: Batch,
    ) -> list[Value]:
        if batch.groups[0][0].prefers is not None:
            inputs = {
                name: value.numpy() if _is_elsewhere(value, route) else value
                for name, value in inputs.items()
            }
        return self._engines[route].session.run(inputs, outputs, call)

    def _stand_in(
        self, route: Route, error: Exception, failures: dict[Route, Exception]
    ) -> Route | None:
        now = monotonic()
        if isinstance(error, RunError | InvalidInputError):
            # The same input must get the same error, so the first backend's verdict is final.
            return (
                None
                if route is self.placement.stand_in((), now)
                else self.placement.stand_in(failures, now)
            )
        stand_in = self.placement.stand_in(failures, now)
        if stand_in is not None:
            self._take_out(route, error)
        return stand_in

    def _take_out(self, route: Route, error: Exception) -> None:
        if isinstance(error, RunError | InvalidInputError):
            # An odd input, such as a NaN, says little about the backend until it keeps happening.
            route.refusals += 1
            if route.refusals < REFUSALS_TO_REST:
                return
        logger.info("%s: taking %s out of service: %s", self._model, route.name, error)
        route.take_out(f"it failed: {error}", monotonic())

    def _try(
        self,
        way: Way,
        inputs: dict[str, Value],
        outputs: Sequence[str],
        expected: list[Value],
        batch: Batch,
    ) -> None:
        """Repeat a call on a backend that is on trial. Its answer goes to nobody."""
        call, route = batch.call, way.route
        call.threads = 1
        batch.engine_calls += 1
        try:
            values = self._call(route, inputs, outputs, call, batch)
            compared = zip(outputs, expected, values, strict=True)
            differing = [name for name, ours, theirs in compared if not close_enough(ours, theirs)]
        except Exception as error:
            if not call.stopped:
                self._take_out(route, error)
            return
        if differing:
            route.refuse(f"its {differing[0]!r} differed from that of {batch.route.name}")
            logger.info("%s: passing over %s: %s", self._model, route.name, route.reason)
        else:
            route.agreed()

    def claim_form_for_batches(self, route: Route, rows: int) -> bool:
        """With the lock held: whether to `load_for_batches`, which is so once at most."""
        if rows < MANY_ROWS or route in self._forms:
            return False
        self._forms[route] = []
        return self._engines[route].session.load_for_batches is not None

    def load_for_batches(self, route: Route) -> Session | None:
        session = self._engines[route].session
        load, session.load_for_batches = session.load_for_batches, None
        assert load is not None
        try:
            return load()
        except (AsyncInferError, OSError) as error:
            logger.info("%s: %s has no form for batches: %s", self._model, route.name, error)
            return None

    def add_form_for_batches(self, route: Route, session: Session) -> None:
        """Call it with the lock held."""
        form = Route(route.name, route.slots, route.threads, least_rows=MANY_ROWS)
        # A new dict, since callers read it without the lock.
        self._engines = {**self._engines, form: Engine(self._engines[route].backend, session, form)}
        self._forms[route] = [form]
        self.placement.add_route(form)

    def widen(self, route: Route) -> bool:
        return self._engines[route].session.widen()

    def trim(self, route: Route) -> None:
        self._engines[route].session.trim()

    def close(self) -> None:
        while self._engines:
            _, engine = self._engines.popitem()
            try:
                engine.session.close()
            except Exception:
                logger.exception("%s: %s could not close", self._model, engine.route.name)


def _is_elsewhere(value: Value, route: Route) -> bool:
    return isinstance(value, DeviceTensor) and value.backend != route.name
