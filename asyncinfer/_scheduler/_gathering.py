"""Answers a few callers' tiny requests in one call on their own loop.

Where a whole batch costs less than the trip to a worker, its first caller *gathers* it: it lets the
loop turn, while the others park among the arrivals with no worker called for them. An arrival of
any other sort has them all queued, so the gatherer holds up only its own loop.
"""

from __future__ import annotations

from time import monotonic

from .._loop import LoopPort, checkpoint, current_port
from ._request import SETTLED, Kind, Request
from ._rounds import alike_arrivals

# Runs that add up to less than this are quicker one by one.
WORTH_GATHERING = 100e-6
# Two at least, since trio may run the gatherer ahead of those that it last answered.
FEWEST_TURNS, MOST_TURNS = 2, 3


def may_gather(request: Request, crowd: int) -> bool:
    """Whether to `gather`, when `crowd` are calling in this turn, or several did in the last."""
    kind = request.kind
    program = kind.program
    count = max(crowd, program.last_batch_size)
    return (
        count * kind.alone_seconds > WORTH_GATHERING
        and kind.gathers
        and not program.costly
        and request.extras is None
        and program.is_free_to_inline(kind)
        and kind.seconds_for(count) < program.scheduler.workers.hop_seconds
    )


def is_being_gathered(arrivals: list[Request]) -> bool:
    """Whether a worker should leave these alone. Taking them would keep the crowd split in two."""
    return all(request.kind.gatherer is request.port for request in arrivals)


async def gather(request: Request) -> None:
    kind = request.kind
    scheduler = kind.program.scheduler
    port = request.port = kind.gatherer = current_port()
    request.arrived = monotonic()
    try:
        # It waits for a turn with no newcomer. On asyncio, that is also how long a cancellation
        # takes to reach one who came in a cancelled scope.
        for turn in range(1, MOST_TURNS + 1):
            before = len(scheduler.arrivals)
            await checkpoint()
            if all_are_here := turn >= FEWEST_TURNS and len(scheduler.arrivals) == before:
                break
        kind.gatherer = None
        if all_are_here and _answer_with_arrivals(request, kind, port):
            return
    except BaseException as error:
        kind.gatherer = None
        if not isinstance(error, GeneratorExit):  # garbage collection may come with the lock held
            scheduler.admit_arrivals()
        raise
    with scheduler.lock:
        scheduler.arrivals.insert(0, request)
    scheduler.admit_arrivals()
    await port.park(request)


def _answer_with_arrivals(own: Request, kind: Kind, port: LoopPort) -> bool:
    """False leaves the arrivals as they were."""
    program = kind.program
    scheduler = program.scheduler
    with scheduler.lock:
        others, arrived = alike_arrivals(scheduler, kind, port, spare=1)
        requests = [own, *others]
        is_quick = kind.seconds_for(len(requests)) < scheduler.workers.hop_seconds
        if not (others and is_quick and program.is_free_to_inline(kind)):
            return False
        # From here only this thread can reach them, since it is their loop's.
        del scheduler.arrivals[: len(others)]
    started, seconds = monotonic(), None
    try:
        seconds = program.run_together(kind, requests)
    finally:
        if seconds is None:
            with scheduler.lock:
                scheduler.arrivals[:0] = others
    if seconds is None:
        return False

    for request in requests:
        request.place = SETTLED
    port.wake_here(others)
    with scheduler.lock:
        tally = kind.tally
        tally.admitted += len(requests)
        tally.completed += len(requests)
        tally.engine_calls += 1
        tally.run_seconds += seconds
        tally.queue_seconds += max(started * len(requests) - arrived - own.arrived, 0.0)
        kind.note_call(len(requests), seconds)
        program.last_batch_size = len(requests)
    return True
