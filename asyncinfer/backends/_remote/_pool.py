"""Lends workers to calls, starts more, and retries the calls of those that die.

A call files a claim, and claims are served oldest first. A run never starts a worker, nor loads
its model into one: that is done on a thread apart, and the run takes whichever worker is ready
first. So a slow start delays nobody while another worker has the model, and callers with short
deadlines cannot keep killing the very worker that they wait for.
"""

from __future__ import annotations

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import TypeAlias, TypeVar

import attrs

from ..._errors import (
    AsyncInferError,
    BackendUnavailableError,
    ClosedError,
    RunError,
    UnsupportedError,
)
from .._contract import Call
from ._model import check_not_stopped
from ._protocol import Blame, Link, WorkerLostError

T = TypeVar("T")

# The pause after a failed start or load, while other workers can serve.
RETRY_SECONDS = 2.0
# Trimming, unloading and closing have no caller who could stop them.
CHORE_SECONDS = 10.0

# A request that nobody waits for: the method and its arguments.
_Chore: TypeAlias = tuple[str, *tuple[int, ...]]
_CLOSE = ("close",)


@attrs.define(eq=False)
class Attempts:
    """The tries at one kind of background work: starting workers, or loading one model."""

    running: set[Call] = attrs.field(factory=set)
    blame: int = 0
    retry_at: float = 0.0

    def may_begin(self, *, others_serve: bool) -> bool:
        return not (others_serve or self.running) or time.monotonic() >= self.retry_at

    def give_up_after(self, error: Exception, *, others_serve: bool) -> bool:
        if others_serve or self.running:
            self.retry_at = time.monotonic() + RETRY_SECONDS
            return False
        self.blame += error.blame if isinstance(error, WorkerLostError) else Blame.CERTAIN
        if self.blame < Blame.CERTAIN:
            return False
        self.blame = 0
        return True


@attrs.define(eq=False)
class Tenant:
    """A model, as the pool knows it. `load` puts it into a worker, and adds that to `holders`."""

    key: int
    load: Callable[[Link, Call], object]
    holders: weakref.WeakSet[Link] = attrs.field(factory=weakref.WeakSet)
    loads: Attempts = attrs.field(factory=Attempts)


@attrs.define(eq=False)
class _Claim:
    tenant: Tenant | None
    link: Link | None = None
    error: Exception | None = None


def _holds(link: Link, tenant: Tenant | None) -> bool:
    return tenant is None or link in tenant.holders


def _answers(link: Link, call: Call) -> bool:
    """Workers die together, and one that was dead already says nothing of the work it is given."""
    with contextlib.suppress(WorkerLostError):
        link.ask("ping", call=call)
    return not link.ended


