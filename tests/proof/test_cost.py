"""Whether run time follows from the shapes of the inputs."""

import pytest

from asyncinfer._batching._proof import cost_follows_shapes

from .checks import model_of

BRANCHES = "<then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = %s }>"
ON_SHAPE = "s = Size(x) c = Cast<to=9>(s) y = If(c) " + BRANCHES
GROW = '<domain: "local", opset_import: ["" : 21]> Grow (a, s) => (b) { b = Expand(a, s) }'


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Softmax<axis=0>(x)", True),
        ("y = Gather(x, n)", True),
        ("s = Shape(x) y = ConstantOfShape(s)", True),
        ("s = Shape(x) y = local.Grow(x, s)", True),
        (ON_SHAPE % "Abs(x)", True),
        (ON_SHAPE % "Tile(x, n)", False),
        ("c = Cast<to=9>(n) y = If(c) " + BRANCHES % "Abs(x)", False),
        ("y = local.Grow(x, n)", False),
        ("m = Abs(n) y = ConstantOfShape(m)", False),
        ('y = Resize(x, "", "", n)', False),
        ("y = NonZero(x)", False),
        ("y = Cast<to=8>(x)", False),
        ("y = local.Mystery(x)", False),
        ('s = Size(x) y = Loop(s, "", x) <body = b (i, c, v) => (c, w) { w = Neg(v) }>', False),
    ],
)
def test_cost(body, expected):
    model = model_of("float[N] x, int64[1] n", body, functions=GROW)
    assert cost_follows_shapes(model) == expected


def test_string_inputs():
    assert not cost_follows_shapes(model_of("string[N] x", "y = Identity(x)"))
