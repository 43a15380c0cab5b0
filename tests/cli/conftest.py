import pytest

from asyncinfer._cli import main
from tests.models import digits_mlp


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds mlp.onnx. With `error`, it must fail and say that."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    (tmp_path / "mlp.onnx").write_bytes(digits_mlp())

    def invoke(*arguments, error=None):
        with pytest.raises(SystemExit) as ended:
            main([*map(str, arguments)])
        out, err = capsys.readouterr()
        if error is None:
            assert (ended.value.code, err) == (0, "")
        else:
            assert ended.value.code == 1
            assert err.startswith("error: ")
            assert err.count("\n") == 1
            assert error in err
        return out

    return invoke
