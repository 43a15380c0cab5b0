"""Workers, requests, fences, lanes and buffers: drives the policy and calls the backends."""

from ._calling import prepare, settled, time_limit
from ._endpoint import Endpoint
from ._engines import BackendStatus
from ._fences import Event, Fence, FenceState
from ._function_program import FunctionProgram
from ._hooks import Hooks
from ._lanes import Lane
from ._loading import Recipe, load_program
from ._model_program import ModelProgram
from ._request import PLAIN, Batch, Request, outcome
from ._runs import PendingOutput, Run
from ._scheduler import Scheduler
from ._statistics import Statistics, Tally, snapshot

__all__ = [
    "PLAIN",
    "BackendStatus",
    "Batch",
    "Endpoint",
    "Event",
    "Fence",
    "FenceState",
    "FunctionProgram",
    "Hooks",
    "Lane",
    "ModelProgram",
    "PendingOutput",
    "Recipe",
    "Request",
    "Run",
    "Scheduler",
    "Statistics",
    "Tally",
    "load_program",
    "outcome",
    "prepare",
    "settled",
    "snapshot",
    "time_limit",
]
