"""Respells chains of arithmetic between convolutions as operators that the engine can fuse.

The engine keeps images in a blocked layout from one convolution to the next, but must leave it for
any operator with a scalar operand. Exporters write a hard swish as four such operators and a
learned scale and shift as two, which can take a third of a mobile network's time.
"""

from __future__ import annotations

import math

from ..._model._editing import Editor, edit_graphs, is_a
from ..._model._proto import pb

_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_KEEP_SHAPE = ("BatchNormalization", "Clip", "HardSigmoid", "HardSwish", "Relu", "Sigmoid")
_MOST_CHANNELS = 1 << 14
# The blocked layout pads channels up to this, and there would turn an infinity into NaN.
_BLOCK_CHANNELS = 16
# A large shift is there to centre the data. Applied after the sum, it would cancel its digits.
_LARGEST_ABSORBED_SHIFT = 8


def fuse(model: pb.ModelProto) -> bool:
    """Edit `model` in place. Returns whether anything changed."""
    return edit_graphs(model, _respell)


def _respell(editor: Editor) -> None:
    channels: dict[str, int] = {}  # of the float32 images that come from convolutions
    for node in editor.nodes:
        if is_a(node, "Conv"):
            if len(shape := _weights(editor, node)) == 4 and 0 < shape[0] <= _MOST_CHANNELS:
                channels[node.output[0]] = shape[0]
        elif is_a(node, *_ARITHMETIC, *_KEEP_SHAPE):
            operands = node.input if node.op_type in _ARITHMETIC else node.input[:1]
            images = [name for name in operands if editor.number(name, 4) is None]
            if len(counts := {channels.get(name, 0) for name in images}) != 1 or 0 in counts:
                continue
            count = channels[node.output[0]] = counts.pop()
            if len(images) == 1 and not editor.is_replaced(node):
                _hard_swish(editor, node, images[0])
                _scale_and_shift(editor, node, images[0], count)


def _weights(editor: Editor, convolution: pb.NodeProto) -> tuple[int, ...]:
    return (editor.float_shape(convolution.input[1]) if convolution.input[1:] else None) or ()


def _other_operand(editor: Editor, node: pb.NodeProto, value: str) -> float | None:
    """The number that an Add or a Mul applies to `value`."""
    others = [name for name in node.input if name != value]
    return editor.number(others[0], 4) if len(node.input) == 2 and len(others) == 1 else None


def _hard_swish(editor: Editor, add: pb.NodeProto, image: str) -> None:
    """`x * clip(x + 3, 0, 6) / 6`, with the last two steps in either order."""
    if add.op_type != "Add" or _other_operand(editor, add, image) != 3:
        return
    clip = editor.sole_user(add, "Clip")
    if clip is None or clip.input[0] != add.output[0] or _bounds(editor, clip) != (0, 6):
        return
    chain, steps = [add, clip], set()
    while len(chain) < 4 and (node := editor.sole_user(chain[-1], "Mul", "Div")):
        value = chain[-1].output[0]
        if node.op_type == "Mul" and sorted(node.input) == sorted((value, image)):
            steps.add("gate")
        elif _takes_a_sixth(editor, node, value):
            steps.add("sixth")
        chain.append(node)
    if len(steps) == 2:
        editor.add("Mul", image, editor.add("HardSigmoid", image, alpha=1 / 6, beta=0.5))
        editor.replace(chain)


def _takes_a_sixth(editor: Editor, node: pb.NodeProto, value: str) -> bool:
    number = _other_operand(editor, node, value)
    if node.op_type == "Div":
        return node.input[0] == value and number == 6
    return math.isclose(number or 0, 1 / 6, rel_tol=1e-7)


def _bounds(editor: Editor, clip: pb.NodeProto) -> tuple[float | None, ...]:
    if editor.opset >= 11:
        return tuple(editor.number(name, 0) for name in clip.input[1:])
    settings = {attribute.name: attribute.f for attribute in clip.attribute}
    return settings.get("min"), settings.get("max")


def _scale_and_shift(editor: Editor, mul: pb.NodeProto, image: str, channels: int) -> None:
    add = editor.sole_user(mul, "Add") if mul.op_type == "Mul" else None
    if add is None or channels % _BLOCK_CHANNELS:
        return
    scale, shift = _other_operand(editor, mul, image), _other_operand(editor, add, mul.output[0])
    if scale is None or shift is None:
        return
    after = editor.sole_user(add, "Conv") if abs(shift) <= _LARGEST_ABSORBED_SHIFT else None
    if after is not None and after.input[0] == add.output[0] and _can_absorb(editor, after):
        # The engine works out the new weights as it loads.
        weights, *bias = filter(None, after.input[1:])
        sums = editor.add_on_axes("ReduceSum", weights, [1, 2, 3], keepdims=0)
        new_bias = editor.add("Mul", sums, editor.constant(shift))
        new_bias = editor.add("Add", new_bias, *bias) if bias else new_bias
        editor.add_like(after, image, editor.add("Mul", weights, editor.constant(scale)), new_bias)
        editor.replace([mul, add, after])
    else:
        # The engine folds this into the convolution before it, or runs it in the blocked layout.
        columns = [editor.constant([value] * channels) for value in (scale, shift, 0, 1)]
        editor.add("BatchNormalization", image, *columns, epsilon=0.0)
        editor.replace([mul, add])


def _can_absorb(editor: Editor, convolution: pb.NodeProto) -> bool:
    """Whether its weights are constant, and it has no padding, which would be shifted too."""
    shape = _weights(editor, convolution)
    biases = [editor.float_shape(name) for name in convolution.input[2:] if name]
    is_padded = any(
        (attribute.name == "pads" and any(attribute.ints)) or attribute.s.startswith(b"SAME")
        for attribute in convolution.attribute
    )
    is_constant = len(shape) == 4 and biases in ([], [shape[:1]])
    return is_constant and not is_padded
