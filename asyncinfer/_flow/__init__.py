"""Streams, pipelines and `map`."""

from ._map import Mappable, Results
from ._pipelines import Pipeline, function_name
from ._stages import CallStage, Stage, branch, each, keep
from ._starters import RequestStarter, Starter
from ._state import Wiring
from ._streams import Stream

__all__ = [
    "CallStage",
    "Mappable",
    "Pipeline",
    "RequestStarter",
    "Results",
    "Stage",
    "Starter",
    "Stream",
    "Wiring",
    "branch",
    "each",
    "function_name",
    "keep",
]
