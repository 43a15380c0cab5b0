"""Where a graph's next batch runs: on which backend, and with how many threads."""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection
from math import inf

import attrs

from ._costs import CALL_OVERHEAD, SAMPLES_TO_TRUST, CostCurve

AGREEMENTS_TO_TRUST = 3
FIRST_REST = 0.5
LONGEST_REST = 30.0
# Below this, waking an engine's thread pool costs more than the extra threads save.
WORTH_WIDENING = 300e-6
# A slower way gets about one part in this many of the time, to see whether it is still slower:
# the first figure at first, and nearer the second with each visit that finds it so.
REVISIT_PERIOD, LONGEST_REVISIT_PERIOD = 100, 500
COLD_SLOWDOWN = 10
# Weighing the ways adds a hundredth to a lone caller's wait, so its choice stands for some calls.
RECALLS = 7


class Standing(enum.Enum):
    ON_TRIAL = enum.auto()  # its answers are still being compared with the first backend's
    TRUSTED = enum.auto()
    REFUSED = enum.auto()


@attrs.define(eq=False)
class Route:
    """One backend of one graph, or a second form of the model on it."""

    name: str
    slots: int | None = None  # None: it draws on the thread budget
    threads: int = 1
    least_rows: int = 0  # it is passed over while fewer are waiting
    standing: Standing = Standing.ON_TRIAL
    reason: str = ""
    in_flight: int = 0
    calls: int = 0
    agreements: int = 0
    failures: int = 0
    refusals: int = 0  # in a row, of inputs that another backend took
    rests_until: float = -inf
    asked_to_widen: bool = False

    def agreed(self) -> None:
        self.agreements += 1
        if self.standing is Standing.ON_TRIAL and self.agreements >= AGREEMENTS_TO_TRUST:
            self.standing = Standing.TRUSTED

    def refuse(self, reason: str) -> None:
        self.standing, self.reason = Standing.REFUSED, reason

    def take_out(self, reason: str, now: float) -> None:
        if self.rests_until <= now:  # calls that fail together are one failure
            self.rests_until = now + min(FIRST_REST * 2 ** min(self.failures, 16), LONGEST_REST)
            self.failures += 1
        self.reason = reason


@attrs.define(eq=False)
class Way:
    """A route at one thread count, with what calls there have cost."""

    route: Route
    threads: int  # taken from the budget
    wide: bool = False
    curve: CostCurve = attrs.field(factory=CostCurve)
    passed_over: float = 0.0  # seconds given to other ways since this one had a call
    visits: int = 0  # calls that it was given to learn from, since it last seemed the best


@attrs.define
class Demand:
    """What is waiting, and what is free to serve it."""

    work: int
    first_work: int
    rows: int
    duration: float
    free_threads: int
    alone: bool  # nothing else wants a thread
    may_explore: bool
    prefers: str | None


