import os
import sys

import pytest

from asyncinfer._errors import BackendUnavailableError
from asyncinfer.backends import auto_backends, discover_backends, get_backend
from tests.backends.helpers import python
from tests.models import digits_mlp, minilm, parse

PLUG_IN = """
from asyncinfer.backends import Backend, BackendInfo, get_backend

class Acme(Backend):
    def __init__(self, name="acme"):
        self.name = name

    @property
    def info(self):
        return BackendInfo(name=self.name, vendor="Acme", backend=self)

    def load(self, source, options, call):
        return get_backend("onnxruntime").load(source, options, call)

def cards():
    return [Acme("cards"), Acme("cards:npu"), Acme("cards:npu:1")]

def not_a_backend():
    return [42]
"""
ENTRY_POINTS = """
[asyncinfer.backends]
acme = acme_backend:Acme
cards = acme_backend:cards
broken = no_such_module:Backend
confused = acme_backend:not_a_backend
onnxruntime = acme_backend:Acme
"""


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """A third party's package, laid out as an installer leaves it."""
    (tmp_path / "acme_backend.py").write_text(PLUG_IN)
    record = tmp_path / "acme_backend-1.0.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-backend\nVersion: 1.0\n")
    (record / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("acme_backend", None)


def test_a_third_party_backend_is_found_and_conforms(plug_in):
    from asyncinfer.testing import check_backend

    assert get_backend("acme").info.vendor == "Acme"
    check_backend("acme")


def test_devices_are_named_by_kind_and_index(plug_in):
    names = ["cards", "cards:cpu", "cards:npu", "cards:npu:0", "cards:npu:1"]
    found = [get_backend(name).info.name for name in names]
    assert found == ["cards", "cards", "cards:npu", "cards:npu", "cards:npu:1"]
    with pytest.raises(BackendUnavailableError, match="Known: cards, cards:npu, cards:npu:1"):
        get_backend("cards:npu:2")


def test_a_broken_plug_in_hides_no_other(plug_in):
    infos = {info.name: info for info in discover_backends()}
    engines = [name for name in infos if ":" not in name]
    assert engines == [
        "onnxruntime",
        "acme",
        "broken",
        "cards",
        "confused",
        "openvino",
        "reference",
    ]
    assert infos["onnxruntime"].vendor == "Microsoft"
    assert not infos["broken"].available
    assert "no_such_module" in infos["broken"].supports(digits_mlp()).reason
    assert "42" in infos["confused"].reason
    with pytest.raises(BackendUnavailableError, match="no_such_module") as caught:
        get_backend("broken")
    assert isinstance(caught.value.__cause__, ModuleNotFoundError)


def test_auto_is_the_real_engines(openvino):
    names = [backend.info.name for backend in auto_backends() if backend.info.device_type == "cpu"]
    assert names == ["onnxruntime", "openvino"]


def test_a_misspelt_name_gets_the_nearest():
    with pytest.raises(BackendUnavailableError, match="did you mean 'openvino'"):
        get_backend("OpenVno")


def test_a_missing_engine_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    with pytest.raises(BackendUnavailableError, match=r'pip install "\.\[openvino\]"'):
        get_backend("openvino")


def test_the_stated_opset_is_the_newest_that_loads(onnxruntime):
    info = onnxruntime.info
    graph = "g (float x) => (float y) { y = Relu(x) }"
    assert info.supports(parse(graph, info.opsets[""])).level == "native"
    assert not info.supports(parse(graph, info.opsets[""] + 1))
    model = parse(graph)
    for extra in (0, 1):
        model.ir_version = info.ir_version + extra
        assert bool(info.supports(model)) == (extra == 0)


def test_start_up_imports_only_what_it_needs_and_is_silent():
    code = """
import os, sys
import asyncinfer.backends as backends, asyncinfer.testing
from asyncinfer._model._source import open_source
loaded = lambda: [m for m in ("onnxruntime", "openvino", "onnx", "ml_dtypes") if m in sys.modules]
print(loaded(), os.environ["ORT_DISABLE_TELEMETRY"], os.environ["OPENVINO_TELEMETRY_OPTOUT"])
backend = backends.get_backend("onnxruntime")
with open_source(sys.argv[1]) as source:
    session = backend.load(source, backends.LoadOptions(), backends.Call(2))
print(session.widen(), loaded())
"""
    environment = os.environ | {"OPENVINO_TELEMETRY_OPTOUT": "true"}
    del environment["ORT_DISABLE_TELEMETRY"]
    result = python(code, minilm(), env=environment)
    assert result.stdout.splitlines() == ["[] 1 true", "True ['onnxruntime']"]
    assert result.stderr == ""
