"""Which calls go on with a folder's run, and which are refused.

format_1.tar.xz holds runs that an earlier scanfuse stopped at step 2 of 4, made with
SETTINGS on `pairs(folder)`. LOSSES_1 are those of its own runs to the end.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import scanfuse as sf
from tests.pictures import pairs, save, scene
from tests.support import TINY_C2, TINY_SR, tiny_c2ssm

SETTINGS = {"steps": 4, "batch": 2, "crop": 16, "rate": 1e-2, "save_every": 2, "device": "cpu"}
CONFIGS = {"mambasr": TINY_SR, "c2ssm": TINY_C2}
LOSSES_1 = {
    "mambasr": [0.074869, 0.0937187, 0.0596984, 0.0684102],
    "c2ssm": [0.448978, 0.3389088, 0.2984575, 0.2831368],
}


def _stop(entry):
    raise KeyboardInterrupt


def _half_run(data, folder, **options):
    with pytest.raises(KeyboardInterrupt):
        sf.train("c2ssm", data, folder, **SETTINGS, **options, on_checkpoint=_stop)


def _steps_taken(name, data, folder, **options):
    entries = []
    sf.train(name, data, folder, **SETTINGS | options, on_checkpoint=entries.append)
    return [entry["step"] for entry in entries]


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    desk = tmp_path_factory.mktemp("stopped")
    torch.manual_seed(1)
    sf.save(tiny_c2ssm(), desk / "first")
    _half_run(pairs(desk / "data"), desk / "run", weights=desk / "first")
    return desk


@pytest.fixture
def desk(stopped, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stopped, tmp_path / "moved"))


def test_a_run_may_be_moved_with_its_data_and_weights(desk):
    assert _steps_taken("c2ssm", "data/gt", "run", inputs="data/input", weights="first") == [4]


def _other_weights():
    torch.manual_seed(99)
    return {"weights": tiny_c2ssm()}


def _other_inputs():
    for i in range(3):
        save(Path(f"darker/{i}.png"), scene(seed=i) // 4)
    return {"inputs": "darker"}


def _other_picture():
    save(Path("data/gt/1.png"), scene(seed=9))
    return {}


def _more_pictures():
    pairs(Path("data"), 4)
    return {}


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (_other_weights, "it began from other weights"),
        (lambda: {"weights": "run/model.safetensors"}, "it began from other weights"),
        (lambda: {"weights": None, "config": TINY_C2}, "it began from other weights"),
        (_other_inputs, r"0\.png has another input \(and 2 more\)"),
        (_other_picture, r"1\.png is another picture"),
        (_more_pictures, r"3\.png is new"),
        (lambda: {"jpeg": 50}, "jpeg was None, and is 50"),
    ],
)
def test_another_run_is_refused(desk, change, difference):
    options, before = (
        {"weights": "first", "inputs": "data/input"},
        Path("run/resume.pt").read_bytes(),
    )
    with pytest.raises(ValueError, match=f"run holds another run: {difference}$"):
        _steps_taken("c2ssm", "data/gt", "run", **options | change())
    assert Path("run/resume.pt").read_bytes() == before


def test_a_model_that_was_trained_in_place_goes_on(tmp_path):
    model, data = tiny_c2ssm(), pairs(tmp_path / "data")
    _half_run(data, tmp_path / "run", weights=model)
    assert _steps_taken("c2ssm", data, tmp_path / "run", weights=model) == [4]


def test_a_run_inside_its_data_goes_on(tmp_path):
    data, options = pairs(tmp_path) / "gt", {"config": TINY_C2, "noise": 5}
    _half_run(data, data / "run", **options)
    assert _steps_taken("c2ssm", data, data / "run", **options) == [4]


@pytest.mark.parametrize(
    ("name", "data", "folder"), [("mambasr", "gt", "gt/run"), ("c2ssm", ".", "../run")]
)
def test_a_run_of_format_1_goes_on(tmp_path, name, data, folder):
    root = pairs(tmp_path / "data")
    data, folder = root / data, root / folder
    shutil.unpack_archive(Path(__file__).with_name("format_1.tar.xz"), tmp_path, filter="data")
    (tmp_path / name).rename(folder)
    with pytest.raises(ValueError, match="seed was 0, and is 1"):
        _steps_taken(name, data, folder, config=CONFIGS[name], seed=1)
    pairs(root, 4)
    with pytest.raises(ValueError, match="the files have other names"):
        _steps_taken(name, data, folder, config=CONFIGS[name])
    for path in root.glob("*/3.png"):
        path.unlink()
    assert _steps_taken(name, data, folder, config=CONFIGS[name]) == [4]
    log = map(json.loads, (folder / "log.jsonl").read_text().splitlines())
    assert [entry["loss"] for entry in log] == pytest.approx(LOSSES_1[name], rel=1e-4)
