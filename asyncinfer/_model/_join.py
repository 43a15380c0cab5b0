"""Joins two models into one that runs them in turn.

All of it happens on copies of the skeletons, so weights are neither read nor copied. Both are
brought to the same opsets, then given disjoint names (of functions, dimensions, values and nodes),
except that a linked input takes the name of the value that feeds it. Then the graphs concatenate.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from .._errors import UnsupportedError
from . import _links, _walk
from ._check import set_opsets
from ._convert import convert
from ._features import OVERRIDABLE_SINCE, dimension, text
from ._names import Names, defined, needed, remove_if, remove_initializers, rename_values
from ._proto import pb
from ._stored import Stored

# From this opset Identity takes sequences and optionals.
_WIDE_IDENTITY_OPSET = 16


def join(
    first: Stored,
    second: Stored,
    links: Mapping[str, str | Sequence[str]] | None,
    keep_outputs: bool,
    prefix: str | None,
) -> Stored:
    pairs = _links.resolve(first, second, links)
    feeds = {taken.name: given.name for given, taken in pairs}
    first, second = _editable(first), _editable(second)
    head, tail = first.skeleton, second.skeleton

    opsets = _common_opsets(head, tail)
    returned = {value.name for value in tail.graph.output}
    if any(taken.element is not None and taken.name in returned for _, taken in pairs):
        opsets[""] = max(opsets[""], _WIDE_IDENTITY_OPSET)
    convert(first, opsets)
    convert(second, opsets)
    _separate_functions(head, tail)
    _separate_dimensions(head, tail, pairs)
    _connect(head.graph, tail.graph, feeds, keep_outputs, prefix or "")

    name = f"{text(head.graph.name)}+{text(tail.graph.name)}"
    _merge_metadata(head, tail)
    _merge_metadata(head.graph, tail.graph)
    tail.graph.ClearField("metadata_props")
    head.graph.MergeFrom(tail.graph)
    head.graph.name = name
    head.functions.extend(tail.functions)
    head.configuration.extend([c for c in tail.configuration if c not in head.configuration])
    head.ir_version = max(head.ir_version, tail.ir_version)
    set_opsets(head, opsets)
    _prune(head.graph)
    node_names = Names()
    for node in head.graph.node:
        if node.name:
            node.name = node_names.claim(node.name)
    return Stored(f"{first.name}+{second.name}", head, first.payloads | second.payloads)


def _editable(stored: Stored) -> Stored:
    if stored.skeleton.training_info:
        raise UnsupportedError(f"{stored.name}: a model with training steps cannot be joined")
    copy = stored.copy()
    for _, scope in _walk.scopes(copy.skeleton):
        for node in scope.node:
            if node.domain != (domain := _walk.standard_domain(node.domain)):
                node.domain = domain
        if isinstance(scope, pb.GraphProto) and copy.skeleton.ir_version < OVERRIDABLE_SINCE:
            # Under the result's newer IR version, these would turn into overridable inputs.
            _remove_inputs(scope, _walk.initializer_names(scope))
    return copy


def _remove_inputs(graph: pb.GraphProto, names: set[str]) -> None:
    remove_if(graph.input, lambda value: value.name in names)


def _common_opsets(*models: pb.ModelProto) -> dict[str, int]:
    """The newest version of each domain. An import that no node uses yields to one that is used."""
    imported, used = {"": 13}, dict[str, int]()
    for model in models:
        for owner in (model, *model.functions):
            body = owner.graph if isinstance(owner, pb.ModelProto) else owner
            domains = {node.domain for _, scope in _walk.within(body) for node in scope.node}
            for domain, version in _walk.opsets(owner).items():
                imported[domain] = version
                if domain in domains:
                    used[domain] = max(version, used.get(domain, 0))
    return imported | used


def _separate_functions(head: pb.ModelProto, tail: pb.ModelProto) -> None:
    """Rename each function whose name means something else in the other model."""

    def callable_names(model: pb.ModelProto) -> set[tuple[str, str]]:
        called = {(node.domain, node.op_type) for node in _walk.nodes(model)}
        return called | {(function.domain, function.name) for function in model.functions}

    if head.functions == tail.functions:
        del tail.functions[:]
        return
    names = Names(name for model in (head, tail) for _, name in callable_names(model))
    for model, other in (tail, head), (head, tail):
        taken = callable_names(other)
        renames: dict[tuple[str, str], str] = {}
        for function in model.functions:
            if (key := (function.domain, function.name)) in taken:
                function.name = renames.setdefault(key, names.claim(function.name))
        for node in _walk.nodes(model):
            node.op_type = renames.get((node.domain, node.op_type), node.op_type)


def _named_axes(model: pb.ModelProto) -> Iterator[tuple[str, pb.TensorShapeProto.Dimension]]:
    for _, scope in _walk.scopes(model):
        values = [*scope.value_info]
        if isinstance(scope, pb.GraphProto):
            values += *scope.input, *scope.output
        for value in values:
            for axis in _walk.innermost(value.type).shape.dim:
                if isinstance(name := dimension(axis), str):
                    yield name, axis


def _separate_dimensions(
    head: pb.ModelProto, tail: pb.ModelProto, pairs: list[_links.Link]
) -> None:
    """A shared name says that two sizes are equal, which only a link can make true."""
    renames: dict[str, str] = {}
    for given, taken in pairs:
        for size, wanted in zip(given.shape or (), taken.shape or (), strict=False):
            if isinstance(size, str) and isinstance(wanted, str):
                renames.setdefault(wanted, size)
    names = Names(name for name, _ in _named_axes(head))
    for name, axis in _named_axes(tail):
        if name not in renames:
            renames[name] = names.claim(name)
        axis.dim_param = renames[name]


def _connect(
    head: pb.GraphProto, tail: pb.GraphProto, feeds: dict[str, str], keep_outputs: bool, prefix: str
) -> None:
    """Give the graphs disjoint values, but for the links, and drop the ends that those join."""
    linked = set(feeds.values())
    dropped = {value.name for value in head.output if value.name in linked or not keep_outputs}
    # Their declared types may be all that is known of a custom operator's results.
    computed = {name for node in head.node for name in node.output}
    remove_if(head.value_info, lambda value: value.name in dropped)
    head.value_info.extend(value for value in head.output if value.name in dropped & computed)
    remove_if(head.output, lambda value: value.name in dropped)
    _remove_inputs(tail, set(feeds))
    remove_initializers(tail, feeds.__contains__)
    remove_if(tail.value_info, lambda value: value.name in feeds)

    # What callers see is named first, and so keeps its name over anything internal.
    names = Names()
    head_ends = {name: names.claim(name) for name in _ends(head)}
    free_first = sorted(_ends(tail), key=lambda name: prefix + name in names)
    tail_ends = {name: names.claim(prefix + name) for name in free_first}
    head_names = rename_values(head, head_ends, names)
    fed = {target: head_names.get(source, source) for target, source in feeds.items()}

    # A linked input that is returned as it is needs a value of its own, to bear its name.
    scratch = Names(name for _, scope in _walk.within(tail) for name in [*defined(scope), *feeds])
    copies: dict[str, str] = {}
    for value in tail.output:
        if value.name in feeds:
            if value.name not in copies:
                copies[value.name] = copy = scratch.claim(value.name)
                tail.node.add(op_type="Identity", input=[value.name], output=[copy])
                tail_ends[copy] = tail_ends[value.name]
            value.name = copies[value.name]
    rename_values(tail, tail_ends | fed, names)


def _ends(graph: pb.GraphProto) -> list[str]:
    return [*dict.fromkeys(value.name for value in (*graph.input, *graph.output))]


def _merge_metadata(
    head: pb.ModelProto | pb.GraphProto, tail: pb.ModelProto | pb.GraphProto
) -> None:
    present = {text(entry.key).casefold(): entry.value for entry in head.metadata_props}
    keys = Names(present)
    for entry in tail.metadata_props:
        key = text(entry.key)
        if present.get(key.casefold()) != entry.value:
            suffix = keys.claim(key.casefold()).removeprefix(key.casefold())
            head.metadata_props.append(entry)
            head.metadata_props[-1].key = key + suffix


def _prune(graph: pb.GraphProto) -> None:
    """Remove what only the dropped outputs needed."""
    producers = {name: node for node in graph.node for name in node.output if name}
    live: set[str] = set()
    pending = _ends(graph)
    while pending:
        name = pending.pop()
        if name not in live:
            live.add(name)
            if node := producers.get(name):
                pending += *needed(node), *filter(None, node.output)
    for annotation in graph.quantization_annotation:
        if annotation.tensor_name in live:
            live.update(entry.value for entry in annotation.quant_parameter_tensor_names)
    remove_if(graph.node, lambda node: live.isdisjoint(node.output))
    remove_if(graph.value_info, lambda value: value.name not in live)
    remove_if(graph.quantization_annotation, lambda entry: entry.tensor_name not in live)
    remove_initializers(graph, lambda name: name not in live)
