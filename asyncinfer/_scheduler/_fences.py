"""Fences: one-shot signals that tasks, threads and runs wait on.

Settling a fence sets off a *cascade* on the settling thread. Its subscribers are called from a
queue, not recursively, so a chain may be of any length. Whatever they make ready is handed over
in one go at the end, so that it can share a batch.
"""

from __future__ import annotations

import enum
import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from .._errors import BrokenFenceError, InvalidStateError
from .._loop import Departure, Waiter, block, checkpoint, current_port, uninterrupted

Subscriber: TypeAlias = Callable[[Any], None]

# It guards every fence, and is held only for a few assignments.
LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire,
        after_in_parent=LOCK.release,
        after_in_child=LOCK._at_fork_reinit,  # type: ignore[attr-defined]
    )


class _Cascade(threading.local):
    def __init__(self) -> None:
        self.running = False
        self.steps: deque[tuple[Subscriber, Any]] = deque()
        self.handovers: dict[Callable[[list[Any]], None], list[Any]] = {}


_cascade = _Cascade()


def cascade(steps: Iterable[tuple[Subscriber, Any]]) -> None:
    """Call each function with its argument, as part of this thread's cascade."""
    state = _cascade
    queue, handovers = state.steps, state.handovers
    queue.extend(steps)
    if state.running:
        return
    state.running = True
    interruption = None
    while queue or handovers:
        try:
            if queue:
                step, argument = queue.popleft()
                step(argument)
            else:
                receive, items = handovers.popitem()
                receive(items)
        except BaseException as error:  # Ctrl-C must not leave the other subscribers waiting
            interruption = interruption or error
    state.running = False
    if interruption is not None:
        raise interruption


def hand_over(receive: Callable[[list[Any]], None], item: Any) -> None:
    """From within a cascade: give `receive` all such items together, when the steps are done."""
    _cascade.handovers.setdefault(receive, []).append(item)


class FenceState(enum.StrEnum):
    """Where a fence stands. It leaves `pending` once, and never changes again."""

    PENDING = "pending"
    SIGNALLED = "signalled"
    FAILED = "failed"
    CANCELLED = "cancelled"


class Fence:
    """A one-shot signal. Get one from `Event`, `Graph.submit`, `Lane.fence`, `all` or `any`.

    A fence belongs to no loop, thread or runtime.
    """

    __slots__ = ("__weakref__", "_cause", "_state", "_subscribers")

    def __init__(self) -> None:
        self._state = FenceState.PENDING
        self._cause: BaseException | None = None
        self._subscribers: dict[Subscriber, None] = {}

    @property
    def state(self) -> FenceState:
        """Pending, signalled, failed or cancelled."""
        return self._state

    async def wait(self) -> None:
        """Wait until it is signalled.

        Raises:
            BrokenFenceError: It failed or was cancelled.
        """
        await self._settling()
        self._check()

    def wait_sync(self, *, timeout: float | None = None) -> None:
        """`wait` for a plain thread. Raises `TimeoutError` after `timeout` seconds."""
        if not self._settles_within(timeout):
            raise TimeoutError(f"{self!r} was not settled within {timeout} s")
        self._check()

    @staticmethod
    def all(*fences: Fence | Iterable[Fence]) -> Fence:
        """A fence that is signalled when all of these are, and breaks as soon as one does."""
        return _Join(flattened(fences), needs_all=True)

    @staticmethod
    def any(*fences: Fence | Iterable[Fence]) -> Fence:
        """A fence that is signalled when one of these is, and breaks only when all do."""
        members = flattened(fences)
        if not members:
            raise ValueError("Fence.any needs at least one fence")
        return _Join(members, needs_all=False)

    def __repr__(self) -> str:
        return f"<{type(self).__name__.lstrip('_')} {self._state}>"

    @uninterrupted
    async def _settling(self) -> None:
        if self._state is not FenceState.PENDING:
            await checkpoint()
            return
        waiter = self._waiter()
        waiter.port = port = current_port()
        waiter.subscribe()
        await port.park(waiter)
        if self.state is not FenceState.SIGNALLED:
            # Whatever broke it may have cancelled this task as well, and that comes first.
            await checkpoint()

    def _settles_within(self, timeout: float | None) -> bool:
        waiter = self._waiter()
        return block(waiter, waiter.subscribe, timeout)

    def _waiter(self) -> FenceWaiter:
        return FenceWaiter(self)

    def _check(self) -> None:
        if self._state is not FenceState.SIGNALLED:
            raise broken("the fence", self._state, self._cause)

    def _subscribe(self, subscriber: Subscriber) -> None:
        """Have `subscriber` called with this fence, in a cascade, when or if it is settled."""
        with LOCK:
            if self._state is FenceState.PENDING:
                self._subscribers[subscriber] = None
                return
        cascade([(subscriber, self)])

    def _unsubscribe(self, subscriber: Subscriber) -> bool:
        """False if it is too late: the subscriber has been called, or is about to be."""
        with LOCK:
            return self._subscribers.pop(subscriber, False) is None

    @uninterrupted
    def _settle(self, state: FenceState, cause: BaseException | None = None) -> bool:
        with LOCK:
            if self._state is not FenceState.PENDING:
                return False
            self._cause, self._state = cause, state
            subscribers, self._subscribers = self._subscribers, {}
        if subscribers:
            cascade([(subscriber, self) for subscriber in subscribers])
        return True


