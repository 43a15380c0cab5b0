"""How a caller waits for one request: parked, blocked, or by running it there and then."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Iterator
from functools import partial
from math import inf
from time import monotonic
from typing import Any

import anyio

from .._loop import block, checkpoint, current_port, in_thread
from ._gathering import gather, may_gather
from ._program import Program
from ._request import PLAIN, Kind, Request, Terms

# A blocked thread has no loop to hold up, but Ctrl-C and the other callers must not wait long.
LONGEST_INLINE_ON_A_THREAD = 300e-6


def timed_out(name: str, timeout: float | None) -> TimeoutError:
    return TimeoutError(f"{name}: no answer within {timeout} s")


@contextlib.contextmanager
def time_limit(name: str, timeout: float) -> Iterator[None]:
    with anyio.move_on_after(timeout) as scope:
        yield
    if scope.cancelled_caught:
        raise timed_out(name, timeout)


async def prepare(program: Program, inputs: Any, terms: Terms = PLAIN) -> Request:
    if program.is_slow_to_convert(inputs):
        return await in_thread(partial(program.request, inputs, terms))
    return program.request(inputs, terms)


def settled(request: Request, timed: bool = False) -> Awaitable[None]:
    """Send a request, and wait until its `answer` or `error` is set. Await it at once.

    `timed` says that the caller is known to have a near deadline.
    """
    kind = request.kind
    program = kind.program
    scheduler = program.scheduler
    # Asking for the caller's deadline costs as much as all the rest. In a crowd of cheap requests
    # it would change nothing: one that runs out of time is taken out of the queue anyway.
    if not (program.costly or timed) and (
        (scheduler.arrivals and program.last_batch_size > 1) or _leads_crowd(kind)
    ):
        port = request.port = current_port()
        gathering = kind.gathering
        if gathering is not None and gathering.port is port and request.extras is None:
            gathering.add(request)
        else:
            request.arrived = monotonic()
            scheduler.arrivals.append(request)
            # A worker collects after it has ceased to look, so it sees this request or we see that.
            if not scheduler.workers.looking:
                scheduler.see_to_arrivals(program.account)
        return port.park(request)
    crowd = program.passing_checkpoint + 1
    if (crowd > 1 or program.last_batch_size > 1) and not timed and may_gather(request):
        return gather(request)
    if program.may_inline(kind, crowd, scheduler.workers.hop_seconds) and (
        not scheduler.passing_checkpoint or scheduler.suits_loop(kind.alone_seconds)
    ):
        return _run_after_checkpoint(request, program)
    return _park(request)


def _leads_crowd(kind: Kind) -> bool:
    """Whether a cheap request should join a gathering, or be the first of the arrivals."""
    account = kind.account
    if account.queued or kind.gathering is not None:
        return True
    if not account.work_in_flight or kind.program.is_free_to_inline(kind):
        return False
    # One other request is no crowd, and this one could start before a due cancellation reached it.
    return account.work_in_flight > kind.work or current_port().time_left() != -inf


def _park(request: Request) -> Awaitable[None]:
    port = request.port = current_port()
    scheduler = request.kind.program.scheduler
    left = port.time_left()
    if left == -inf:
        scheduler.reserve(request)  # never queued: parking raises the cancellation
    else:
        request.deadline = monotonic() + left
        scheduler.admit(request)
    return port.park(request)


async def _run_after_checkpoint(request: Request, program: Program) -> None:
    # The checkpoint also shows whether others are calling the graph in this turn of the loop. They
    # would share one hop, so all their costs count against it.
    scheduler = program.scheduler
    scheduler.passing_checkpoint += 1
    program.passing_checkpoint += 1
    try:
        await checkpoint()
    finally:
        scheduler.passing_checkpoint -= 1
        program.passing_checkpoint -= 1
    if program.account.queued or not program.run_inline(request):
        await _park(request)


def settled_in_time(request: Request, timeout: float | None) -> bool:
    """`settled` for a plain thread. False if `timeout` passed first."""
    program = request.kind.program
    longest = LONGEST_INLINE_ON_A_THREAD
    if timeout is not None:
        request.deadline, longest = monotonic() + timeout, min(longest, timeout)
    if program.may_inline(request.kind, 1, longest) and program.run_inline(request):
        return True
    return block(request, partial(program.scheduler.admit, request), timeout)