class Pool:
    """Workers that all sessions of a backend share.

    Args:
        name: The backend's name, for errors.
        start: Starts a worker, and returns once it answers.
        size: How many workers to keep. None: one for each run in flight, and one for other work.
    """

    def __init__(self, name: str, start: Callable[[Call], Link], size: int | None) -> None:
        self._name = name
        self._start = start
        self._size = size
        # After a fork the workers are still the parent's, and must hear from nobody else.
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._starts = Attempts()
        # Every live worker, with what it must do before it is next idle.
        self._chores: dict[Link, list[_Chore]] = {}
        self._idle: list[Link] = []
        self._waiting: list[_Claim] = []
        self._in_flight: set[_Claim] = set()
        self._background: dict[Call, threading.Thread] = {}

    def perform(
        self, subject: str, job: Callable[[Link], T], call: Call, tenant: Tenant | None = None
    ) -> T:
        """Do `job` on a worker that holds `tenant`, and again on another if that one dies."""
        if os.getpid() != self._pid:
            raise ClosedError(f"{subject}: its workers belong to the process before the fork")
        blame = 0
        while True:
            claim = _Claim(tenant)
            try:
                link = self._acquire(subject, claim, call)
                if not blame or _answers(link, call):
                    return job(link)
            except WorkerLostError as lost:
                check_not_stopped(subject, call)
                blame += lost.blame
                if blame >= Blame.CERTAIN:
                    kind = UnsupportedError if tenant is None else RunError
                    raise kind(
                        f"{subject}: every {self._name} worker that tried this "
                        f"{'model' if tenant is None else 'call'} died; the last {lost}"
                    ) from lost
            finally:
                self._release(claim)

    def trim(self, tenant: Tenant) -> None:
        self._assign(("trim", tenant.key), tenant)

    def evict(self, tenant: Tenant) -> None:
        if os.getpid() == self._pid:
            self._stop_background(tenant)
            self._assign(("unload", tenant.key), tenant)

    def close(self) -> None:
        """End every worker. Sessions that another runtime still has open start new ones."""
        with self._changed:
            self._fail(lambda claim: claim.tenant is None, "it was closed", None)
        self._stop_background()
        self._assign(_CLOSE, None)

    def _assign(self, chore: _Chore, tenant: Tenant | None) -> None:
        """Have each worker that holds `tenant` do a chore: now, or else when its call is over."""
        with self._changed:
            holders = [link for link in self._chores if _holds(link, tenant)]
            for link in holders:
                self._chores[link].append(chore)
            idle = [link for link in holders if link in self._idle]
            self._idle = [link for link in self._idle if link not in idle]
        for link in idle:
            self._take_back(link)

    def _acquire(self, subject: str, claim: _Claim, call: Call) -> Link:
        check_not_stopped(subject, call)
        with self._changed:
            self._in_flight.add(claim)
            self._waiting.append(claim)
            self._dispatch()
            while claim.link is None:
                if claim.error is not None:
                    raise claim.error
                call.on_stop(self._wake)
                check_not_stopped(subject, call)
                if not self._changed.wait(RETRY_SECONDS):
                    self._dispatch()
            return claim.link

    def _wake(self) -> None:
        # Nothing slow is done under this lock, so a loop's thread may take it.
        with self._changed:
            self._changed.notify_all()

    def _release(self, claim: _Claim) -> None:
        with self._changed:
            self._in_flight.discard(claim)
            if claim in self._waiting:
                self._waiting.remove(claim)
        if claim.link is not None:
            self._take_back(claim.link)

    def _take_back(self, link: Link) -> None:
        while (chore := self._put_away(link)) is not None:
            try:
                link.ask(*chore, timeout=CHORE_SECONDS)
                link.shrink()
            except (WorkerLostError, AsyncInferError):
                link.end()  # which frees its memory too
            if chore == _CLOSE:
                link.end()

    def _put_away(self, link: Link) -> _Chore | None:
        """Make a worker idle, or forget a dead one; but first return each chore that it has."""
        with self._changed:
            if link.ended:
                del self._chores[link]
            elif self._chores[link]:
                return self._chores[link].pop(0)
            else:
                self._idle.append(link)
            self._dispatch()
        return None

    def _dispatch(self) -> None:
        """Serve the claims that can be served, and prepare for the rest. Holds the lock."""
        unserved: list[_Claim] = []
        for claim in self._waiting:
            claim.link = self._take_idle(claim.tenant)
            if claim.link is not None:
                self._changed.notify_all()
                continue
            unserved.append(claim)
            if (tenant := claim.tenant) is not None and self._idle:
                wanted = sum(other.tenant is tenant for other in unserved)
                if len(tenant.loads.running) < wanted and self._may_begin(tenant):
                    self._begin(tenant, self._idle.pop(0))
        self._waiting = unserved
        if unserved:
            runs = sum(claim.tenant is not None for claim in self._in_flight)
            size = self._size or runs + (len(self._in_flight) > runs)
            while len(self._chores) + len(self._starts.running) < size and self._may_begin(None):
                self._begin(None, None)

    def _take_idle(self, tenant: Tenant | None) -> Link | None:
        # The one used last has the warmest caches.
        for link in reversed(self._idle):
            if _holds(link, tenant):
                self._idle.remove(link)
                return link
        return None

    # Background work loads a tenant into a worker or, with no tenant, starts a worker.

    def _attempts(self, tenant: Tenant | None) -> Attempts:
        return self._starts if tenant is None else tenant.loads

    def _is_served(self, tenant: Tenant | None) -> bool:
        return any(_holds(link, tenant) for link in self._chores)

    def _may_begin(self, tenant: Tenant | None) -> bool:
        return self._attempts(tenant).may_begin(others_serve=self._is_served(tenant))

    def _begin(self, tenant: Tenant | None, link: Link | None) -> None:
        call = Call()
        thread = threading.Thread(
            target=self._prepare, args=(tenant, link, call), name="asyncinfer-remote", daemon=True
        )
        thread.start()
        self._background[call] = thread
        self._attempts(tenant).running.add(call)

    def _prepare(self, tenant: Tenant | None, link: Link | None, call: Call) -> None:
        failure = None
        try:
            if tenant is None or link is None:
                link = self._start(call)
            elif _answers(link, call):
                tenant.load(link, call)
        except Exception as error:
            failure = error
        with self._changed:
            attempts = self._attempts(tenant)
            attempts.running.remove(call)
            if link is not None:
                self._chores.setdefault(link, [])
            if failure is None:
                attempts.blame = 0
            elif not call.stopped and attempts.give_up_after(
                failure, others_serve=self._is_served(tenant)
            ):
                reason = (
                    f"a new worker {failure}" if isinstance(failure, WorkerLostError) else failure
                )
                self._fail(lambda claim: tenant in (None, claim.tenant), str(reason), failure)
            if link is None:
                self._dispatch()
        if link is not None:
            self._take_back(link)
        with self._changed:
            del self._background[call]

    def _fail(self, which: Callable[[_Claim], bool], reason: str, cause: Exception | None) -> None:
        for claim in filter(which, self._waiting):
            claim.error = BackendUnavailableError(f"{self._name}: {reason}")
            claim.error.__cause__ = cause
        self._waiting = [claim for claim in self._waiting if claim.error is None]
        self._changed.notify_all()

    def _stop_background(self, tenant: Tenant | None = None) -> None:
        """Stop the loads of `tenant`, or all background work, and wait for the end of it."""
        with self._changed:
            calls = self._background if tenant is None else tenant.loads.running
            threads = {call: self._background[call] for call in calls}
        for call in threads:
            call.stop()
        for thread in threads.values():
            thread.join()
