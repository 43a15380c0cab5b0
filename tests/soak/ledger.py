"""What became of the requests, and what the process holds."""

import collections
import contextlib
import ctypes
import gc
import platform
import statistics
import sys
import threading
import traceback

import psutil

from tests.soak.cases import same

FAULTS = ("wrong", "lost", "hung")
FAULTS_SHOWN = 10
# Engines' arenas follow the largest batch so far, and pools start and stop workers on demand.
# Python's own blocks hardly move, so they show a leak of one small object for each request.
SLACK = {"memory (MiB)": 48, "Python blocks": 10_000, "threads": 6, "file descriptors": 8}


class Ledger:
    """Counts, from any thread. A request is lost if it ends with neither its answer nor its due
    error, and nobody cancelled it."""

    def __init__(self):
        self.counts = collections.Counter()
        self._lock = threading.Lock()

    def count(self, what):
        with self._lock:
            self.counts[what] += 1

    def fault(self, kind, detail):
        self.count(kind)
        if self.counts[kind] <= FAULTS_SHOWN:
            print(f"{kind}: {detail}", file=sys.stderr)

    def check(self, expected, actual):
        """`expected` is an answer, or the class of an error."""
        if isinstance(expected, type) and isinstance(actual, expected):
            self.count("refused")
        elif isinstance(actual, Exception):
            self.fault("lost", "".join(traceback.format_exception(actual)))
        elif same(expected, actual):
            self.count("answered")
        else:
            self.fault("wrong", f"expected {expected}, got {actual}")

    @contextlib.contextmanager
    def no_errors(self):
        try:
            yield
        except Exception:
            self.fault("lost", traceback.format_exc())

    @property
    def requests(self):
        """Those whose outcome was checked. Cancelled ones have none."""
        return sum(self.counts[what] for what in ("answered", "refused", *FAULTS))


def resources():
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)  # or freed memory would count as held
    process = psutil.Process()
    memory = process.memory_info().rss >> 20, sys.getallocatedblocks()
    figures = *memory, process.num_threads(), process.num_fds()
    return dict(zip(SLACK, figures, strict=True))


def early_and_late(samples, name):
    """The medians of the second quarter and of the last."""
    values, quarter = [sample[name] for sample in samples], max(len(samples) // 4, 1)
    return statistics.median(values[quarter:][:quarter]), statistics.median(values[-quarter:])
