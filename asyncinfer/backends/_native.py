"""What only the C library can do. Calls through ctypes release the GIL."""

import contextlib
import ctypes
import functools
import importlib.util
import os
import platform
import sys
from collections.abc import Iterator
from pathlib import Path

from .._errors import UnsupportedError

# Which 32-bit word of C's `fenv_t` is the CPU's control register, and its flush-to-zero bits.
_FLUSH_BITS = {
    ("linux", "x86_64"): (7, 0x8040),
    ("linux", "aarch64"): (0, 1 << 24),
    ("darwin", "x86_64"): (1, 0x8040),
    ("darwin", "arm64"): (2, 1 << 24),
}
_Environment = ctypes.c_uint32 * 16


@functools.cache
def _libc() -> ctypes.CDLL | None:
    return None if sys.platform == "win32" else ctypes.CDLL(None)


def release_free_memory() -> None:
    """Hand freed heap back to the system, which glibc does not do unasked."""
    if malloc_trim := getattr(_libc(), "malloc_trim", None):
        malloc_trim(0)


def denormals_as_zero() -> contextlib.AbstractContextManager[None]:
    """A block in which this thread treats denormal floats as zero."""
    system = sys.platform, platform.machine()
    if system not in _FLUSH_BITS:
        raise UnsupportedError(f"denormals_as_zero cannot be set on {' '.join(system)}")
    return _with_control_bits(*_FLUSH_BITS[system])


@contextlib.contextmanager
def _with_control_bits(word: int, bits: int) -> Iterator[None]:
    libc = _libc()
    assert libc is not None
    before = _Environment()
    libc.fegetenv(before)
    during = _Environment(*before)
    during[word] |= bits
    libc.fesetenv(during)
    try:
        yield
    finally:
        libc.fesetenv(before)


def preload(package: str, pattern: str) -> None:
    """Link a package's native module ahead of `import`, which would hold the GIL throughout."""
    libc = _libc()
    spec = None if package in sys.modules else importlib.util.find_spec(package)
    if libc is not None and spec is not None and spec.origin is not None:
        for library in Path(spec.origin).parent.glob(pattern):
            # A failure is left for the import to report.
            libc.dlopen(os.fsencode(library), sys.getdlopenflags())
