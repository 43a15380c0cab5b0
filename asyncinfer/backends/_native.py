"""Two things that only the C library can do. Calls through ctypes release the GIL."""

import ctypes
import functools
import importlib.util
import os
import sys
from pathlib import Path


@functools.cache
def _libc() -> ctypes.CDLL | None:
    return None if sys.platform == "win32" else ctypes.CDLL(None)


def release_free_memory() -> None:
    """Hand freed heap back to the system, which glibc does not do unasked."""
    if malloc_trim := getattr(_libc(), "malloc_trim", None):
        malloc_trim(0)


def preload(package: str, pattern: str) -> None:
    """Link a package's native module ahead of `import`, which would hold the GIL throughout."""
    libc = _libc()
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if libc is not None and spec is not None and spec.origin is not None:
        for library in Path(spec.origin).parent.glob(pattern):
            # A failure is left for the import to report.
            libc.dlopen(os.fsencode(library), sys.getdlopenflags())
