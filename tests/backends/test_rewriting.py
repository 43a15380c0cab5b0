"""The forms in which ONNX Runtime is given convolutional models answer as the originals do."""

import tempfile
from collections import Counter

import numpy as np
import onnx
import pytest
import trio
from hypothesis import given, settings
from hypothesis import strategies as st

import asyncinfer
from asyncinfer._values import close_enough
from asyncinfer.backends._onnxruntime._fusions import fuse
from asyncinfer.backends._onnxruntime._rows_last import put_rows_last
from tests.backends.helpers import load, run
from tests.models import bare, parse, ppocr, silero

NUMBERS = """float zero = {0}, float three = {3}, float six = {6}, float sixth = {0.16666667},
    float[1] scale = {1.5}, float[1] shift = {-0.25}, float[1, 1, 1, 1, 1] deep = {2},
    float[1, 1, 2] each = {2, 3}, float far = {-30000}"""
GATE = "a = Add(c, three)  k = Clip(a, zero, six)"


def noise(*shape):
    return np.random.default_rng(0).normal(0, 2, shape).astype(np.float32)


def with_weights(model, **shapes):
    tensors = [onnx.numpy_helper.from_array(noise(*s), name) for name, s in shapes.items()]
    model.graph.initializer.extend(tensors)
    return model


def after_a_convolution(nodes, inputs="", outputs="", opset=21, channels=16):
    text = f"""g (float[n, 3, h, v] x {inputs}) => (float[] y {outputs}) <{NUMBERS}>
        {{ c = Conv <pads = [1, 1, 1, 1]> (x, w)  {nodes} }}"""
    return with_weights(parse(text, opset), w=(channels, 3, 3, 3))


def rewritten(edit, model):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    return copy if edit(copy) else None


def operators(model):
    return Counter(node.op_type for node in model.graph.node if node.op_type != "Constant")


def assert_same(original, changed, inputs):
    assert close_enough(bare(original).run(None, inputs), bare(changed).run(None, inputs))


@pytest.mark.parametrize(
    ("nodes", "opset", "left"),
    [
        (f"{GATE}  m = Mul(c, k)  y = Div(m, six)", 21, "HardSigmoid Mul"),
        (f"{GATE}  m = Div(k, six)  y = Mul(m, c)", 21, "HardSigmoid Mul"),
        (f"{GATE}  m = Mul(sixth, k)  y = Mul(c, m)", 11, "HardSigmoid Mul"),
        (
            "a = Add(three, c)  k = Clip <min = 0.0, max = 6.0> (a)  m = Mul(k, c) y = Div(m, six)",
            7,
            "HardSigmoid Mul",
        ),
        ("m = Mul(scale, c)  y = Add(m, shift)", 7, "BatchNormalization"),
        ("r = Relu(c)  m = Mul(r, zero)  y = Add(shift, m)", 21, "Relu BatchNormalization"),
    ],
)
def test_chains_of_arithmetic_are_fused(nodes, opset, left):
    model = after_a_convolution(nodes, opset=opset)
    fused = rewritten(fuse, model)
    assert operators(fused) == Counter(["Conv", *left.split()])
    odd = noise(1, 3, 8, 8)
    odd[0, 0, 0, 0] = np.nan
    for x in noise(2, 3, 5, 4), noise(0, 3, 5, 4), odd:
        assert_same(model, fused, {"x": x})


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize(
    ("convolution", "absorbs"),
    [
        ("Conv(a, point)", True),
        ("Conv <strides = [2, 2], pads = [0, 0, 0, 0]> (a, wide, bias)", True),
        ("Conv <group = 2> (a, split, bias)", True),
        ("Conv <pads = [0, 0, 0, 1]> (a, wide, bias)", False),
        ('Conv <auto_pad = "SAME_UPPER"> (a, wide)', False),
    ],
)
def test_a_convolution_absorbs_a_scale_and_shift_unless_it_pads(convolution, absorbs, opset):
    nodes = f"r = Relu(c)  m = Mul(scale, r)  a = Add(m, shift)  y = {convolution}"
    shapes = {"point": (4, 16, 1, 1), "wide": (4, 16, 3, 3), "split": (4, 8, 2, 2), "bias": (4,)}
    model = with_weights(after_a_convolution(nodes, opset=opset), **shapes)
    fused = rewritten(fuse, model)
    assert ("BatchNormalization" in operators(fused)) != absorbs
    assert_same(model, fused, {"x": noise(2, 3, 7, 6)})


