"""Answers a few callers' tiny requests in one call on their own loop.

Where a whole batch costs less than the trip to a worker, its first caller *gathers* it: it lets the
loop turn, while others with the same kind of request park as its followers. No other thread can
reach those, so gathering takes no lock, and any number of kinds can be gathered side by side.
"""

from __future__ import annotations

from .._loop import LoopPort, checkpoint, current_port
from ._request import SETTLED, Kind, Request

# Runs that add up to less than this are quicker one by one.
WORTH_GATHERING = 100e-6
# Two at least, since trio may run the gatherer ahead of those that it last answered.
FEWEST_TURNS, MOST_TURNS = 2, 3


class Gathering:
    """The `place` of each follower."""

    __slots__ = ("followers", "joined", "port")

    def __init__(self, port: LoopPort) -> None:
        self.port = port
        self.followers: dict[Request, None] = {}
        self.joined = 0  # with those who have left

    def add(self, request: Request) -> None:
        request.place, self.followers[request] = self, None
        self.joined += 1

    def disband(self, place: object) -> list[Request]:
        followers, self.followers = [*self.followers], {}
        for request in followers:
            request.place = place
        return followers


def may_gather(request: Request) -> bool:
    """Whether to `gather`, as others are calling in this turn, or several did in the last."""
    kind = request.kind
    program = kind.program
    count = max(program.passing_checkpoint + 1, program.last_batch_size)
    return (
        count * kind.alone_seconds > WORTH_GATHERING
        and kind.gathers
        and not program.costly
        and request.extras is None
        and program.is_free_to_inline(kind)
        and program.scheduler.suits_loop(kind.seconds_for(count))
    )


async def gather(request: Request) -> None:
    program = request.kind.program
    scheduler = program.scheduler
    port = request.port = current_port()
    gathering = Gathering(port)
    try:
        program.gatherings += 1
        all_are_here = await _let_others_join(request.kind, gathering)
        if is_answered := all_are_here and _answer(request, [*gathering.followers]):
            port.wake_here(gathering.disband(SETTLED))
        else:
            scheduler.admit_all([request, *gathering.disband(None)])
    except BaseException as error:
        scheduler.add_arrivals(gathering.disband(None))
        if not isinstance(error, GeneratorExit):  # garbage collection may come with the lock held
            scheduler.admit_arrivals()
            scheduler.lifetimes.end_gathering(program)
        raise
    scheduler.lifetimes.end_gathering(program)
    if not is_answered:
        await port.park(request)


async def _let_others_join(kind: Kind, gathering: Gathering) -> bool:
    """Whether a turn came with no newcomer.

    On asyncio, a cancellation takes that long to reach one who came in a cancelled scope.
    """
    scheduler = kind.program.scheduler
    try:
        scheduler.passing_checkpoint += 1
        kind.gathering = gathering
        for turn in range(1, MOST_TURNS + 1):
            before = gathering.joined
            await checkpoint()
            if turn >= FEWEST_TURNS and gathering.joined == before:
                return True
        return False
    finally:
        scheduler.passing_checkpoint -= 1
        if kind.gathering is gathering:  # or else another loop's has taken its place
            kind.gathering = None


def _answer(own: Request, followers: list[Request]) -> bool:
    kind, count = own.kind, len(followers) + 1
    program = kind.program
    is_quick = program.scheduler.suits_loop(kind.seconds_for(count))
    if not (is_quick and kind.fits_one_call(count) and program.is_free_to_inline(kind)):
        return False
    program.last_batch_size = count
    return program.run_inline(own, followers)
