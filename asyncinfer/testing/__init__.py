"""For tests: a backend that needs no model file, and the checks that every backend must pass."""

from ._check import check_backend, check_names
from ._fake import FakeBackend, Hold

__all__ = ["FakeBackend", "Hold", "check_backend", "check_names"]
