"""Turns one-dimensional convolutions so that they run over all of a batch's rows at once.

The engine convolves one row at a time, and reads all the weights for each. A streaming model gives
it only a few positions to use them on. Here the batch becomes one image, with a row in each column,
under a kernel that is one column wide. That is up to three times as quick for many short rows, and
slower for few or long ones.
"""

from __future__ import annotations

import numpy as np

from ..._model._editing import Editor, edit_graphs, is_a
from ..._model._proto import pb
from ._mirrored import convolve_mirrored

_ACTIVATIONS = ("LeakyRelu", "Relu", "Sigmoid", "Tanh")
_MANY_CHANNELS = 32


def put_rows_last(model: pb.ModelProto) -> bool:
    """Edit `model` in place. Returns whether anything changed."""
    return edit_graphs(model, _turn_chains)


def _turn_chains(editor: Editor) -> None:
    for first in editor.nodes:
        if editor.is_replaced(first) or not _is_one_dimensional(editor, first):
            continue
        chain = [first]
        while (node := editor.sole_user(chain[-1], "Conv", *_ACTIVATIONS)) is not None:
            if chain[-1].output[0] in node.input[1:]:
                break
            if node.op_type == "Conv" and not _is_one_dimensional(editor, node):
                break
            chain.append(node)
        turned = editor.add("Transpose", first.input[0], perm=[1, 2, 0])
        image = editor.add_on_axes("Unsqueeze", turned, [0])
        for node in chain:
            is_convolution = node.op_type == "Conv"
            image = (
                _convolve(editor, node, image) if is_convolution else editor.add_like(node, image)
            )
        editor.add("Transpose", editor.add_on_axes("Squeeze", image, [0]), perm=[2, 0, 1])
        editor.replace(chain)


def _is_one_dimensional(editor: Editor, node: pb.NodeProto) -> bool:
    is_convolution = is_a(node, "Conv") and len(node.input) > 1
    return is_convolution and len(editor.float_shape(node.input[1]) or ()) == 3


def _convolve(editor: Editor, node: pb.NodeProto, image: str) -> str:
    if (result := convolve_mirrored(editor, node, image)) is not None:
        return result
    settings = {}
    for attribute in node.attribute:
        if attribute.name == "pads":
            settings["pads"] = [size for pad in attribute.ints for size in (pad, 0)]
        elif attribute.ints:  # the kernel's shape, its strides or its dilations
            settings[attribute.name] = [*attribute.ints, 1]
    weights = editor.add_on_axes("Unsqueeze", node.input[1], [3])
    channels = (editor.float_shape(node.input[1]) or ())[1]
    is_grouped = any(attribute.name == "group" and attribute.i > 1 for attribute in node.attribute)
    if channels > _MANY_CHANNELS and channels % 4 and not is_grouped and editor.opset >= 11:
        # The engine's quickest kernel takes channels in fours. A spectrum has one too many.
        zeros = editor.constant([0, 0, 0, 0, 0, -channels % 4, 0, 0], np.int64)
        image, weights = editor.add("Pad", image, zeros), editor.add("Pad", weights, zeros)
    return editor.add_like(node, image, weights, *node.input[2:], **settings)
