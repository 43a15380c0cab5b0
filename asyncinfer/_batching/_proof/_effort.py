"""Limits on the proof's work, so that no model can make loading slow."""

from collections.abc import Sequence
from typing import TypeAlias

from asyncinfer._model._proto import pb
from asyncinfer._model._walk import subgraphs

from ._verdict import TooMuchEffort

# Steps in one proof, over all choices of axes. A node costs one each time it is visited, and more
# if it has many inputs, outputs or elements.
MAX_STEPS = 100_000
# Subgraphs and function calls within one another.
MAX_DEPTH = 32
# Choices of batch axes tried.
MAX_ATTEMPTS = 64

FunctionKey: TypeAlias = tuple[str, str, str]


class Effort:
    """The steps that one analysis has left."""

    def __init__(self) -> None:
        self._left = MAX_STEPS

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise TooMuchEffort(
                f"The model needs more than the proof's limit of {MAX_STEPS:,} steps"
            )


def local_functions(model: pb.ModelProto) -> dict[FunctionKey, pb.FunctionProto]:
    return {(each.domain, each.name, each.overload): each for each in model.functions}


def callee(node: pb.NodeProto) -> FunctionKey:
    return node.domain, node.op_type, node.overload


def check_depth(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise TooMuchEffort(
            f"The model nests subgraphs and functions more than {MAX_DEPTH} deep, "
            "or a function calls itself"
        )


def check_size(model: pb.ModelProto) -> None:
    """Refuses at once a model that would be too large with its functions written out."""
    graph = model.graph
    parts = (graph.node, graph.input, graph.output, graph.initializer, model.functions)
    Effort().spend(max(map(len, parts)))
    functions = local_functions(model)
    if not functions:
        return
    reading = Effort()
    sizes: dict[FunctionKey, int] = {}

    def expanded(nodes: Sequence[pb.NodeProto], depth: int) -> int:
        check_depth(depth)
        reading.spend(len(nodes))
        total = len(nodes)
        for node in nodes:
            total += sum(expanded(body.node, depth + 1) for body in subgraphs(node))
            if (key := callee(node)) in functions:
                if key not in sizes:
                    sizes[key] = expanded(functions[key].node, depth + 1)
                total += sizes[key]
        return total

    Effort().spend(expanded(graph.node, 0))
