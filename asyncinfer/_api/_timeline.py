"""Writes what the scheduler does in the Trace Event format, which Perfetto opens.

Each worker has a track with a slice for each batch. Queue waits overlap, so they are async
slices. A fence edge is a flow from the batch of one run to the batch of a run that waited for it.
"""

from __future__ import annotations

import itertools
import json
import os
import threading
from collections import OrderedDict
from collections.abc import Sequence
from time import monotonic
from typing import Any, Self, TextIO

from .._scheduler import Batch, Request, outcome

RUNS_REMEMBERED = 100_000


class Timeline:
    def __init__(self, file: TextIO) -> None:
        self._file: TextIO | None = file
        self._lock = threading.Lock()
        self._origin = monotonic()
        self._ids = itertools.count(1)
        self._named_threads: set[int] = set()
        self._run_ends: OrderedDict[int, tuple[int, float]] = OrderedDict()  # track and time
        self._pid = os.getpid()
        first = self._event("M", "process_name", 0, self._origin, args={"name": "asyncinfer"})
        file.write('{"traceEvents":[\n' + json.dumps(first))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            file, self._file = self._file, None
        if file is not None:
            file.write("\n]}\n")

    def observe(self, requests: Sequence[Request], batch: Batch | None, now: float) -> None:
        thread = threading.current_thread()
        track = thread.native_id or 0
        with self._lock:
            if self._file is None:
                return
            events = []
            if batch is not None and not batch.decision.part_rows:
                if track not in self._named_threads:
                    self._named_threads.add(track)
                    events.append(
                        self._event("M", "thread_name", track, now, args={"name": thread.name})
                    )
                events.append(self._batch_slice(batch, track, now))
            for request in requests:
                events += self._wait(request, track, now if batch is None else batch.started)
                if batch is not None:
                    events += self._edges(request, track, batch.started, now)
            self._file.write("".join(",\n" + json.dumps(event) for event in events))

    def _event(self, phase: str, name: str, track: int, at: float, **more: Any) -> dict[str, Any]:
        time = self._microseconds(at)
        return {"ph": phase, "name": name, "pid": self._pid, "tid": track, "ts": time, **more}

    def _microseconds(self, at: float) -> float:
        return round(max(at - self._origin, 0) * 1e6, 3)

    def _batch_slice(self, batch: Batch, track: int, now: float) -> dict[str, Any]:
        details = {
            "requests": len(batch.requests),
            "rows": sum(kind.rows * len(alike) for kind, alike in batch.groups),
            "backend": batch.route.name,
            "threads": batch.call.threads,
            "engine_calls": batch.engine_calls,
        }
        length = self._microseconds(now) - self._microseconds(batch.started)
        name = batch.program.name
        return self._event("X", name, track, batch.started, cat="batch", dur=length, args=details)

    def _wait(self, request: Request, track: int, until: float) -> list[dict[str, Any]]:
        name = f"{request.kind.program.name} queued"
        common = {"cat": "queue", "id": next(self._ids)}
        details = {"priority": request.kind.priority, "outcome": outcome(request)}
        return [
            self._event("b", name, track, request.arrived, args=details, **common),
            self._event("e", name, track, until, **common),
        ]

    def _edges(
        self, request: Request, track: int, start: float, end: float
    ) -> list[dict[str, Any]]:
        extras = request.extras
        if extras is None or extras.label is None:
            return []
        # A flow is tied to the slice that encloses it.
        inside = min(1e-6, (end - start) / 2)
        self._run_ends[extras.label] = track, end - inside
        if len(self._run_ends) > RUNS_REMEMBERED:
            self._run_ends.popitem(last=False)
        events = []
        for origin in filter(None, map(self._run_ends.get, extras.follows)):
            common: dict[str, Any] = {"cat": "fence", "id": next(self._ids)}
            events.append(self._event("s", "fence", *origin, **common))
            events.append(self._event("f", "fence", track, start + inside, bp="e", **common))
        return events
