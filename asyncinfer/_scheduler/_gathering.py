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
        and kind.placement.ways[0].curve.seconds(count * kind.work)
        < program.scheduler.workers.hop_seconds
    )


def is_being_gathered(arrivals: list[Request]) -> bool:
    """Whether a worker should leave these alone. Taking them would keep the crowd split in two."""
    return all(request.kind.gatherer is request.port for request in arrivals)


async def gather(request: Request) -> None:
    kind = request.kind
    scheduler = kind.program.scheduler
    port = request.port = kind.gatherer = current_port()
    try:
        # Twice: trio may run this task ahead of those that it last answered, and on asyncio it
        # takes a turn for a cancellation to reach one who came in a cancelled scope.
        await checkpoint()
        await checkpoint()
    except BaseException as error:
        if not isinstance(error, GeneratorExit):  # garbage collection may come with the lock held
            scheduler.admit_arrivals()
        raise
    finally:
        kind.gatherer = None
    request.arrived = monotonic()
    if not _answer_arrivals(request, kind, port):
        await port.park(request)


def _answer_arrivals(own: Request, kind: Kind, port: LoopPort) -> bool:
    """Answer them and the gatherer's own request, or else queue them all."""
    program = kind.program
    scheduler, way = program.scheduler, kind.placement.ways[0]
    with scheduler.lock:
        others, arrived = alike_arrivals(scheduler, kind, port, spare=1)
        work = (len(others) + 1) * kind.work
        is_quick = way.curve.samples_near(work) > 0 and (
            way.curve.seconds(work) < scheduler.workers.hop_seconds
        )
        if not (is_quick and program.is_free_to_inline(kind)):
            others = []
        # From here only this thread can reach them, since it is their loop's.
        del scheduler.arrivals[: len(others)]
    requests, seconds = [*others, own], None
    try:
        if others:
            seconds = program.run_together(kind, requests)
    finally:
        if seconds is None:
            scheduler.admit_all(requests)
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
        tally.queue_seconds += max(own.arrived * len(others) - arrived, 0.0)
        kind.placement.record(way, work, seconds, own.arrived)
        kind.alone_seconds = min(kind.alone_seconds, seconds)
        program.last_batch_size = len(requests)
    return True