def test_a_shift_that_centres_the_data_loses_no_digits():
    nodes = "r = Relu(x)  m = Mul(r, one)  a = Add(m, far)  y = Conv(a, wide)"
    text = f"""g (float[n, 16, h, v] image) => (float[] y) <{NUMBERS}, float one = {{1}}>
        {{ x = Conv(image, identity)  {nodes} }}"""
    model = with_weights(parse(text), wide=(16, 16, 3, 3))
    identity = np.eye(16, dtype=np.float32).reshape(16, 16, 1, 1)
    model.graph.initializer.append(onnx.numpy_helper.from_array(identity, "identity"))
    assert_same(model, rewritten(fuse, model), {"image": noise(1, 16, 8, 8) + 30000})


def test_an_infinity_that_the_model_saturates_does_not_become_nan(onnxruntime):
    nodes = "m = Mul(c, scale)  a = Add(m, shift)  s = Sigmoid(a)  y = Conv(s, point)"
    x = noise(1, 3, 4, 4)
    x[0, 0, 0, 0] = np.inf
    for channels in 16, 20, 24:
        model = after_a_convolution(nodes, channels=channels)
        model = with_weights(model, point=(20, channels, 1, 1))
        assert np.isfinite(run(load(onnxruntime, model), "y", x=x)).all()


@pytest.mark.parametrize(
    ("nodes", "inputs", "outputs"),
    [
        (f"{GATE}  m = Mul(c, k)  y = Div(m, three)", "", ""),
        (f"{GATE}  m = Mul(c, k)  y = Div(six, m)", "", ""),
        (f"{GATE}  m = Mul(k, k)  y = Div(m, six)", "", ""),
        (f"{GATE}  m = Mul(c, k)  y = Mul(m, c)", "", ""),
        (f"{GATE}  r = Relu(c)  m = Mul(r, k)  y = Div(m, six)", "", ""),
        (f"{GATE}  m = Mul(c, k)  y = Div(m, six)", "", ", float[] k"),
        (f"{GATE}  m = Mul(c, k)  y = Div(m, six)", ", float three", ""),
        ("a = Add(c, three)  k = Clip(a, zero)  m = Mul(c, k)  y = Div(m, six)", "", ""),
        ("m = Mul(c, deep)  y = Add(m, shift)", "", ""),
        ("m = Mul(c, each)  y = Add(m, shift)", "", ""),
        ("m = Mul(c, scale)  y = Add(m, m)", "", ""),
        ("m = Mul(c, scale)  a = Add(m, shift)  y = Sub(a, m)", "", ""),
        ("t = Transpose(c)  m = Mul(t, scale)  y = Add(m, shift)", "", ""),
        ("s = Add(c, z)  m = Mul(s, scale)  y = Add(m, shift)", ", float[] z", ""),
        (
            """m = Mul(c, scale)  a = Add(m, shift)  y = If (b) <
                then_branch = t () => (float[] u) { u = Identity(m) },
                else_branch = e () => (float[] d) { d = Identity(a) }>""",
            ", bool b",
            "",
        ),
    ],
)
def test_near_misses_are_left_alone(nodes, inputs, outputs):
    assert rewritten(fuse, after_a_convolution(nodes, inputs, outputs)) is None


@pytest.mark.parametrize(
    ("stage", "shape"),
    [("detect", (1, 3, 96, 64)), ("classify", (2, 3, 48, 192)), ("recognise", (2, 3, 48, 100))],
)
def test_ppocr_is_fused_unless_optimisation_is_turned_down(onnxruntime, tmp_path, stage, shape):
    model, x, saved = str(ppocr(stage)), noise(*shape) / 4, tmp_path / "saved.onnx"
    original = bare(model)
    output = original.get_outputs()[0].name
    for level in None, "extended":
        session = load(onnxruntime, model, optimization=level, optimized_model_path=saved)
        assert close_enough(original.run(None, {"x": x})[0], run(session, output, x=x))
        assert ("Clip" in operators(onnx.load(saved))) == bool(level)


def test_quantised_models_are_left_alone(onnxruntime, tmp_path):
    nodes = f"{GATE}  m = Mul(c, k)  d = Div(m, six)  q, s, p = DynamicQuantizeLinear(d)"
    model = after_a_convolution(f"{nodes}  y = DequantizeLinear(q, s, p)")
    load(onnxruntime, model, optimized_model_path=tmp_path / "saved.onnx")
    assert "Clip" in operators(onnx.load(tmp_path / "saved.onnx"))


def test_external_weights_and_supplied_ones_survive_fusing_and_saving(tmp_path):
    nodes = "m = Mul(scale, c)  a = Add(m, shift)  d = Conv(a, large)  y = Max(d, floor)"
    weights = {"large": (1024, 16, 1, 1), "floor": (1024, 4, 4)}
    model = with_weights(after_a_convolution(nodes), **weights)
    inputs = {"x": noise(1, 3, 4, 4)}
    (expected,) = bare(model).run(None, inputs)
    path, saved = tmp_path / "model.onnx", tmp_path / "saved.onnx"
    onnx.save(model, path, save_as_external_data=True, size_threshold=0, location="model.onnx.data")
    options = asyncinfer.LoadOptions(optimized_model_path=saved)
    doubled = {name: 2 * noise(*shape) for name, shape in weights.items()}
    with asyncinfer.open_runtime() as runtime:
        for supplied, factor in (None, 1), (doubled, 2):
            graph = runtime.load_sync(path, weights=supplied, options=options)
            assert close_enough(factor * expected, graph.run_sync(inputs)["y"])
            assert close_enough(factor * expected, bare(str(saved)).run(None, inputs)[0])


