import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncinfer._errors import InvalidModelError
from asyncinfer._model._model import Model
from tests.model.helpers import WEIGHT, X, close, full, model, names, run, save_external
from tests.models import minilm, parse, silero, tokens

V = np.float32([1, -2, 3])
TWO_OUTPUTS = """first (float[n] x) => (float[n] a, float[n] y, float[n] b) {
    a = Abs(x) y = Neg(x) b = Relu(x) }"""
ADD = "second (float[m] p, float[m] x) => (float[m] y) { y = Add(p, x) }"


def join(first, second, *args, **options):
    before = first.to_proto(), second.to_proto()
    joined = first.join(second, *args, **options)
    assert (first.to_proto(), second.to_proto()) == before
    onnx.checker.check_model(joined.to_proto(), full_check=True)
    return joined


def test_names_are_kept_unless_they_clash():
    joined = join(model(TWO_OUTPUTS), model(ADD), {"y": "p"})
    assert (names(joined.inputs), names(joined.outputs)) == (["x", "x_2"], ["y"])
    assert [node.op_type for node in joined.to_proto().graph.node] == ["Neg", "Add"]
    close(run(joined, x=V, x_2=V * 3)["y"], V * 2)


def test_keep_outputs_and_prefix():
    joined = join(model(TWO_OUTPUTS), model(ADD), {"y": "p"}, keep_outputs=True, prefix="s/")
    assert (names(joined.inputs), names(joined.outputs)) == (["x", "s/x"], ["a", "b", "s/y"])
    close(run(joined, **{"x": V, "s/x": V})["a"], abs(V))


@pytest.mark.parametrize(
    ("links", "expected"), [({"y": ["p", "x"]}, -2 * V), ({"a": "p", "x": "x"}, abs(V) + V)]
)
def test_one_value_feeds_several_inputs_and_an_input_can_be_shared(links, expected):
    close(run(join(model(TWO_OUTPUTS), model(ADD), links), x=V)["y"], expected)


def test_default_links():
    by_name = model("g (float[n] b, float[n] a) => (float[n] z) { z = Sub(a, b) }")
    close(run(join(model(TWO_OUTPUTS), by_name), x=V)["z"], np.float32([0, 2, 0]))
    with pytest.raises(InvalidModelError, match="give links"):
        model(TWO_OUTPUTS).join(model(ADD))


@pytest.mark.parametrize(
    ("takes", "links", "words"),
    [
        ("float[2, 3] p", {"Y": "p"}, "no output 'Y'; did you mean 'y'"),
        ("float[2, 3] p", {"y": "other"}, "no input 'other'"),
        ("float[2, 3] p", {"y": "p", "x": "p"}, "linked twice"),
        ("double[2, 3] p", {"y": "p"}, r"'y' is float32\[2, 3\], but 'p' must be float64\[2, 3\]"),
        ("float[2, 4] p", {"y": "p"}, "must be"),
        ("float[2] p", {"y": "p"}, "must be"),
        ("float[k, k] p", {"y": "p"}, "with k = 2"),
        ("seq(float[2, 3]) p", {"y": "p"}, "must be sequence"),
    ],
)
def test_links_are_checked(takes, links, words):
    first = model("g (float[2, 3] x) => (float[2, 3] y) { y = Neg(x) }")
    with pytest.raises(InvalidModelError, match=words):
        first.join(model(f"g ({takes}) => (float[] q) {{ q = Identity(p) }}"), links)


def test_dimensions_are_one_only_where_a_link_says_so():
    first = model("g (float[n, k] x) => (float[n, k] y) { y = Neg(x) }")
    second = model("""g (float[rows, c] p, float[n, c] extra) => (float[rows, n] q) {
        t = Transpose(extra) q = MatMul(p, t) }""")
    joined = join(first, second, {"y": "p"})
    assert [f.shape for f in joined.inputs] == [("n", "k"), ("n_2", "k")]
    assert joined.outputs[0].shape == ("n", "n_2")
    close(run(joined, x=X, extra=WEIGHT)["q"], -X @ WEIGHT.T)


@pytest.mark.parametrize("kind", ["float[n]", "seq(float[n])"])
def test_inputs_that_are_returned_as_they_are(kind):
    through = model(f"g ({kind} x) => ({kind} x) {{}}", 11)
    joined = join(through, through)
    assert names(joined.outputs) == ["x_2"]
    close(np.ravel(run(joined, x=[V] if "seq" in kind else V)["x_2"]), V)


def test_overridable_inputs_stay_so_unless_linked():
    shifted = model("g (float[3] x, float[3] b = {1, 1, 1}) => (float[3] y) { y = Add(x, b) }")
    joined = join(shifted, shifted, {"y": "x"})
    assert names(joined.overridable_inputs) == ["b", "b_2"]
    close(run(joined, x=V, b_2=V)["y"], 2 * V + 1)
    close(run(join(shifted, shifted, {"y": "b"}), x=V, x_2=V)["y"], 2 * V + 1)


def test_old_initializers_do_not_become_overridable():
    old = parse("g (float[3] x, float[3] b = {1, 1, 1}) => (float[3] y) { y = Add(x, b) }", 8)
    old.ir_version = 3
    joined = join(Model.load(old), model("g (float[3] x) => (float[3] y) { y = Neg(x) }"))
    assert (joined.overridable_inputs, joined.ir_version) == ((), 10)
    close(run(joined, x=V)["y"], -V - 1)


def with_functions(op):
    return full(f"""<ir_version: 10, opset_import: ["" : 21, "local" : 1],
                     metadata_props: ["op" : "{op}", "same" : "yes"]>
        g (float[n] x) => (float[n] y) {{ [call] y = local.Outer(x) }}
        <domain: "local", opset_import: ["local" : 1]> Outer (a) => (b) {{ b = local.Inner(a) }}
        <domain: "local", opset_import: ["" : 21]> Inner (a) => (b) {{ b = {op}(a) }}""")


def test_functions_of_one_name_keep_their_own_bodies():
    joined = join(with_functions("Neg"), with_functions("Relu"))
    close(run(joined, x=V)["y"], np.float32([0, 2, 0]))
    assert joined.metadata == {"op": "Neg", "same": "yes", "op_2": "Relu"}
    assert len(join(with_functions("Neg"), with_functions("Neg")).to_proto().functions) == 2


def test_external_weights_of_one_file_name(tmp_path):
    first = Model.load(save_external(tmp_path / "a"))
    second = Model.load(save_external(tmp_path / "b", WEIGHT.T.copy()))
    join(first, second).join(first).save(tmp_path / "joined.onnx")
    close(run(tmp_path / "joined.onnx", x=X)["y"], X @ WEIGHT @ WEIGHT.T @ WEIGHT)


def test_silero_joined_to_itself_takes_two_steps():
    vad = Model.load(silero())
    joined = vad.join(vad, {"stateN": "state", "sr": "sr"}, keep_outputs=True)
    audio = np.random.default_rng(0).normal(size=(2, 1, 576)).astype(np.float32)
    start = {"input": audio[0], "state": np.zeros((2, 1, 128), np.float32), "sr": np.array(16000)}
    one = run(vad, **start)
    two = run(vad, **start | {"input": audio[1], "state": one["stateN"]})
    both = run(joined, **start, input_2=audio[1])
    close(both["output"], one["output"])
    close(both["output_2"], two["output"])
    close(both["stateN"], two["stateN"])


@pytest.mark.parametrize("file", ["onnx/model.onnx", "onnx/model_quantized.onnx"])
def test_minilm_survives_conversion_to_a_new_opset(file):
    head = model("g (float[b, s, 384] h) => (float[b, s, 384] y) { y = Neg(h) }")
    inputs = tokens(np.random.default_rng(0), 9, rows=2)
    joined = Model.load(minilm(file)).join(head)
    close(run(joined, **inputs)["y"], -run(minilm(file), **inputs)["last_hidden_state"])


STEPS = [
    "{o} = Add({a}, {b})",
    "{o} = Mul({a}, w)",
    "{o} = Tanh({a})",
    "{o} = Softmax({a})",
    "{o} = Softmax<axis = 1>({a})",
    '{o} = Clip({a}, "", w)',
    "{o} = local.F({a})",
    "{o}_2 = ReduceMax<axes = [1]>({a}) {o} = Sub({b}, {o}_2)",
    "{o} = ai.onnx.ml.Binarizer<threshold = 0.123>({a})",
    "{o} = If(flag) <then_branch = g () => (float[n, 2, 3] i) {{ i = Softmax({a}) }},"
    " else_branch = g () => (float[n, 2, 3] i) {{ i = Sub({a}, {b}) }}>",
    '{o} = Loop(two, "", {a}) <body = g (int64 i, bool go, float[n, 2, 3] v)'
    " => (bool on, float[n, 2, 3] next) {{ on = Identity(go) next = Add(v, {b}) }}>",
]


@st.composite
def models(draw):
    """Small models that draw all their names from one small pool."""
    pool = draw(st.permutations(["a", "b", "c", "d", "e", "f"]))
    inputs = pool[: draw(st.integers(1, 2))]
    values, body, opset = [*inputs], [], draw(st.sampled_from([11, 12, 13, 17, 18, 21]))
    steps = [step for step in STEPS if opset < 18 or "ReduceMax" not in step]
    for name in pool[len(inputs) :][: draw(st.integers(1, 4))]:
        a, b = draw(st.sampled_from(values)), draw(st.sampled_from(values))
        body.append(draw(st.sampled_from(steps)).format(o=name, a=a, b=b))
        values.append(name)
    outputs = draw(st.lists(st.sampled_from(values), min_size=1, max_size=3, unique=True))
    ins, outs = (", ".join(f"float[n, 2, 3] {v}" for v in side) for side in (inputs, outputs))
    ml = ', "ai.onnx.ml" : 1' if "ai.onnx.ml" in str(body) else ""
    return full(f"""
        <ir_version: {draw(st.integers(8, 10))}, opset_import: ["" : {opset}, "local" : 1{ml}]>
        g ({ins}) => ({outs})
        <float w = {{{draw(st.integers(1, 3))}}}, int64 two = {{2}},
         bool flag = {{{draw(st.integers(0, 1))}}}>
        {{ {" ".join(body)} }}
        <domain: "local", opset_import: ["" : {opset}]>
        F (a) => (b) {{ b = {draw(st.sampled_from(["Neg", "Abs", "Softmax"]))}(a) }}""")


@settings(max_examples=200)
@given(models(), models(), st.booleans(), st.booleans(), st.data())
def test_a_join_equals_running_in_sequence(first, second, itself, keep, data):
    second = first if itself else second
    sources = st.sampled_from(names(first.outputs))
    feeds = data.draw(st.dictionaries(st.sampled_from(names(second.inputs)), sources, min_size=1))
    links = {source: [t for t in feeds if feeds[t] == source] for source in feeds.values()}
    joined = join(first, second, links, keep_outputs=keep)

    rng = np.random.default_rng(0)
    given = {f.name: rng.normal(size=(4, 2, 3)).astype(np.float32) for f in joined.inputs}
    unclaimed = iter(given.values())
    middle = run(first, **{name: next(unclaimed) for name in names(first.inputs)})
    fed = {n: middle[feeds[n]] if n in feeds else next(unclaimed) for n in names(second.inputs)}
    expected = [value for name, value in middle.items() if keep and name not in links]
    expected += run(second, **fed).values()
    for actual, wanted in zip(run(joined, **given).values(), expected, strict=True):
        close(actual, wanted)
