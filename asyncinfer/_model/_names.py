"""Hands out unique names, and renames values throughout a graph."""

from __future__ import annotations

import difflib
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from . import _walk
from ._proto import pb


class Names:
    """The names that are taken in one namespace."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._last_suffix: dict[str, int] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._taken

    def claim(self, wanted: str) -> str:
        """Take `wanted` if it is free, else the first free one of `wanted_2`, `wanted_3`..."""
        name = wanted
        while name in self._taken:
            self._last_suffix[wanted] = self._last_suffix.get(wanted, 1) + 1
            name = f"{wanted}_{self._last_suffix[wanted]}"
        self._taken.add(name)
        return name


def suggestion(name: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    by_lower = {candidate.lower(): candidate for candidate in known}
    near = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    return f"; did you mean {by_lower[near[0]]!r}?" if near else ""


def remove_if(messages: Any, unwanted: Callable[[Any], bool]) -> None:
    """Delete from a repeated field in place."""
    for index in reversed(range(len(messages))):
        if unwanted(messages[index]):
            del messages[index]


def remove_initializers(graph: pb.GraphProto, unwanted: Callable[[str], bool]) -> None:
    remove_if(graph.initializer, lambda tensor: unwanted(tensor.name))
    remove_if(graph.sparse_initializer, lambda sparse: unwanted(sparse.values.name))


def defined(scope: _walk.Scope) -> list[str]:
    """The values that a graph or function defines itself, in a stable order."""
    if isinstance(scope, pb.GraphProto):
        names = [value.name for value in scope.input] + sorted(_walk.initializer_names(scope))
    else:
        names = [*scope.input]
    names += (name for node in scope.node for name in node.output)
    return [name for name in dict.fromkeys(names) if name]


def needed(node: pb.NodeProto) -> set[str]:
    """A node's inputs, and the outer values that its subgraphs capture."""
    names = set(node.input)
    for graph in _walk.subgraphs(node):
        inner = {value.name for value in graph.output}.union(*map(needed, graph.node))
        names |= inner.difference(defined(graph))
    return names - {""}


def rename_values(graph: pb.GraphProto, given: Mapping[str, str], names: Names) -> dict[str, str]:
    """Rename as `given` says, claim a name for every other value, and return all of the map."""
    renames = {name: names.claim(name) for name in defined(graph) if name not in given}
    renames.update(given)
    _apply(graph, renames, names)
    return renames


def _apply(graph: pb.GraphProto, renames: Mapping[str, str], names: Names) -> None:
    def new(name: str) -> str:
        return renames.get(name, name)

    # An entry for a value that is gone could come to describe another of that name.
    remove_if(graph.value_info, lambda value: value.name not in renames)
    named: list[pb.ValueInfoProto | pb.TensorProto] = [*graph.input, *graph.output]
    named += *graph.value_info, *graph.initializer
    named += (sparse.values for sparse in graph.sparse_initializer)
    for value in named:
        value.name = new(value.name)
    for annotation in graph.quantization_annotation:
        annotation.tensor_name = new(annotation.tensor_name)
        for entry in annotation.quant_parameter_tensor_names:
            entry.value = new(entry.value)
    for node in graph.node:
        node.input[:] = [*map(new, node.input)]
        node.output[:] = [*map(new, node.output)]
        for configuration in node.device_configurations:
            for sharding in configuration.sharding_spec:
                sharding.tensor_name = new(sharding.tensor_name)
        for inner in _walk.subgraphs(node):
            own = {name: names.claim(name) for name in defined(inner)}
            _apply(inner, ChainMap(own, renames), names)  # type: ignore[arg-type]
