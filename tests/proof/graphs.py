"""Random graphs. They are built with no regard for the rows, so many of them couple rows."""

import contextlib
import math

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

OPSETS = (11, 13, 18, 21)


class Builder:
    """Adds random nodes, keeping those that run on a sample of `rows` rows.

    Sizes are small and often equal, so a size baked in from the sample fits by accident, as it
    does in a traced export.
    """

    def __init__(self, rng):
        self.rng = rng
        self.opset = rng.choice(OPSETS)
        self.length, rows = rng.choice((1, 2, 3)), rng.choice((1, 2, 3))
        self.nodes, self.inputs, self.samples = [], [], {}
        for name in ("a", "b")[: rng.randint(1, 2)]:
            dims = [rng.choice((1, 2, 3, 4, "S")) for _ in range(rng.randint(0, 3))]
            dims.insert(rng.choice((0, 0, rng.randint(0, len(dims)))), "N")
            self.inputs.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, dims))
            sizes = [{"N": rows, "S": self.length}.get(size, size) for size in dims]
            self.samples[name] = np.ones(sizes, np.float32)
        self.values = list(self.samples)

    def grow(self):
        x = self.rng.choice([*self.values, *self.values[-1:] * 4])
        kept = len(self.nodes)
        with contextlib.suppress(Exception), np.errstate(all="ignore"):
            result = self.rng.choice(STEPS)(self, x)
            if 0 < self.samples[result].size < 2000 and self.samples[result].ndim < 6:
                self.values.append(result)
                return
        del self.nodes[kept:]

    def model(self):
        if len(self.values) == len(self.inputs):
            self.values.append(self.op("Neg", "a"))
        outputs = [onnx.ValueInfoProto(name=self.values[-1])]
        graph = helper.make_graph(self.nodes, "random", self.inputs, outputs)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def op(self, op_type, *inputs, outputs=1, **attributes):
        inputs = [item if isinstance(item, str) else self.constant(item) for item in inputs]
        names = [f"v{len(self.nodes)}_{index}" for index in range(outputs)]
        node = helper.make_node(op_type, inputs, names, **attributes)
        feed = {name: self.samples[name] for name in inputs if name}
        results = ReferenceEvaluator(node, opsets={"": self.opset}).run(None, feed)
        self.samples.update(zip(names, map(np.asarray, results), strict=True))
        self.nodes.append(node)
        return self.rng.choice(names)

    def constant(self, value):
        name = f"c{len(self.nodes)}"
        self.samples[name] = value = np.asarray(value)
        node = helper.make_node("Constant", [], [name], value=numpy_helper.from_array(value))
        self.nodes.append(node)
        return name

    def with_axes(self, op_type, x, axes, since, **attributes):
        if self.opset >= since:
            return self.op(op_type, x, axes, **attributes)
        return self.op(op_type, x, axes=axes, **attributes)

    def weights(self, *shape):
        values = [self.rng.uniform(-1, 1) for _ in range(math.prod(shape))]
        return np.array(values, np.float32).reshape(shape)

    def shape(self, x):
        return self.samples[x].shape

    def axis(self, x):
        return self.rng.randrange(-len(self.shape(x)), len(self.shape(x)))

    def other(self):
        return self.rng.choice(self.values)

    def size(self, x, axis):
        """One size of `x` as a vector: usually read at run time, sometimes baked in."""
        if self.rng.random() < 0.2:
            return self.constant([self.shape(x)[axis]])
        return self.op("Gather", self.op("Shape", x), [axis])

    def any_size(self):
        x = self.other()
        return self.size(x, self.axis(x))

    def vector(self, entries):
        return self.op("Concat", *entries, axis=0)


def unary(b, x):
    return b.op(b.rng.choice(("Tanh", "Neg", "Sigmoid")), x)


def binary(b, x):
    shape = [b.rng.choice((1, size)) for size in b.shape(x)][b.rng.randint(0, 2) :]
    return b.op(
        b.rng.choice(("Add", "Mul", "Max")), x, b.rng.choice((b.other(), b.weights(*shape)))
    )


def along_axis(b, x):
    if b.rng.random() < 0.3:
        return b.op("CumSum", x, b.axis(x))
    return b.op(b.rng.choice(("Softmax", "LogSoftmax")), x, axis=b.axis(x))


def reduce(b, x):
    op_type, since = b.rng.choice((("ReduceSum", 13), ("ReduceMax", 18), ("ReduceMean", 18)))
    return b.with_axes(op_type, x, [b.axis(x)], since, keepdims=b.rng.randint(0, 1))


def transpose(b, x):
    return b.op("Transpose", x, perm=b.rng.sample(range(len(b.shape(x))), len(b.shape(x))))


def squeeze(b, x):
    if b.rng.random() < 0.2:
        return b.op("Squeeze", x)
    return b.with_axes(b.rng.choice(("Squeeze", "Unsqueeze")), x, [b.axis(x)], 13)


def flatten(b, x):
    return b.op("Flatten", x, axis=b.axis(x))


def regrouped_sizes(b, x):
    sizes = [b.size(x, axis) for axis in range(len(b.shape(x)))]
    if b.rng.random() < 0.25:
        b.rng.shuffle(sizes)
    if len(sizes) > 1 and b.rng.random() < 0.6:
        at = b.rng.randrange(len(sizes) - 1)
        sizes[at : at + 2] = [b.op("Mul", *sizes[at : at + 2])]
    if b.rng.random() < 0.3:
        sizes.insert(b.rng.randint(0, len(sizes)), [b.rng.choice((1, 2))])
    for special in (0, -1, -1)[b.rng.randint(0, 4) :][:2]:
        sizes[b.rng.randrange(len(sizes))] = [special]
    return b.vector(sizes)