def test_a_model_loads_as_it_is_without_a_temporary_folder(onnxruntime, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    model, x = str(ppocr("recognise")), noise(1, 3, 48, 40)
    original = bare(model)
    answer = run(load(onnxruntime, model), original.get_outputs()[0].name, x=x)
    assert np.array_equal(original.run(None, {"x": x})[0], answer)


@st.composite
def sound_models(draw):
    """Chains of one-dimensional convolutions and activations, some of whose links are outputs."""
    nodes, shapes, outputs, channels = [], {}, [], 4
    for at in range(draw(st.integers(1, 4))):
        size, group = draw(st.integers(1, 4)), draw(st.sampled_from([1, 2, channels]))
        padding = draw(st.sampled_from(["pads = [2, 0]", "pads = [1, 3]", "auto_pad", "VALID"]))
        dilation = 1 if padding == "auto_pad" else draw(st.integers(1, 2))
        padding = {"auto_pad": 'auto_pad = "SAME_LOWER"', "VALID": 'auto_pad = "VALID"'}.get(
            padding, padding
        )
        wider = group * draw(st.sampled_from([2, 8]))
        shapes |= {f"w{at}": (wider, channels // group, size), f"b{at}": (wider,)}
        channels, stride = wider, draw(st.integers(1, 2))
        activation = draw(st.sampled_from(["Relu", "Tanh", "LeakyRelu <alpha = 0.3>", "Softmax"]))
        nodes.append(
            f"""c{at} = Conv <{padding}, group = {group}, strides = [{stride}],
                dilations = [{dilation}]> (x{at}, w{at} {draw(st.sampled_from(["", f", b{at}"]))})
            x{at + 1} = {activation} (c{at})"""
        )
        outputs += [f"float[] c{at}"] * draw(st.booleans())
    outputs.append(f"float[] x{len(nodes)}")
    text = f"g (float[n, 4, t] x0) => ({', '.join(outputs)}) {{ {' '.join(nodes)} }}"
    model = with_weights(parse(text, draw(st.sampled_from([11, 21]))), **shapes)
    for tensor in model.graph.initializer:  # so that no activation is saturated
        tensor.raw_data = (onnx.numpy_helper.to_array(tensor) / 16).tobytes()
    return model


@settings(max_examples=60)
@given(sound_models(), st.integers(1, 9))
def test_convolutions_answer_alike_with_their_rows_last(model, rows):
    assert_same(model, rewritten(put_rows_last, model), {"x0": noise(rows, 4, 100)})


def filter_bank(filters, settings="strides = [10]", bias="", opset=21):
    text = f"g (float[n, c, t] x) => (float[] y) {{ y = Conv <{settings}> (x, w {bias}) }}"
    model = with_weights(parse(text, opset), b=(len(filters),))
    weights = np.float32(filters).reshape(len(filters), -1, filters.shape[-1])
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    return model


def fourier(taps):
    """The cosines and the sines, under a periodic Hamming window."""
    angles = 2 * np.pi * np.outer(range(taps // 2), range(taps)) / taps
    window = np.hamming(taps + 1)[:-1]
    return np.cos(angles) * window, np.sin(angles) * window


def mirrored(taps, sign):
    filters = noise(32, taps)
    return filters + sign * filters[:, ::-1]


@pytest.mark.parametrize("stride", [10, 13])
@pytest.mark.parametrize(
    "filters",
    [
        *(np.concatenate(fourier(taps)) for taps in (64, 65)),
        *fourier(80),
        *(np.concatenate((mirrored(taps, 1), mirrored(taps, -1))) for taps in (32, 33)),
    ],
)
def test_mirrored_filters_are_folded(filters, stride):
    model, taps = filter_bank(filters, f"strides = [{stride}]"), filters.shape[1]
    turned = rewritten(put_rows_last, model)
    assert "Conv" not in operators(turned)
    spoiled = noise(3, 1, 200)
    spoiled[1, 0, 70] = np.nan
    for x in noise(5, 1, taps), noise(1, 1, taps + 9), noise(4, 1, taps + 10), spoiled:
        assert_same(model, turned, {"x": x})
    with pytest.raises(Exception, match="out of data bounds"):
        bare(turned).run(None, {"x": noise(2, 1, taps - 1)})


@pytest.mark.parametrize(
    "model",
    [
        filter_bank(mirrored(40, 1) + 1e-5 * noise(32, 40)),
        filter_bank(np.concatenate(fourier(64)[::-1])),
        filter_bank(mirrored(40, 1), "pads = [1, 0], strides = [10]"),
        filter_bank(mirrored(40, 1), 'auto_pad = "SAME_UPPER", strides = [10]'),
        filter_bank(mirrored(40, 1), "dilations = [2], strides = [10]"),
        filter_bank(mirrored(40, 1), "strides = [4]"),
        filter_bank(np.pad(np.ones((32, 1)), [(0, 0), (20, 20)]) + 1e-9 * noise(32, 41)),
        filter_bank(mirrored(40, 1), bias=", b"),
        filter_bank(mirrored(40, 1), opset=11),
    ],
)
def test_other_filters_stay_convolutions(model):
    turned = rewritten(put_rows_last, model)
    assert "Conv" in operators(turned)
    assert_same(model, turned, {"x": noise(4, 1, 100)})


@pytest.mark.parametrize(("group", "opset", "pads"), [(1, 11, 2), (1, 10, 0), (2, 21, 0)])
def test_many_channels_are_padded_to_fours_where_that_is_possible(group, opset, pads):
    model = filter_bank(noise(16, 33, 3), f"group = {group}", ", b", opset)
    turned = rewritten(put_rows_last, model)
    assert operators(turned)["Pad"] == pads
    assert_same(model, turned, {"x": noise(4, 33 * group, 9)})


def test_grouped_filters_are_not_taken_for_a_bank():
    model = filter_bank(mirrored(40, 1), "group = 2, strides = [10]")
    assert_same(model, rewritten(put_rows_last, model), {"x": noise(4, 2, 50)})


@pytest.mark.parametrize(("rate", "samples"), [(16000, 576), (8000, 288)])
def test_silero_has_a_form_for_batches(onnxruntime, rate, samples):
    form = load(onnxruntime, str(silero())).load_for_batches()
    inputs = {"input": noise(7, samples) / 9, "state": noise(2, 7, 128) / 9, "sr": np.array(rate)}
    expected = bare(str(silero())).run(["stateN"], inputs)[0]
    assert close_enough(expected, run(form, "stateN", **inputs))


def test_both_of_sileros_fourier_transforms_are_folded():
    nodes = rewritten(put_rows_last, onnx.load(silero())).graph.node
    branches = [
        attribute.g for node in nodes if node.op_type == "If" for attribute in node.attribute
    ]
    assert [[node.op_type for node in graph.node].count("Range") for graph in branches] == [1, 1]


def test_an_image_model_has_none(onnxruntime):
    assert load(onnxruntime, str(ppocr("classify"))).load_for_batches() is None


class Forms(asyncinfer.Backend):
    """ONNX Runtime, with `form` for the `run` of its session for batches."""

    def __init__(self, form):
        self.form, self.rows, self.closed = form, [], 0

    @property
    def info(self):
        return asyncinfer.BackendInfo(name="forms", backend=self)

    def load(self, source, options, call):
        session = asyncinfer.backends.get_backend("onnxruntime").load(source, options, call)
        session.load_for_batches = lambda: _Form(self)
        return session


class _Form(asyncinfer.backends.Session):
    def __init__(self, backend):
        self.backend = backend

    def run(self, inputs, outputs, call):
        self.backend.rows.append(len(inputs["x"]))
        call.seconds = 1e-6
        return [self.backend.form(inputs["x"])]

    def close(self):
        self.backend.closed += 1


async def ask(graph, rows):
    x = noise(rows, 8)
    assert np.array_equal((await graph.run({"x": x}))["y"], -x)


async def test_a_form_for_batches_serves_many_rows_only_and_is_closed():
    backend = Forms(np.negative)
    async with asyncinfer.open_runtime(backends=[backend]) as runtime:
        graph = await runtime.load(parse("g (float[n, 8] x) => (float[n, 8] y) { y = Neg(x) }"))
        while len(backend.rows) < 10:  # three are its trial
            await ask(graph, 1)
            await ask(graph, 200_000)
        (status,) = graph.backends
        assert status.serving
    assert min(backend.rows) > 1
    assert backend.closed == 1


@pytest.mark.parametrize("form", [np.positive, lambda x: 1 / 0])
async def test_a_faulty_form_for_batches_never_reaches_a_caller(form):
    backend = Forms(form)
    async with asyncinfer.open_runtime(backends=[backend]) as runtime:
        graph = await runtime.load(parse("g (float[n, 8] x) => (float[n, 8] y) { y = Neg(x) }"))
        while not backend.rows:
            await ask(graph, 200_000)
        async with trio.open_nursery() as nursery:
            for _ in range(8):
                nursery.start_soon(ask, graph, 200_000)
        assert graph.backends[0].serving
