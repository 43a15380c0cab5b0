"""How many threads this process may keep busy."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator
from pathlib import Path


def checked_count(name: str, value: object) -> int:
    if not isinstance(value, int) or isinstance(value, bool) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, got {value!r}")
    return value


def default_threads(root: Path = Path("/")) -> int:
    if text := os.environ.get("ASYNCINFER_THREADS", "").strip():
        return checked_count("ASYNCINFER_THREADS", int(text) if text.isdecimal() else text)
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([cpus or 1, *(math.ceil(quota) for quota in _cgroup_quotas(root))])


def _cgroup_quotas(root: Path) -> Iterator[float]:
    """The CPU limits of this process's control group and of those above it, in v2 and v1."""
    for line in _read(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / level
            files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
            fields = [
                field for file in files for row in _read(folder / file) for field in row.split()
            ]
            if len(fields) == 2 and fields[0].isdecimal():
                yield int(fields[0]) / int(fields[1])


def _read(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []
