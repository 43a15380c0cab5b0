"""Recurrent layers and fused attention, whose several inputs each have a batch axis."""

from .._node import MICROSOFT, Node, Result, rule
from .._sizes import Size, as_length, divide, some_length
from .._values import Shape, Tensor, same_rows
from .._verdict import Refusal


@rule("RNN GRU LSTM", rows=(0, 4, 5, 6))
def recurrent(node: Node) -> Result:
    x, batch_first = node[0], node.get("layout", 0)
    axis = 0 if batch_first else 1
    if x.axis == 1 - axis:
        raise Refusal("steps through the batch axis as time")
    same_rows((x, axis), (node.optional(4), 0), (node.optional(5), axis), (node.optional(6), axis))
    batch, steps = x.shape[axis], x.shape[1 - axis]
    directions = 2 if node.get("direction") == b"bidirectional" else 1
    hidden = node[2].shape[2]
    output: Shape
    state: Shape
    if batch_first:
        output, state = (batch, steps, directions, hidden), (batch, directions, hidden)
    else:
        output, state = (steps, directions, batch, hidden), (directions, batch, hidden)
    return [x.with_shape(output), x.with_shape(state), x.with_shape(state)]


def _batch_first(node: Node, *indices: int) -> None:
    same_rows(*((node.optional(index), 0) for index in indices))


def _check_bias(query: Tensor, bias: Tensor | None) -> None:
    """A mask or bias broadcasts to (batch, heads, queries, keys)."""
    if bias is None or (bias.shared and (bias.rank < 4 or bias.shape[0] == 1)):
        return
    same_rows((query, 0), (bias, 0))
    if bias.rank != 4:
        raise Refusal("lines up the batch axis of its mask with heads or positions")


def _per_head(x: Tensor, heads: int | None) -> tuple[Size, Size, Size]:
    """Heads, positions and head size, whether or not the heads have an axis of their own."""
    if x.rank == 4:
        return x.shape[1], x.shape[2], x.shape[3]
    _, positions, width = x.shape
    if not heads:
        raise Refusal("does not say how many heads it has")
    return heads, positions, divide(width, heads) or some_length()


def _cache(x: Tensor, heads: int | None, past: Tensor | None) -> Tensor:
    count, positions, width = _per_head(x, heads)
    total = as_length(positions + (past.shape[2] if past else 0))
    return x.with_shape((x.shape[0], count, total, width))


@rule("Attention", rows=range(7))
def attention(node: Node) -> Result:
    query, key, value = node[0], node[1], node[2]
    _batch_first(node, 0, 1, 2, 4, 5, 6)
    _check_bias(query, node.optional(3))
    heads, queries, _ = _per_head(query, node.get("q_num_heads"))
    keys = _cache(key, node.get("kv_num_heads"), node.optional(4))
    values = _cache(value, node.get("kv_num_heads"), node.optional(5))
    output = query.with_size(-1, values.shape[3] * (1 if query.rank == 4 else heads))
    return [output, keys, values, query.with_shape((query.shape[0], heads, queries, keys.shape[2]))]


@rule("RotaryEmbedding", rows=range(4))
def rotary_embedding(node: Node) -> Result:
    if node.optional(3) is None:
        _batch_first(node, 0, 1, 2)
    elif node[1].shared and node[2].shared:
        _batch_first(node, 0, 3)
    else:
        raise Refusal("looks up positions along the batch axis")
    return node[0].data()


@rule("RotaryEmbedding", domain=MICROSOFT, rows=(0, 1))
def contrib_rotary_embedding(node: Node) -> Result:
    x, positions = node[0], node[1]
    x.expect_rows(0)
    # One number is an offset for all rows; a matrix has a position for each token.
    if not (positions.shared and positions.rank < 2):
        _batch_first(node, 0, 1)
        positions.along(1)
    if node.get("is_packed_batching"):
        raise Refusal("takes packed sequences")
    return x.data()


@rule("Attention", domain=MICROSOFT, rows=(0, 3, 4, 5))
def contrib_attention(node: Node) -> Result:
    x, past, heads = node[0], node.optional(4), node.get("num_heads")
    if node.get("past_present_share_buffer"):
        raise Refusal("writes its cache in place")
    same_rows((x, 0), (node.optional(3), 0), (past, 1))
    _check_bias(x, node.optional(5))
    widths = node.get("qkv_hidden_sizes")
    output = x.with_size(2, widths[2] if widths else divide(node[1].shape[1], 3) or some_length())
    return [output, x.with_shape((2, x.shape[0], heads, *_two_lengths()))]


def _two_lengths() -> tuple[Size, Size]:
    return some_length(), some_length()


@rule("MultiHeadAttention", domain=MICROSOFT, rows=(0, 1, 2, 4, 5, 6, 7))
def multi_head_attention(node: Node) -> Result:
    query, value, heads = node[0], node.optional(2), node.get("num_heads")
    if value is None or query.rank != 3 or any(node.inputs[8:]):
        raise Refusal("takes packed inputs or writes its cache in place")
    _batch_first(node, 0, 1, 2, 4, 6, 7)
    _check_bias(query, node.optional(5))
    output = query.with_size(2, _per_head(value, heads)[2] * heads)
    caches = (query.with_shape((query.shape[0], heads, *_two_lengths())) for _ in range(2))
    return [output, *caches]


@rule("EmbedLayerNormalization", domain=MICROSOFT, rows=(0, 1, 7, 8))
def embed_layer_normalization(node: Node) -> Result:
    ids, positions = node[0], node.optional(8)
    _batch_first(node, 0, 1, 7)
    if positions is not None and positions.shape[0] != 1:
        _batch_first(node, 0, 8)
    embedded = ids.with_shape((*ids.shape, node[2].shape[1]))
    return [embedded, ids.with_shape(ids.shape[:1]), embedded]
