"""Convolution, pooling and resampling, on tensors laid out as (batch, channels, *space)."""

from collections.abc import Iterator, Sequence

from .._node import MICROSOFT, Node, Result, rule
from .._sizes import Size, as_length, divide, has_rows, some_length
from .._values import Tensor, position, same_rows
from .._verdict import Refusal


def _windows(node: Node, kernel: Sequence[Size]) -> Iterator[tuple[Size, Size, int, int]]:
    """For each spatial axis: its length, the window's span, the stride and the total padding."""
    space = node[0].shape[2:]
    strides = node.get("strides") or [1] * len(space)
    dilations = node.get("dilations") or [1] * len(space)
    pads = node.get("pads") or [0] * 2 * len(space)
    for axis, (size, width) in enumerate(zip(space, kernel, strict=True)):
        span = (width - 1) * dilations[axis] + 1
        yield size, span, strides[axis], pads[axis] + pads[axis + len(space)]


def _slide(node: Node, channels: Size, kernel: Sequence[Size]) -> Tensor:
    x = node[0]
    x.expect_rows(0)
    lengths = (_window_count(node, *window) for window in _windows(node, kernel))
    return x.with_shape((x.shape[0], channels, *lengths))


def _window_count(node: Node, size: Size, span: Size, stride: int, padding: int) -> Size:
    """Exact where all engines agree, since a later Reshape may rely on it; else unknown."""
    mode = node.get("auto_pad", b"NOTSET")
    if mode.startswith(b"SAME"):
        if node.get("ceil_mode") or any(step != 1 for step in node.get("dilations", ())):
            return some_length()
        room = size - 1
    elif mode == b"VALID" and padding:
        return some_length()
    else:
        room = size + padding - span
    if stride == 1:
        return as_length(room + 1)
    if not isinstance(room, int) or room < 0 or (node.get("ceil_mode") and room % stride):
        return some_length()
    return some_length() if node.get("ceil_mode") and padding else room // stride + 1


@rule("Conv ConvInteger")
def convolution(node: Node) -> Result:
    return _slide(node, node[1].shape[0], node[1].shape[2:])


@rule("FusedConv", domain=MICROSOFT, rows=(0, 3))
def fused_convolution(node: Node) -> Result:
    same_rows((node[0], 0), (node.optional(3), 0))
    return convolution(node)


@rule("DeformConv", rows=(0, 2, 4))
def deformable_convolution(node: Node) -> Result:
    same_rows((node[0], 0), (node[2], 0), (node.optional(4), 0))
    return convolution(node)


@rule("QLinearConv")
def quantized_convolution(node: Node) -> Result:
    return _slide(node, node[3].shape[0], node[3].shape[2:])


@rule("ConvTranspose")
def transposed_convolution(node: Node) -> Result:
    x, weights = node[0], node[1]
    x.expect_rows(0)
    explicit = node.get("auto_pad", b"NOTSET") == b"NOTSET" and not node.get("output_shape")
    extra = node.get("output_padding") or [0] * x.rank
    lengths = [
        as_length((size - 1) * stride + span - padding + extra[axis]) if explicit else some_length()
        for axis, (size, span, stride, padding) in enumerate(_windows(node, weights.shape[2:]))
    ]
    return x.with_shape((x.shape[0], weights.shape[1] * node.get("group", 1), *lengths))


# MaxPool's second output numbers the elements of the whole batch, so it is not given.
@rule("MaxPool AveragePool LpPool")
@rule("QLinearAveragePool", domain=MICROSOFT)
def pool(node: Node) -> Result:
    if node.get("channels_last"):
        return _any_space(node[0])
    return _slide(node, node[0].shape[1], node.get("kernel_shape"))


@rule("GlobalAveragePool GlobalMaxPool GlobalLpPool")
@rule("QLinearGlobalAveragePool", domain=MICROSOFT)
def global_pool(node: Node) -> Result:
    x = node[0]
    if node.get("channels_last"):
        return _any_space(x)
    x.expect_rows(0)
    return x.with_shape((*x.shape[:2], *[1] * (x.rank - 2)))


def _any_space(x: Tensor) -> Tensor:
    x.expect_rows(0)
    return x.with_shape((x.shape[0], *(some_length() for _ in x.shape[1:])))


@rule("DepthToSpace SpaceToDepth")
def move_blocks(node: Node) -> Result:
    x, block = node[0], node.get("blocksize")
    x.expect_rows(0)
    batch, channels, height, width = x.shape
    if node.op_type == "DepthToSpace":
        sizes = [divide(channels, block**2), height * block, width * block]
    else:
        sizes = [channels * block**2, divide(height, block), divide(width, block)]
    return x.with_shape((batch, *(some_length() if size is None else size for size in sizes)))


@rule("GridSample", rows=(0, 1))
def grid_sample(node: Node) -> Result:
    x, grid = node[0], node[1]
    same_rows((x, 0), (grid, 0))
    return x.with_shape((*x.shape[:2], *grid.shape[1:-1]))


@rule("AffineGrid", counts=(1,))
def affine_grid(node: Node) -> Result:
    theta, (batch, _, *space) = node[0], node.required_sizes(1)
    theta.expect_rows(0)
    if batch != theta.shape[0] or any(map(has_rows, space)):
        raise Refusal("makes a grid for a different number of rows")
    return theta.with_shape((batch, *map(as_length, space), len(space)))


@rule("Resize Upsample", counts=(3,))
def resize(node: Node) -> Result:
    x = node[0]
    axes = [position(axis, x.rank) for axis in node.get("axes") or range(x.rank)]
    scales = node.sizes(1 if node.op_type == "Upsample" or node.opset < 11 else 2, "scales")
    stretches = node.get("keep_aspect_ratio_policy", b"stretch") == b"stretch"
    crops = node.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    if x.axis is not None:
        _check_sampling(node, x)
    for axis, setting in zip(axes, scales or node.required_sizes(3), strict=True):
        size = x.shape[axis]
        if not scales and axis != x.axis and has_rows(setting):
            raise Refusal("resizes an axis to the number of rows")
        if crops or not stretches:
            x = x.with_size(axis, some_length())
        elif setting != (1 if scales else size):
            x = x.with_size(axis, _scaled(size, setting) if scales else as_length(setting))
    return x.data()


def _scaled(size: Size, scale: Size | float) -> Size:
    if isinstance(scale, float) and scale.is_integer():
        return size * int(scale)
    return some_length()


def _check_sampling(node: Node, x: Tensor) -> None:
    """Even at a scale of 1, an output row may be read from its neighbours."""
    nearest = node.get("mode", b"nearest") == b"nearest"
    # Below four axes, ONNX Runtime interpolates along the first too. The neighbour's weight is 0,
    # but 0 times its infinity or NaN is not.
    if not nearest and (x.rank < 4 or x.axis != 0):
        raise Refusal("interpolates along the batch axis")
    shifted = node.get("coordinate_transformation_mode") == b"tf_half_pixel_for_nn"
    if shifted and not (nearest and node.get("nearest_mode") == b"floor"):
        raise Refusal("samples between the rows")