def broken(subject: str, state: FenceState, cause: BaseException | None) -> BrokenFenceError:
    how = "was cancelled" if state is FenceState.CANCELLED else f"failed: {cause!r}"
    error = BrokenFenceError(f"{subject} {how}")
    error.__cause__ = cause
    return error


class Event(Fence):
    """A fence that you settle, from any thread."""

    __slots__ = ()

    def signal(self) -> None:
        """Let everything that waits on it go on.

        Raises:
            InvalidStateError: It is settled already.
        """
        self._settle_once(FenceState.SIGNALLED, None)

    def fail(self, error: BaseException) -> None:
        """Break everything that waits on it, with `error` as the cause.

        Raises:
            InvalidStateError: It is settled already.
        """
        if not isinstance(error, BaseException):
            raise TypeError(f"fail needs an exception, got {error!r}")
        self._settle_once(FenceState.FAILED, error)

    def _settle_once(self, state: FenceState, cause: BaseException | None) -> None:
        if not self._settle(state, cause):
            raise InvalidStateError(f"the event is already {self._state}")


class _Join(Fence):
    __slots__ = ("_first_failure", "_members", "_needs_all", "_unsettled")

    def __init__(self, members: Sequence[Fence], *, needs_all: bool) -> None:
        super().__init__()
        self._members = members
        self._needs_all = needs_all
        self._unsettled = len(members)
        self._first_failure: BaseException | None = None
        if not members:
            self._settle(FenceState.SIGNALLED)
        for member in members:
            with LOCK:
                if self._state is FenceState.PENDING and member._state is FenceState.PENDING:
                    member._subscribe(self._member_settled)
                    continue
            self._member_settled(member)

    def _member_settled(self, member: Fence) -> None:
        state, cause = member._state, member._cause
        with LOCK:
            if not self._unsettled:
                return
            self._unsettled -= 1
            self._first_failure = self._first_failure or cause
            decisive = (state is FenceState.SIGNALLED) != self._needs_all
            if self._unsettled and not decisive:
                return
            self._unsettled = 0  # decided, so that no other thread's member can overtake this one
        if state is not FenceState.SIGNALLED and self._first_failure is not None:
            state, cause = FenceState.FAILED, self._first_failure
        if self._settle(state, cause):
            # A long-lived member, such as a shutdown event, must not collect finished joins.
            members, self._members = self._members, ()
            for other in members:
                other._unsubscribe(self._member_settled)


def flattened(fences: Iterable[Any]) -> list[Fence]:
    members: dict[Fence, None] = {}
    for item in fences:
        for fence in item if isinstance(item, Iterable) else (item,):
            if not isinstance(fence, Fence):
                raise TypeError(f"expected an asyncinfer fence, got {fence!r}")
            members[fence] = None
    return list(members)


class FenceWaiter(Waiter):
    __slots__ = ("_fence",)

    def __init__(self, fence: Fence) -> None:
        self._fence = fence

    def subscribe(self) -> None:
        self._fence._subscribe(self._wake)

    def _wake(self, _: Fence) -> None:
        hand_over(self.port.wake, self)

    def abandon(self) -> Departure:
        return Departure.NOW if self._fence._unsubscribe(self._wake) else Departure.TOO_LATE
