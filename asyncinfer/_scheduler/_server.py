"""What a worker does: pull a batch, answer it, settle it."""

from __future__ import annotations

from collections.abc import Iterable
from math import inf
from time import monotonic
from typing import TYPE_CHECKING, Any

from .._batching import Uncut
from .._errors import BatchingError
from .._policy import Decision
from ._hooks import logger
from ._parts import queue_parts
from ._request import ABANDONED, SETTLED, Batch, Request, own_copy, translated
from ._rounds import next_round

if TYPE_CHECKING:
    from ._scheduler import Scheduler

COSTLY_REQUEST = 100e-6
COSTLY_BATCH = 0.01
PYTHON_PER_CALL = 60e-6
PYTHON_PER_REQUEST = 3e-6
BRIEF_AT_MOST = 1e-3


class Server:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def work(self) -> None:
        was_brief = False
        while (batch := self._pull(was_brief)) is not None:
            was_brief = batch.is_brief
            while batch is not None:
                batch = self._serve(batch)

    def _pull(self, was_brief: bool) -> Batch | None:
        scheduler = self._scheduler
        while True:
            with scheduler.lock:
                scheduler.workers.looking -= 1
                # One worker gets through brief batches more quickly than two that share the GIL.
                gives_way = was_brief and scheduler.workers.looking
                while not (ended := scheduler.collect() if scheduler.arrivals else []):
                    try:
                        if not gives_way and (batch := self._dispatch()) is not None:
                            return batch
                        until = scheduler.policy.shelf.due_at
                    except Exception as error:
                        logger.exception("the scheduler failed; so do the requests in its queues")
                        if ended := self.evict_all(error):
                            break
                        until = inf  # a lasting fault must not keep this worker spinning
                    if scheduler.lifetimes.closed or not scheduler.workers.sleep(until):
                        return None
                    gives_way = False
                scheduler.workers.looking += 1
            self._deliver(ended, None)
            del ended

    def evict_all(self, error: Exception) -> list[Request]:
        scheduler = self._scheduler
        evicted = []
        for program in scheduler.lifetimes.programs:
            evicted += scheduler.evict(program, translated(program, error))
            scheduler.lifetimes.check_drained(program)
        return evicted

    def _dispatch(self) -> Batch | None:
        now = monotonic()
        while (decision := self._scheduler.policy.next(now)) is not None:
            requests = decision.groups[0][1]
            program = requests[0].kind.program
            # Until the batch is made, an error here leaves the requests where `evict` finds them.
            parts = program.divide(requests[0], decision.part_rows) if decision.part_rows else []
            try:
                batch = Batch(decision.groups, decision, now)
            except Exception:
                if not parts:
                    self._scheduler.policy.finished(decision, None, now)
                raise
            program.account.in_hand.clear()
            batch.count_as_running([sum([r.arrived for r in alike]) for _, alike in batch.groups])
            if parts:
                queue_parts(self._scheduler, batch, parts)
                continue
            program.busy += 1
            if _is_brief(batch):
                # A second worker would only contend for the GIL, so this one counts as looking.
                batch.is_brief = True
                self._scheduler.workers.looking += 1
            elif self._scheduler.policy.wants_worker:
                try:
                    self._scheduler.workers.summon()
                except RuntimeError:
                    logger.warning("could not start another worker thread")
            return batch
        return None

    def _serve(self, whole: Batch) -> Batch | None:
        """Answer a batch, and return the round that follows it, if any.

        If it fails, it is tried in halves, so that only the guilty fail.
        """
        program, decision = whole.program, whole.decision
        batch: Batch | None = whole
        halves: list[list[Request]] = []
        while True:
            answers: list[Any] = []
            error = None
            if batch is not None:
                try:
                    answers = self._compute(batch)
                except BaseException as caught:
                    error = translated(program, caught)
                final = isinstance(error, BatchingError) or batch.call.stopped
                if error is not None and len(batch.requests) > 1 and not final:
                    middle = len(batch.requests) // 2
                    halves += batch.requests[middle:], batch.requests[:middle]
                    self.settle(batch, None, None)
                    batch = None
            if not halves:
                break
            if batch is not None:
                self.settle(batch, answers, error)
            batch = self._regroup(halves.pop(), decision)
        following = self.settle(batch, answers, error, ends=whole)
        if batch is not whole:
            # The guilty callers' errors keep this frame, which must not keep the others' arrays.
            whole.requests.clear()
            decision.groups.clear()
            del batch, answers
        return following

    def _compute(self, batch: Batch) -> list[Any]:
        if batch.job is not None and not batch.call.stopped:
            job, batch.job, batch.engine_calls = batch.job, None, 1
            try:
                batch.uncut = job()
                return []
            except Exception:
                batch.seconds = None  # it is tried again below, where errors are dealt with
        answers = batch.program.compute(batch)
        if isinstance(answers, Uncut):
            # Small arrays cost far less when the core that uses and frees them has made them, so
            # the callers' loop cuts them.
            if answers.is_quick_to_cut and not batch.fills:
                batch.uncut = answers
                return []
            answers = [*answers.cut()]
        self.fill(batch, answers)
        return answers

    def fill(self, batch: Batch, answers: list[Any]) -> None:
        if not batch.fills:
            return
        with self._scheduler.lock:
            batch.borrowing = True
            staying = [r.place is batch and r not in batch.leavers for r in batch.requests]
        for request, answer, stays in zip(batch.requests, answers, staying, strict=True):
            if stays and request.kind.terms.fills:
                try:
                    batch.program.fill(request, answer)
                except Exception as error:
                    request.error = translated(batch.program, error)

    def _regroup(self, requests: Iterable[Request], decision: Decision) -> Batch | None:
        with self._scheduler.lock:
            groups: dict[Any, list[Request]] = {}
            for request in requests:
                if request.place is not SETTLED:
                    groups.setdefault(request.kind, []).append(request)
            if not groups:
                return None
            batch = Batch(list(groups.items()), decision, monotonic())
            batch.program.batches.add(batch)
            if batch.program.closed_because:
                batch.call.stopped = True
            return batch

    def settle(
        self,
        batch: Batch | None,
        answers: list[Any] | None,
        error: BaseException | None,
        ends: Batch | None = None,
    ) -> Batch | None:
        """End a batch. With neither answers nor an error, those who stay are to be tried again.

        `ends` is the batch that this worker pulled, if it is now done with it. Any round that
        follows that one is returned.
        """
        now = monotonic()
        ended: list[Request] = []
        following = None
        with self._scheduler.lock:
            if batch is not None:
                ended = _end_requests(batch, answers, error)
                batch.program.batches.remove(batch)
                batch.program.tally.engine_calls += batch.engine_calls
                batch.route.calls += batch.engine_calls
            if ends is not None:
                ends.program.tally.run_seconds += now - ends.started
                if ends.is_brief and ends.uncut is not None and ends.seconds is not None:
                    following = next_round(self._scheduler, ends, now)
                if following is None:
                    self._finish(ends, answers or [], now)
            elif batch is not None:
                self._scheduler.lifetimes.check_drained(batch.program)
        self._deliver(ended, batch)
        return following

    def _deliver(self, ended: list[Request], batch: Batch | None) -> None:
        try:
            self._scheduler.deliver(ended, batch)
        except Exception:
            logger.exception("could not wake the callers of a batch")

    def _finish(self, batch: Batch, answers: list[Any], now: float) -> None:
        program = batch.program
        # This worker looks for work next, so a run that this one unblocks needs no other.
        self._scheduler.workers.looking += not batch.is_brief
        try:
            self._scheduler.policy.finished(batch.decision, batch.seconds, now)
            if batch.seconds is not None:
                costly = min(COSTLY_REQUEST * len(batch.requests), COSTLY_BATCH)
                program.costly = batch.seconds > costly
            program.last_batch_size = len(batch.requests)
            if (errand := program.errand(batch, answers)) is not None:
                self._scheduler.lifetimes.start_errand(program, errand)
        except Exception:
            logger.exception("could not learn from a batch")
        program.busy -= 1
        self._scheduler.lifetimes.check_drained(program)


