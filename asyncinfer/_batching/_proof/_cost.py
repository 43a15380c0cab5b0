"""Does a model's run time follow from the shapes of its inputs?

It does unless the *data* of an input can decide how much work there is. So this follows which
values depend on that data, and checks that none reaches an operand that sets a size or a branch.
"""

from collections import ChainMap
from collections.abc import Collection, Sequence

from asyncinfer._model._proto import pb
from asyncinfer._model._walk import standard_domain, subgraphs

from ._effort import Effort, callee, check_depth, check_size, local_functions
from ._node import RULES
from ._verdict import TooMuchEffort

# The inputs from this one on decide how much work an operator does, or the size of its result.
_FIRST_SIZE_OPERAND = {
    op_type: first
    for first, op_types in enumerate(
        (
            """ConstantOfShape Range If NonZero Unique NonMaxSuppression HannWindow HammingWindow
            BlackmanWindow MelWeightMatrix""",
            """Reshape Expand Tile Resize Upsample Slice Pad Split SplitToSequence Squeeze Unsqueeze
            TopK Compress DFT STFT CenterCropPad Col2Im AffineGrid RoiAlign MaxRoiPool
            SequenceAt SequenceErase ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax
            ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare""",
            "MaxUnpool SequenceInsert",
        )
    )
    for op_type in op_types.split()
}
# The same, for operators where only one input does.
_ONLY_SIZE_OPERAND = {"OneHot": 1, "RNN": 4, "GRU": 4, "LSTM": 4}
_UNBOUNDED = {"Loop", "ImageDecoder", "TfIdfVectorizer"}
_FIRST_IR_WITH_OVERRIDES = 4


class _Unpredictable(Exception):
    pass


def cost_follows_shapes(model: pb.ModelProto, fixed: Collection[str] = ()) -> bool:
    """True only if inputs of the same shapes take about the same time, whatever they hold.

    Loops, branches on data, sizes taken from data, strings and unknown operators all make it
    False. Tree ensembles count as predictable. Inputs in `fixed` are taken to keep their values.
    Never raises.
    """
    graph = model.graph
    try:
        check_size(model)
        if not all(_is_numeric_tensor(entry.type) for entry in graph.input):
            return False
        names = {entry.name for entry in graph.input}
        if model.ir_version < _FIRST_IR_WITH_OVERRIDES:
            names -= {proto.name for proto in graph.initializer}
        _DataFlow(model).graph(graph, ChainMap({name: name not in fixed for name in names}), 0)
    except (_Unpredictable, TooMuchEffort):
        return False
    return True


def _is_numeric_tensor(kind: pb.TypeProto) -> bool:
    return kind.HasField("tensor_type") and kind.tensor_type.elem_type != pb.TensorProto.STRING


def _makes_strings(attribute: pb.AttributeProto) -> bool:
    if attribute.name == "to":
        return bool(attribute.ref_attr_name) or attribute.i == pb.TensorProto.STRING
    # The trees' `nodes_modes` and the like are strings too, but are settings and not data.
    holds_text = attribute.name in ("value_string", "value_strings", "classlabels_strings")
    holds_text |= attribute.name in ("values_strings", "cats_strings")
    return holds_text or attribute.t.data_type == pb.TensorProto.STRING


class _DataFlow:
    """`data` maps each name to whether its value depends on the data of an input."""

    def __init__(self, model: pb.ModelProto) -> None:
        self._functions = local_functions(model)
        self._effort = Effort()

    def graph(self, graph: pb.GraphProto, data: ChainMap[str, bool], depth: int) -> None:
        self._effort.spend(len(graph.initializer))
        for proto in graph.initializer:
            if proto.data_type == pb.TensorProto.STRING:
                raise _Unpredictable
            data.maps[0].setdefault(proto.name, False)
        self._nodes(graph.node, data, depth)

    def _nodes(self, nodes: Sequence[pb.NodeProto], data: ChainMap[str, bool], depth: int) -> None:
        check_depth(depth)
        for node in nodes:
            self._effort.spend(1 + (len(node.input) + len(node.output) + len(node.attribute)) // 4)
            # A name not yet seen counts as data, in case the nodes are out of order.
            inputs = [bool(name) and data.get(name, True) for name in node.input]
            if any(map(_makes_strings, node.attribute)):
                raise _Unpredictable
            if function := self._functions.get(callee(node)):
                inner = ChainMap(dict(zip(function.input, inputs, strict=False)))
                self._nodes(function.node, inner, depth + 1)
                outputs = (inner.get(name, True) for name in function.output)
                data.update(zip(node.output, outputs, strict=False))
            else:
                result = self._operator(node, inputs, data, depth)
                data.update(dict.fromkeys(node.output, result))

    def _operator(
        self, node: pb.NodeProto, inputs: list[bool], data: ChainMap[str, bool], depth: int
    ) -> bool:
        op_type = node.op_type
        rule = RULES.get((standard_domain(node.domain), op_type))
        if rule is None or op_type in _UNBOUNDED:
            raise _Unpredictable
        sizes = inputs[_FIRST_SIZE_OPERAND.get(op_type, len(inputs)) :]
        if op_type in _ONLY_SIZE_OPERAND:
            sizes = inputs[_ONLY_SIZE_OPERAND[op_type] :][:1]
        if any(sizes):
            raise _Unpredictable
        bodies = list(subgraphs(node))
        # Missing bodies come from a function's attributes, and are not followed.
        if op_type in ("If", "Scan") and len(bodies) != (2 if op_type == "If" else 1):
            raise _Unpredictable
        for body in bodies:
            self.graph(body, data.new_child({entry.name: True for entry in body.input}), depth + 1)
        if op_type in ("Shape", "Size"):
            return False
        # Random numbers and whatever comes out of a subgraph are as unknown as data.
        return any(inputs) or not rule.deterministic
