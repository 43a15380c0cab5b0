import copy

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from asyncinfer._errors import InvalidModelError
from asyncinfer._model import _write
from asyncinfer._model._builder import ModelBuilder
from asyncinfer._model._model import Model
from tests.model.helpers import WEIGHT, X, close, dense, full, model, names, run, save_external
from tests.models import forest, parse, ppocr, silero


def rich_proto():
    """A model with a little of everything that a reader might drop."""
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "local" : 1], producer_name: "me",
         domain: "org.example", model_version: 7, doc_string: "words",
         metadata_props: ["Licence" : "MIT"]>
        rich (float[n, 64] x, bool c) => (float[n, 64] y) {
            h = local.Twice(x)
            y = If(c) <then_branch = a () => (float[n, 64] p) { p = MatMul(h, inner) },
                       else_branch = b () => (float[n, 64] q) { q = Identity(h) }>
        }
        <domain: "local", opset_import: ["" : 21]>
        Twice (a) => (b) { k = Constant<value = float {2}>() b = MatMul(a, k) }
    """)
    large = numpy_helper.from_array(WEIGHT, "inner")
    proto.functions[0].node[0].attribute[0].t.CopyFrom(large)
    proto.graph.node[1].attribute[0].g.initializer.append(large)
    values = helper.make_tensor("sparse", TensorProto.FLOAT, [2000], np.ones(2000))
    indices = helper.make_tensor("", TensorProto.INT64, [2000], np.arange(2000) * 1000)
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2_000_000]))
    words = np.array([f"word {n}" * (n % 9) for n in range(2000)], dtype=object)
    proto.graph.initializer.append(numpy_helper.from_array(words, "words"))
    proto.graph.node[0].metadata_props.add(key="a", value="b")
    return proto


def test_description():
    loaded = Model.load(rich_proto())
    assert (loaded.name, loaded.author, loaded.domain) == ("rich", "me", "org.example")
    assert (loaded.description, loaded.version, loaded.ir_version) == ("words", 7, 10)
    assert loaded.metadata == {"Licence": "MIT"}
    assert loaded.metadata["LICENCE"] == "MIT"
    assert repr(loaded) == "<Model 'rich': (x: float32[n, 64], c: bool[]) -> (y: float32[n, 64])>"


def test_opsets_go_by_exact_domain():
    opsets = full("""<ir_version: 8, opset_import: ["ai.onnx.ml" : 3, "ai.onnx" : 17]>
        g (float x) => (float y) { y = Neg(x) }""").opsets
    assert opsets == {"": 17, "ai.onnx.ml": 3}
    assert opsets["ai.onnx"] == 17
    assert "AI.ONNX.ML" not in opsets


def test_features():
    proto = parse("""g (float scalar, float[] any, int64[n, 3, ?] t, seq(float[2]) s,
        map(string, float) m, optional(seq(bool[k])) o) => (float y) { y = Neg(scalar) }""")
    value = proto.graph.input[2]
    value.doc_string, value.type.denotation = "pixels", "IMAGE"
    value.type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    value.type.tensor_type.shape.dim.add(dim_value=-1)
    value.type.tensor_type.shape.dim.add(dim_param="?")
    scalar, unranked, tensor, sequence, mapping, optional = Model.load(proto).inputs
    assert (scalar.shape, unranked.shape, tensor.shape) == ((), None, ("n", 3, None, None, None))
    assert (tensor.dtype, tensor.description, tensor.denotation) == (np.int64, "pixels", "IMAGE")
    assert tensor.dimension_denotations[:2] == ("DATA_BATCH", "")
    assert (sequence.kind, sequence.dtype, sequence.shape) == ("sequence", np.float32, (2,))
    assert mapping.type_text == "map<string, float32[]>"
    assert optional.type_text == "optional<sequence<bool[k]>>"


@pytest.mark.parametrize(("ir_version", "overridable"), [(3, []), (4, ["b"])])
def test_inputs_with_an_initializer(ir_version, overridable):
    proto = parse("g (float x, float b = {1}) => (float y) { y = Add(x, b) }", 8)
    proto.ir_version = ir_version
    loaded = Model.load(proto)
    assert (names(loaded.inputs), names(loaded.overridable_inputs)) == (["x"], overridable)


def test_a_model_is_independent_of_where_it_came_from_and_went(tmp_path):
    proto = dense()
    buffer = bytearray(proto.SerializeToString())
    onnx.save(proto, tmp_path / "m.onnx")
    models = [Model.load(source) for source in (proto, buffer, tmp_path / "m.onnx")]
    models.append(copy.deepcopy(models[0]))
    proto.Clear()
    buffer[:] = bytes(len(buffer))
    onnx.save(dense(-WEIGHT), tmp_path / "m.onnx")
    for loaded in models:
        loaded.to_proto().Clear()
        close(run(loaded, x=X)["y"], X @ WEIGHT)
        with pytest.raises(AttributeError):
            loaded.name = "other"


def test_replace():
    before = Model.load(rich_proto())
    metadata = {**before.metadata, "LICENCE": "BSD", "k": "v"}
    after = before.replace(name="new", description="", version=0, metadata=metadata)
    assert (after.name, after.description, after.version, after.author) == ("new", "", 0, "me")
    assert after.metadata == {"LICENCE": "BSD", "k": "v"}
    assert after.to_proto().graph.node == rich_proto().graph.node
    assert before.to_proto() == rich_proto()
    with pytest.raises(TypeError, match="'k' must be a str"):
        before.replace(metadata={"k": 1})


@pytest.mark.parametrize(
    "make",
    [
        rich_proto,
        lambda: onnx.load_from_string(forest()),
        lambda: onnx.load(silero()),
        lambda: onnx.load(ppocr("detect")),
        # With fields that this ONNX does not know.
        lambda: onnx.load_from_string(dense().SerializeToString() + b"\xf8\x07\x05\xf2\x07\x02hi"),
    ],
)
def test_loading_and_saving_loses_nothing(make, tmp_path):
    proto = make()
    for source in (proto, proto.SerializeToString()):
        Model.load(source).save(tmp_path / "m.onnx")
        assert onnx.load(tmp_path / "m.onnx") == proto
        assert Model.load(tmp_path / "m.onnx").to_proto() == proto
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_weights_can_be_moved_out_and_back(tmp_path):
    proto = rich_proto()
    Model.load(proto).save(tmp_path / "out.onnx", external_weights=True)
    assert (tmp_path / "out.onnx.data").stat().st_size >= 2 * WEIGHT.nbytes
    Model.load(tmp_path / "out.onnx").save(tmp_path / "in.onnx", external_weights=False)
    assert not (tmp_path / "in.onnx.data").exists()
    for name in ("out.onnx", "in.onnx"):
        close(run(tmp_path / name, x=X, c=np.array(True))["y"], X @ WEIGHT @ WEIGHT)


def test_saving_carries_external_weights(tmp_path):
    (tmp_path / "new").mkdir()
    Model.load(save_external(tmp_path / "old")).save(tmp_path / "new" / "m.onnx")
    (tmp_path / "old" / "weights.bin").unlink()
    assert sorted(path.name for path in (tmp_path / "new").iterdir()) == ["m.onnx", "m.onnx.data"]
    close(run(onnx.load(tmp_path / "new" / "m.onnx"), x=X)["y"], X @ WEIGHT)


def test_saving_over_a_model_spares_the_weights_that_others_use(tmp_path):
    path = tmp_path / "m.onnx"
    Model.load(dense()).save(path, external_weights=True)
    old = Model.load(path)
    old.replace(author="me").save(path)
    assert len(list(tmp_path.iterdir())) == 2
    Model.load(dense(-WEIGHT)).save(path, external_weights=True)
    close(run(path, x=X)["y"], -X @ WEIGHT)
    close(run(old, x=X)["y"], X @ WEIGHT)


@pytest.mark.parametrize("failing_write", [0, 1])
def test_a_failed_save_changes_nothing(failing_write, tmp_path, monkeypatch):
    path = tmp_path / "m.onnx"
    Model.load(dense()).save(path, external_weights=True)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    writes = iter(range(2))

    def fsync(_):
        if next(writes) == failing_write:
            raise OSError("disk full")

    monkeypatch.setattr(_write.os, "fsync", fsync)
    with pytest.raises(OSError, match="disk full"):
        Model.load(dense(-WEIGHT)).save(path, external_weights=True)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_describing_needs_no_weights_but_using_does(tmp_path):
    path = save_external(tmp_path)
    stale = Model.load(path)
    (tmp_path / "weights.bin").write_bytes(bytes(WEIGHT.nbytes + 1))
    with pytest.raises(InvalidModelError, match=r"weights.bin has changed"):
        stale.to_proto()
    (tmp_path / "weights.bin").unlink()
    loaded = Model.load(path)
    assert names(loaded.inputs) == ["x"]
    with pytest.raises(InvalidModelError, match=r"weights.bin is missing"):
        loaded.save(tmp_path / "copy.onnx")


def test_float16_uses():
    loaded = full("""
        <ir_version: 10, opset_import: ["" : 21, "local" : 1]>
        g (seq(float16[2]) s, bool c, float x) => (float16 y) <float16 w = {1}> {
            b = Cast<to = 16>(x)
            t = local.To<type = 10, other = 1>(x)
            u = local.To<type = 1, other = 10>(x)
            y = If(c) <then_branch = a () => (float[] p) { p = Cast<to = 10>(x) },
                       else_branch = b () => (float[] q) { q = RandomNormalLike<dtype = 10>(x) }>
        }
        <domain: "local", opset_import: ["" : 21]>
        To <type, other> (a) => (b) { k = Constant<value = float16 {1}>() b = Cast<to: int = @type>(a) }
    """)  # noqa: E501
    assert [str(use) for use in loaded.float16_uses()] == [
        "input 's'",
        "output 'y'",
        "initializer 'w'",
        "attribute 't'",
        "cast 'p' in then_branch of If 'y'",
        "attribute 'q' in else_branch of If 'y'",
        "constant 'k' in function 'To'",
    ]
    assert model("g (bfloat16 x) => (bfloat16 y) { y = Cast<to = 16>(x) }").float16_uses() == ()


@pytest.mark.slow
def test_a_model_past_2_gb(tmp_path):
    builder = ModelBuilder()
    rows = builder.input("rows", np.int64, [None])
    table = np.broadcast_to(np.arange(300_000, dtype=np.float32)[:, None], (300_000, 1024))
    parts = [builder.op("Gather", builder.constant(table), rows) for _ in range(2)]
    builder.output("y", builder.op("Add", *parts))
    builder.build().save(tmp_path / "huge.onnx")
    del builder, rows, parts
    assert (tmp_path / "huge.onnx.data").stat().st_size > 2**31

    head = model('g (float[n, 1024] a) => (float[n] b) { b = Einsum<equation = "ij->i">(a) }', 23)
    joined = Model.load(tmp_path / "huge.onnx").join(head)
    joined.save(tmp_path / "joined.onnx")
    with pytest.raises(InvalidModelError, match="2 GB"):
        joined.save(tmp_path / "one_file.onnx", external_weights=False)
    for source in (tmp_path / "joined.onnx", joined.to_proto()):
        assert run(source, rows=np.array([1, 262_144]))["b"].tolist() == [2048, 2048 * 262_144]
    for path in tmp_path.iterdir():
        path.unlink()