def reshape(b, x):
    return b.op("Reshape", x, regrouped_sizes(b, b.rng.choice((x, x, b.other()))))


def fold_and_unfold(b, x):
    folded = b.op("Reshape", x, regrouped_sizes(b, x))
    worked = b.rng.choice((unary, along_axis, binary, transpose))(b, folded)
    return b.op("Reshape", worked, b.op("Shape", x))


def expand(b, x):
    rank = len(b.shape(x)) + b.rng.randint(0, 1)
    sizes = b.vector([b.any_size() if b.rng.random() < 0.4 else [1] for _ in range(rank)])
    if b.rng.random() < 0.3:
        return b.op("Add", x, b.op("ConstantOfShape", sizes))
    return b.op(b.rng.choice(("Expand", "Tile")), x, sizes)


def concat(b, x):
    return b.op("Concat", x, b.rng.choice((x, b.other())), axis=b.axis(x))


def split(b, x):
    count = {"num_outputs": 2} if b.opset >= 18 else {}
    return b.op("Split", x, axis=b.axis(x), outputs=2, **count)


def slice_(b, x):
    end = b.any_size() if b.rng.random() < 0.3 else [b.rng.choice((1, 2, -1, 2**62, -(2**62)))]
    start, step = b.rng.choice((0, 0, 1, -1)), b.rng.choice((1, 1, 2, -1))
    return b.op("Slice", x, [start], end, [b.axis(x)], [step])


def gather(b, x):
    if b.rng.random() < 0.4:
        return b.op("Gather", x, b.rng.choice((0, -1, [0], [[0, -1]])), axis=b.axis(x))
    indices = b.op("Cast", b.op("Greater", b.other(), np.float32(0.123)), to=onnx.TensorProto.INT64)
    data = b.rng.choice((x, b.weights(2, 3)))
    op_type = b.rng.choice(("Gather", "GatherElements"))
    return b.op(op_type, data, indices, axis=b.rng.randint(0, 1))


def pad(b, x):
    pads = [b.rng.choice((0, 0, 0, 1)) for _ in b.shape(x) * 2]
    return b.op("Pad", x, pads, mode=b.rng.choice(("constant", "edge")))


def matmul(b, x):
    if b.rng.random() < 0.5:
        return b.op("MatMul", x, b.weights(b.shape(x)[-1], 2))
    return b.op("MatMul", x, b.rng.choice((b.other(), transpose(b, x))))


def einsum(b, x):
    y = b.other()
    terms = ["".join(b.rng.sample("ijklm", len(b.shape(item)))) for item in (x, y)]
    kept = [label for label in sorted(set("".join(terms))) if b.rng.random() < 0.7]
    return b.op("Einsum", x, y, equation=f"{terms[0]},{terms[1]}->{''.join(kept)}")


def convolve(b, x):
    space = len(b.shape(x)) - 2
    window = {"strides": [b.rng.randint(1, 2)] * space, "pads": [b.rng.randint(0, 1)] * 2 * space}
    return b.op("Conv", x, b.weights(2, b.shape(x)[1], *[2] * space), **window)


def resize(b, x):
    scales = np.array([b.rng.choice((1, 1, 2)) for _ in b.shape(x)], np.float32)
    return b.op("Resize", x, np.zeros(0, np.float32), scales)


def size_as_data(b, x):
    size = b.any_size()
    if b.rng.random() < 0.5:
        size = b.op("Range", 0, b.op("Gather", size, 0), 1)
    return b.op("Add", x, b.op("Cast", size, to=onnx.TensorProto.FLOAT))


STEPS = (
    *(unary, binary, binary, along_axis, reduce, transpose, squeeze, flatten, reshape, reshape),
    *(fold_and_unfold, fold_and_unfold, expand, concat, split, slice_, gather, pad, matmul, einsum),
    *(convolve, resize, size_as_data),
)


def random_model(rng):
    """A model, and the length of its other dynamic axes that it was built for."""
    builder = Builder(rng)
    for _ in range(rng.randint(1, 7)):
        builder.grow()
    return builder.model(), builder.length


def mutate(model, rng, kinds=range(8)):
    """Changes one thing at random, valid or not."""
    node = rng.choice(model.graph.node)
    numbers = (0, 1, -1, 2, -2, 3, 70, 2**31, 2**62, -(2**63))
    names = ["", "missing", *(name for each in model.graph.node for name in each.output)]
    kind = rng.choice(kinds)
    if kind == 0:
        node.op_type = rng.choice(onnx.defs.get_all_schemas()).name
    elif kind == 1 and node.input:
        node.input[rng.randrange(len(node.input))] = rng.choice(names)
    elif kind == 2:
        node.input.append(rng.choice(names))
    elif kind == 3:
        node.ClearField(rng.choice(("input", "output", "attribute")))
    elif kind == 4:
        model.opset_import[0].version = rng.randint(0, 31)
    elif kind > 4 and node.attribute:
        attribute = rng.choice(node.attribute)
        value = [rng.choice(numbers) for _ in range(rng.randint(1, 3))]
        if attribute.HasField("t") and kind < 7:
            value = numpy_helper.from_array(np.array(rng.choice((value, value[0]))))
        else:
            value = rng.choice((value, value[0], value[0], 0.5, "text"))
        attribute.CopyFrom(helper.make_attribute(attribute.name, value))
