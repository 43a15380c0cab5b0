"""Matrix products."""

from .. import _sizes
from .._node import ANY, MICROSOFT, Node, Result, rule
from .._sizes import Size, has_rows
from .._values import Tensor, broadcast, broadcast_shapes, common_outer, tensor
from .._verdict import Refusal

_SUMS_ROWS = "sums over the batch axis"


def _multiply(a: Tensor, b: Tensor) -> Tensor:
    if has_rows(a.shape[-1]) or has_rows(b.shape[-2:][0]):
        raise Refusal(_SUMS_ROWS)
    stack = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    columns = b.shape[-1:] if b.rank > 1 else ()
    return tensor((*stack, *a.shape[-2:-1], *columns), common_outer([a, b]))


def _transposed(x: Tensor, flag: int | None) -> Tensor:
    return x.with_shape((*x.shape[:-2], *x.shape[-2:][::-1])) if flag else x


@rule("MatMul", rows=(0, 1))
@rule("FusedMatMul", domain=MICROSOFT, rows=(0, 1))
def matmul(node: Node) -> Result:
    if node.get("transBatchA") or node.get("transBatchB"):
        raise Refusal("transposes its batch axes")
    return _gemm(node, node[0], node[1], None)


@rule("Gemm", rows=(0, 1, 2))
@rule("FusedGemm", domain=MICROSOFT, rows=(0, 1, 2))
def gemm(node: Node) -> Result:
    return _gemm(node, node[0], node[1], node.optional(2))


def _gemm(node: Node, a: Tensor, b: Tensor, bias: Tensor | None) -> Tensor:
    result = _multiply(_transposed(a, node.get("transA")), _transposed(b, node.get("transB")))
    if bias is not None and broadcast(result, bias).axis != result.axis:
        raise Refusal("adds rows to a product that has none")
    return result


def _check_scales(node: Node, *, left: tuple[int, ...], right: tuple[int, ...], b: Tensor) -> None:
    """Scales and zero points may go by row of `a` or column of `b`, but not along the batch."""
    for indices, operand in ((left, node[0]), (right, b)):
        for scale in filter(None, map(node.optional, indices)):
            if not scale.single and (operand.axis is not None or scale.rank > 1):
                raise Refusal("has a quantisation scale for each of a fixed number of rows")


@rule("MatMulInteger", rows=(0, 1))
def integer_matmul(node: Node) -> Result:
    _check_scales(node, left=(2,), right=(3,), b=node[1])
    return _multiply(node[0], node[1])


@rule("MatMulIntegerToFloat", domain=MICROSOFT)
def integer_matmul_to_float(node: Node) -> Result:
    _check_scales(node, left=(2, 4), right=(3, 5), b=node[1])
    return _multiply(node[0], node[1])


@rule("QLinearMatMul", rows=(0, 3))
def quantized_matmul(node: Node) -> Result:
    _check_scales(node, left=(1, 2, 6, 7), right=(4, 5), b=node[3])
    return _multiply(node[0], node[3])


@rule("QGemm", domain=MICROSOFT)
def quantized_gemm(node: Node) -> Result:
    _check_scales(node, left=(1, 2, 7, 8), right=(4, 5), b=node[3])
    return _gemm(node, node[0], node[3], node.optional(6))


@rule("MatMulNBits MatMulBnb4", domain=MICROSOFT)
def packed_matmul(node: Node) -> Result:
    if not node.get("transB", 1):
        raise Refusal("is in a training layout")
    return node[0].with_size(-1, node.get("N"))


@rule("Einsum", rows=ANY)
def einsum(node: Node) -> Result:
    left, arrow, right = node.get("equation").decode().replace(" ", "").partition("->")
    operands = node.tensors()
    lengths: dict[str | int, Size] = {}
    for term, operand in zip(left.split(","), operands, strict=True):
        labels = _labels(term, operand.rank - len(term.replace("...", "")))
        if operand.axis is not None and labels.count(labels[operand.axis]) > 1:
            raise Refusal("takes a diagonal along the batch axis")
        for label, size in zip(labels, operand.shape, strict=True):
            lengths[label] = _sizes.broadcast(lengths.get(label, 1), size)
    if not arrow:
        letters = (label for label in lengths if isinstance(label, str))
        right = "..." + "".join(sorted(label for label in letters if left.count(label) == 1))
    kept = _labels(right, sum(isinstance(label, int) for label in lengths))
    if any(has_rows(size) and label not in kept for label, size in lengths.items()):
        raise Refusal(_SUMS_ROWS)
    return tensor((lengths[label] for label in kept), common_outer(operands))


def _labels(term: str, elided: int) -> list[str | int]:
    """A label for each axis. Those under the ellipsis are numbered from the right."""
    head, ellipsis, tail = term.partition("...")
    return [*head, *(range(-elided, 0) if ellipsis else ()), *tail]
