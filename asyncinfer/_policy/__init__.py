"""What runs next, how much of it, and where.

Nothing here reads a clock, takes a lock or starts a thread: the caller says what time it is. So
the same code that drives real workers can be simulated.
"""

from ._placement import Placement, Route, Standing, Way
from ._policy import Decision, Policy
from ._queues import SHELVED, Account, Bucket, Ticket

__all__ = [
    "SHELVED",
    "Account",
    "Bucket",
    "Decision",
    "Placement",
    "Policy",
    "Route",
    "Standing",
    "Ticket",
    "Way",
]
