import json

import pytest
import torch

import scanfuse as sf
from scanfuse import cli
from scanfuse.inference import exporting
from tests.nn.subjects import enliven
from tests.support import ROOT, assert_close, tiny_c2ssm, tiny_mambasr

onnxruntime = pytest.importorskip("onnxruntime")


@pytest.mark.parametrize("make", [tiny_mambasr, tiny_c2ssm], ids=lambda make: make.__name__)
def test_the_command_writes_a_file_for_any_size(make, tmp_path, capsys):
    model, path = enliven(make()), tmp_path / "model.onnx"
    sf.save(model, tmp_path / "model.safetensors")
    with pytest.raises(SystemExit) as ended:
        cli.main(["export", str(tmp_path / "model.safetensors"), "-o", str(path), "--json"])
    assert ended.value.code == 0
    inputs = json.loads(capsys.readouterr().out)["inputs"]
    assert str(ROOT).encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    for shape, size in ((1, 3, 1, 1), (3, 3)), ((2, 3, 13, 16), (31, 9)):
        given = {"image": torch.rand(shape), "size": torch.tensor(size)}
        (found,) = session.run(None, {name: given[name].numpy() for name in inputs})
        expected = model(given["image"], **{"size": size} if "size" in inputs else {})
        assert_close(torch.from_numpy(found), expected, 1e-4)


def test_it_loses_no_file(tmp_path):
    sf.save(tiny_mambasr(), path := tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError, match="--force"):
        exporting.export("mambasr-tiny", path)
    with pytest.raises(ValueError, match="holds the weights"):
        exporting.export(path, path, force=True)
    assert sf.load(path).config == tiny_mambasr().config


def test_a_wrong_graph_is_not_written(tmp_path):
    model = tiny_mambasr(groups=0)
    model.fc2.register_forward_hook(lambda _, x, y: y + torch.onnx.is_in_onnx_export())
    with pytest.raises(FloatingPointError, match="not written"):
        exporting.export(model, tmp_path / "model.onnx")
    assert list(tmp_path.iterdir()) == []