def _is_brief(batch: Batch) -> bool:
    """Whether the engine is sure to take less time over it than Python does."""
    decision = batch.decision
    python_seconds = min(PYTHON_PER_CALL + PYTHON_PER_REQUEST * len(batch.requests), BRIEF_AT_MOST)
    return (
        batch.program.runs_inline
        and decision.trial is None
        and decision.expected_seconds < python_seconds
        and decision.way.curve.samples_near(decision.work) > 0
        and decision.way is batch.program.placement.ways[0]
    )


def _end_requests(
    batch: Batch, answers: list[Any] | None, error: BaseException | None
) -> list[Request]:
    requests = batch.requests
    batch.borrowing = False
    if batch.uncut is not None and batch.staying == len(requests):
        batch.is_settled = True
        for kind, alike in batch.groups:
            kind.tally.running -= len(alike)
            kind.tally.completed += len(alike)
        return requests

    if error is not None and batch.program.closed_because:
        error = batch.program.closed_error()
    ended = []
    for index, request in enumerate(requests):
        tally = request.kind.tally
        if request.place is not batch:
            continue
        if request in batch.leavers:
            request.error = ABANDONED
            tally.cancelled += 1
        elif error is not None or request.error is not None:
            request.error = request.error or (error if index == 0 else own_copy(error))
            tally.failed += 1
        elif answers is not None:
            request.answer = answers[index] if answers else None
            tally.completed += 1
        else:
            continue
        request.place = SETTLED
        tally.running -= 1
        ended.append(request)
    return ended
