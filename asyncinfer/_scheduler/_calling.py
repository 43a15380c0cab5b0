"""How a caller waits for one request: parked, blocked, or by running it there and then."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Iterator
from functools import partial
from math import inf
from time import monotonic
from typing import Any

import anyio

from .._loop import LoopPort, block, current_port, in_thread
from .._policy import note_alone
from ..backends import Call
from ._program import Program
from ._request import PLAIN, Request, Terms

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


def settled(request: Request) -> Awaitable[None]:
    """Send a request, and wait until its `answer` or `error` is set. Await it at once."""
    port = request.port = current_port()
    if not request.kind.account.queued and _beats_a_hop(request, port):
        return _run_after_checkpoint(request, port)
    return _park(request, port)


def _park(request: Request, port: LoopPort) -> Awaitable[None]:
    program = request.kind.program
    left = port.time_left(program.costly)
    if left == inf:
        program.scheduler.admit(request)
    elif left == -inf:
        program.scheduler.reserve(request)  # never queued: parking raises the cancellation
    else:
        request.deadline = monotonic() + left
        program.scheduler.admit(request)
    return port.park(request)


def _beats_a_hop(request: Request, port: LoopPort) -> bool:
    """Callers who come together would share one hop, so all their costs count against it."""
    kind = request.kind
    hop_seconds = kind.program.scheduler.workers.hop_seconds
    return kind.alone_seconds * (port.passing_checkpoint + 1) < hop_seconds and _may_inline(request)


def _may_inline(request: Request) -> bool:
    program = request.kind.program
    account = program.account
    return (
        request.kind.runs_inline
        and not (account.queued or account.work_in_flight or program.hooks.observers)
        and program.scheduler.policy.free_threads > 0
    )


async def _run_after_checkpoint(request: Request, port: LoopPort) -> None:
    # The checkpoint also shows whether other callers are arriving in this turn of the loop.
    port.passing_checkpoint += 1
    try:
        await port.checkpoint()
    finally:
        port.passing_checkpoint -= 1
    if not (_beats_a_hop(request, port) and _run_inline(request)):
        await _park(request, port)


def _run_inline(request: Request) -> bool:
    """False if it has to go to a worker after all, which is also where errors are dealt with."""
    kind = request.kind
    program, tally = kind.program, kind.tally
    scheduler = program.scheduler
    entered = answered = False
    try:  # from here, since Ctrl-C can come as the lock is released
        with scheduler.lock:
            if program.closed_because or program.drained:
                return False
            program.busy += 1
            entered = True
        call = Call(1, kind.terms.options)
        started = monotonic()
        request.answer = program.compute_inline(request, call)
        seconds = monotonic() - started
        if kind.terms.fills:
            program.fill(request, request.answer)
        answered = True
    except Exception:
        pass
    finally:
        with scheduler.lock:
            program.busy -= entered
            tally.engine_calls += entered
            if answered:
                tally.admitted += 1
                tally.completed += 1
                tally.run_seconds += seconds
                program.placement.routes[0].calls += 1
                note_alone(kind, call.seconds or seconds)
            scheduler.lifetimes.check_drained(program)
    return answered


def settled_in_time(request: Request, timeout: float | None) -> bool:
    """`settled` for a plain thread. False if `timeout` passed first."""
    short = request.kind.alone_seconds < min(
        LONGEST_INLINE_ON_A_THREAD, inf if timeout is None else timeout
    )
    if short and _may_inline(request) and _run_inline(request):
        return True
    if timeout is not None:
        request.deadline = monotonic() + timeout
    return block(request, partial(request.kind.program.scheduler.admit, request), timeout)