class Placement:
    """The routes of one loaded model. The first is the one whose answers count.

    Attributes:
        max_requests: The most requests in one call.
        max_rows: The most rows in one call.
        guessed_rate: Seconds for each unit of work, by which a first request is divided.
        spread_turns: For each doubling of work, how often a lone request could have been spread.
        predictable: Whether a call's cost can be told beforehand.
    """

    def __init__(self, routes: list[Route], *, widest: int, predictable: bool) -> None:
        routes[0].standing = Standing.TRUSTED
        self.routes = routes
        self.ways = [*map(_narrow_way, routes)]
        self.widest = widest
        self.predictable = predictable
        self.guessed_rate = 0.0
        self.spread_turns: Counter[int] = Counter()
        self._lone_choices: dict[int, list[Way]] = {}  # by doubling of work; each is used once
        self.max_requests = 1
        self.max_rows = 1 << 62

    def add_wide(self, route: Route) -> None:
        self.ways.append(Way(route, self.widest, wide=True))

    def add_route(self, route: Route) -> None:
        self.routes = [*self.routes, route]  # workers read it without the lock
        self.ways.append(_narrow_way(route))
        self._lone_choices.clear()

    def stand_in(self, failed: Collection[Route], now: float) -> Route | None:
        """The first trusted route that is in service and has not failed this call."""
        for route in self.routes:
            trusted = route.standing is Standing.TRUSTED
            if trusted and route.rests_until <= now and route not in failed:
                return route
        return None

    def wants_widening(self, way: Way, work: int) -> bool:
        route = way.route
        if route.asked_to_widen or way.threads != 1 or self.widest == 1:
            return False
        route.asked_to_widen = way.curve.seconds(work) > WORTH_WIDENING
        return route.asked_to_widen

    def trial(self, rows: int, now: float) -> Way | None:
        """A way whose answer to the next call should be compared with the real one."""
        for way in self.ways:
            route = way.route
            is_due = route.standing is Standing.ON_TRIAL and route.rests_until <= now
            if is_due and rows >= route.least_rows and not route.in_flight:
                return way
        return None

    def recall(self, work: int) -> Way | None:
        """The way that was lately chosen for a lone request like this, if that still stands."""
        choices = self._lone_choices.get(work.bit_length())
        return choices.pop() if choices else None

    def choose(self, demand: Demand, now: float) -> Way | None:
        """The way that will finish first, or None if it is best to wait for a busy one."""
        ways = [
            way
            for way in self.ways
            if way.route.standing is Standing.TRUSTED
            and (demand.alone or not way.wide)
            and demand.rows >= way.route.least_rows
        ]
        ways = [way for way in ways if way.route.rests_until <= now] or ways
        ways = [way for way in ways if way.route.name == demand.prefers] or ways
        free = [way for way in ways if has_room(way, demand.free_threads)]
        if len(ways) == 1 or not free:
            return free[0] if free else None

        plans = {way: self._plan(way, demand) for way in ways}
        best = min(free, key=lambda way: plans[way][1] / plans[way][0] if way.curve else inf)
        _, best_seconds = plans[best]
        best.visits = 0
        if demand.may_explore:
            for way in free:
                if way is not best and _is_due(way, plans[way], best, plans[best]):
                    way.visits += 1
                    return way
        for way in ways:
            if way not in free and way.curve:
                work, seconds = plans[way]
                lanes = way.route.slots or self.widest
                if seconds * (1 + max(demand.work / work / lanes, 1)) < best_seconds:
                    return None
        # With one route of our own threads, each way is sure to be free for the next lone request.
        is_simple = demand.alone and len(self.routes) == 1 and not best.route.slots
        if is_simple and all(w.curve.samples_near(demand.work) >= SAMPLES_TO_TRUST for w in ways):
            self._lone_choices[demand.work.bit_length()] = [best] * RECALLS
        return best

    def _plan(self, way: Way, demand: Demand) -> tuple[int, float]:
        """The work and the seconds of the call that this way would make."""
        work = demand.first_work
        if demand.work > work:
            work = max(work, min(demand.work, way.curve.best_work(demand.duration)))
            work -= work % demand.first_work
        return work, way.curve.seconds(work) + CALL_OVERHEAD

    def record(self, way: Way, work: int, seconds: float, now: float) -> None:
        way.curve.record(work, seconds, now)
        for other in self.ways:
            other.passed_over += seconds
        way.passed_over = 0.0
        if way.route.rests_until <= now:
            way.route.failures = way.route.refusals = 0


def _narrow_way(route: Route) -> Way:
    return Way(route, 0 if route.slots else route.threads)


def _is_due(way: Way, plan: tuple[int, float], best: Way, best_plan: tuple[int, float]) -> bool:
    """Whether to give a call to a way that seems slower, to learn whether it is."""
    (work, seconds), (best_work, best_seconds) = plan, best_plan
    excess = seconds - best_seconds * work / best_work
    samples = way.curve.samples_near(work)
    period = min(REVISIT_PERIOD * (1 + way.visits), LONGEST_REVISIT_PERIOD)
    # ONNX Runtime lays out its memory in the first two calls of a shape, which makes both slow.
    is_promising = excess < best_seconds * (COLD_SLOWDOWN if way.wide else 1)
    if samples < 2 or (samples < SAMPLES_TO_TRUST and is_promising):
        # Real batches may never come out at the planned size, so even this must taper off.
        return way.passed_over >= way.curve.calls // 16 * seconds
    if way.route.name != best.route.name and excess < COLD_SLOWDOWN * best_seconds:
        # An engine may be slow on its first few calls of each shape, on each worker.
        period = min(period, way.curve.calls**2 // 16)
    return way.passed_over > period * max(excess, seconds / 4)


def has_room(way: Way, free_threads: int) -> bool:
    slots = way.route.slots
    return way.route.in_flight < slots if slots else way.threads <= free_threads
