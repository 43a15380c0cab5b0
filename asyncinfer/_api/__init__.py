"""`Runtime` and `Graph`: thin, documented fronts for the rest."""

from ._function import Function
from ._graph import Binding, Graph
from ._runtime import Runtime, open_runtime

__all__ = ["Binding", "Function", "Graph", "Runtime", "open_runtime"]
