import json
import math
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

import scanfuse as sf
from scanfuse.data.pairs import find_pairs
from scanfuse.training.recipes import Recipe, recipe_for
from scanfuse.training.samples import Samples
from tests.pictures import pairs, save, scene
from tests.support import ROOT, TINY_C2, TINY_SR, TORCHRUN, assert_close, heed_ctrl_c, run

CONFIGS = {"mambasr": TINY_SR, "c2ssm": TINY_C2 | {"assignment": "soft", "anchors": "sampled"}}
EACH = pytest.mark.parametrize("name", CONFIGS)


@pytest.fixture
def data(tmp_path):
    return pairs(tmp_path / "data", size=(40, 48))


def _train(name, data, output, **settings):
    settings = {
        "config": CONFIGS[name],
        "steps": 4,
        "batch": 2,
        "crop": 16,
        "device": "cpu",
    } | settings
    return sf.train(name, data / "gt" if name == "mambasr" else data, output, **settings)


def _command(name, data, output, *options):
    settings = [f"--set={key}={json.dumps(value)}" for key, value in CONFIGS[name].items()]
    source = data / "gt" if name == "mambasr" else data
    return [
        "-m",
        "scanfuse",
        "train",
        name,
        source,
        "-o",
        output,
        "--crop=16",
        "--device=cpu",
        *settings,
        *options,
    ]


def _log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def _weights(folder):
    return torch.cat([p.flatten() for p in sf.load(folder / "model.safetensors").parameters()])


def _first_gradient(folder):
    state = torch.load(folder / "resume.pt")["optimiser"]["state"]
    return torch.cat([entry["exp_avg"].flatten() for entry in state.values()])


def test_the_papers_schedules():
    sr, c2 = recipe_for("mambasr"), recipe_for("c2ssm")
    assert [sr.rate_at(step) for step in (0, 12_500, 137_500)] == pytest.approx([4e-5, 4e-4, 2e-4])
    assert [c2.rate_at(step) for step in (0, 150_000)] == pytest.approx([5e-4, 1e-7])
    assert c2.loss(torch.ones(1, 1, 2, 2), torch.zeros(1, 1, 2, 2)) == pytest.approx(
        1 + 0.1 * 4 / 8
    )


@EACH
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
def test_it_learns_and_leaves_its_files(name, precision, data, tmp_path):
    held_out = data / "gt" if name == "mambasr" else data
    settings = {
        "steps": 24,
        "rate": 3e-3,
        "save_every": 6,
        "validation": held_out,
        "precision": precision,
    }
    _train(name, data, tmp_path / "run", **settings)
    scores = [entry["psnr"] for entry in _log(tmp_path / "run") if "psnr" in entry]
    assert len(scores) == 4 and scores[-1] > scores[0]
    assert {p.name for p in (tmp_path / "run").iterdir()} == {
        "model.safetensors",
        "resume.pt",
        "log.jsonl",
        "loss.png",
    }


@EACH
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT], ids=["killed", "ctrl-c"])
def test_a_stopped_run_resumes_to_the_same_bits(name, stop, data, tmp_path):
    options = "--steps=30", "--batch=2", "--save-every=10"
    command = [sys.executable, *_command(name, data, tmp_path / "stopped", *options)]
    with subprocess.Popen(
        command,
        cwd=ROOT,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=heed_ctrl_c,
    ) as process:
        assert process.stdout.readline().startswith("step 10:")
        process.send_signal(stop)
        assert "Traceback" not in process.communicate()[1]
    assert _log(tmp_path / "stopped")[-1]["step"] < 30
    for folder in ("stopped", "whole"):
        _train(name, data, tmp_path / folder, steps=30, save_every=10)
    assert _weights(tmp_path / "stopped").equal(_weights(tmp_path / "whole"))
    assert [entry["step"] for entry in _log(tmp_path / "stopped")] == list(range(1, 31))


@EACH
def test_two_processes_give_the_gradient_of_twice_the_batch(name, data, tmp_path):
    run(*TORCHRUN, *_command(name, data, tmp_path / "two", "--steps=1", "--batch=2"))
    _train(name, data, tmp_path / "one", steps=1, batch=4)
    assert_close(_first_gradient(tmp_path / "two"), _first_gradient(tmp_path / "one"), 1e-4)
    with pytest.raises(ValueError, match=r"run: the number of processes was 2, and is 1$"):
        _train(name, data, tmp_path / "two", steps=1, batch=2)


def test_accumulation_and_workers_change_nothing(data, tmp_path):
    _train("mambasr", data, tmp_path / "parts", steps=1, accumulate=2, workers=2)
    _train("mambasr", data, tmp_path / "whole", steps=1, batch=4)
    assert_close(_first_gradient(tmp_path / "parts"), _first_gradient(tmp_path / "whole"), 1e-4)


def test_fine_tuning_starts_from_the_weights(data, tmp_path):
    model = sf.train(
        "mambasr",
        data / "gt",
        tmp_path / "run",
        weights="mambasr-tiny",
        steps=1,
        batch=1,
        crop=16,
        rate=1e-7,
    )
    assert_close(model.fc1.weight, sf.load("mambasr-tiny").fc1.weight, 1e-5)


def test_a_loss_that_is_not_finite_keeps_the_last_checkpoint(data, tmp_path, monkeypatch):
    loss, factors = Recipe.loss, iter([1, 1, 1, math.nan])
    monkeypatch.setattr(Recipe, "loss", lambda *arguments: loss(*arguments) * next(factors))
    with pytest.raises(
        FloatingPointError, match=r"step 4, as the loss .* checkpoint of step 2 is kept"
    ):
        _train("c2ssm", data, tmp_path / "run", steps=9, save_every=2)
    assert _weights(tmp_path / "run").isfinite().all() and _log(tmp_path / "run")[-1]["step"] == 2


def test_another_run_is_not_overwritten(data, tmp_path):
    _train("c2ssm", data, tmp_path / "run")
    with pytest.raises(ValueError, match="holds another run: steps was 4, and is 5"):
        _train("c2ssm", data, tmp_path / "run", steps=5)
    (tmp_path / "run" / "resume.pt").unlink()
    with pytest.raises(FileExistsError, match=r"model\.safetensors exists"):
        _train("c2ssm", data, tmp_path / "run")


def test_bad_files_are_all_named_first(data, tmp_path):
    save(data / "input" / "0.png", scene(40, 47))
    (data / "gt" / "1.png").write_bytes(b"broken")
    for side in ("gt", "input"):
        save(data / side / "2.png", scene(15, 48))
    with pytest.raises(
        ValueError,
        match=r"(?s)0\.png are 47x40 and 48x40.*1\.png is not a readable.*2\.png is 48x15",
    ):
        _train("c2ssm", data, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_too_large_a_batch_is_refused(data, tmp_path):
    with pytest.raises(MemoryError, match=r"a batch of 100000000 .* needs about"):
        _train("c2ssm", data, tmp_path / "run", batch=100_000_000)


def test_a_small_image_limits_its_scale(tmp_path):
    save(tmp_path / "a.png", scene(24, 90))
    samples = Samples(find_pairs(tmp_path), recipe_for("mambasr", crop=16), enlarging=True)
    assert {int(samples[i]["size"][0]) for i in range(200)} == set(range(16, 25))


def test_pairs_stay_aligned_through_the_augmentation(tmp_path):
    save(tmp_path / "LR" / "a.png", small := scene())
    save(tmp_path / "HR" / "a.png", small.repeat(3, 0).repeat(3, 1))
    samples = Samples(find_pairs(tmp_path), recipe_for("mambasr", crop=10), enlarging=True)
    for sample in map(samples.__getitem__, range(20)):
        rows, columns = (sample["queries"] // 3).T
        assert sample["image"][:, rows, columns].equal(sample["target"])


def test_only_inputs_are_degraded_and_by_the_seed(tmp_path):
    save(tmp_path / "a.png", np.full((40, 40, 3), 128, np.uint8))
    recipe = recipe_for("mambasr", crop=10, noise="20@0.5", jpeg="60-90", scale=3)
    samples = Samples(find_pairs(tmp_path), recipe, enlarging=True)
    assert 10 < sum(samples[i]["image"].std() > 0.01 for i in range(40)) < 30
    for i in range(5):
        assert samples[i]["image"].equal(samples[i]["image"])
        assert (samples[i]["target"] == 128 / 255).all() and samples[i]["size"][0] == 30
