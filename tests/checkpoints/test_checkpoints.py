import json
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch

import scanfuse as sf
from tests.support import assert_close, tiny_c2ssm, tiny_mambasr

HERE = Path(__file__).parent
MODELS = {
    "edsr": lambda: tiny_mambasr(groups=2, blocks=2, expand=1.2),
    "rdn": lambda: tiny_mambasr(encoder="rdn", fft_conv=False),
    "srno": lambda: tiny_mambasr(groups=0),
    "c2ssm": lambda: tiny_c2ssm(depths=(2, 1, 3), heads=(2, 1, 4)),
    "soft": lambda: tiny_c2ssm(
        assignment="soft", anchors="sampled", centroids=(2, 3), folds=(1, 2, 1)
    ),
    "ss2d": lambda: tiny_c2ssm(mixer="ss2d", modulator=False, expansion=1.7, latent_depth=0),
    "plain": lambda: tiny_c2ssm(mixer=None),
}


def _output(model):
    x = torch.linspace(0, 40, 3 * 17 * 24).sin().square().view(1, 3, 17, 24)
    return model.eval()(x, scale=2) if isinstance(model, sf.models.MambaSR) else model.eval()(x)


@pytest.mark.parametrize("name", MODELS)
def test_round_trips(name, tmp_path):
    model = MODELS[name]()
    sf.save(model, tmp_path / "any.name")
    state = torch.get_rng_state()
    for loaded in (sf.load(tmp_path / "any.name"), sf.load(model.state_dict())):
        assert not loaded.training
        assert _output(loaded).equal(_output(model))
    assert torch.get_rng_state().equal(state)


@pytest.mark.parametrize("name", ["mambasr", "c2ssm"])
def test_format_1_still_opens(name):
    expected = json.loads((HERE / "format_1.json").read_text())[name]
    found = _output(sf.load(HERE / f"format_1_{name}.safetensors")).flatten()[::97]
    assert_close(found, torch.tensor(expected))


def _authors(name):
    def wrap(state):
        unused = {"conv2.qkv_proj.weight": torch.ones(3), "encoder.sub_mean.bias": torch.ones(3)}
        arguments = {"encoder_spec": {"name": "edsr-baseline", "args": {"no_upsampling": True}}}
        return {"model": {"name": name, "args": arguments, "sd": state | unused}, "epoch": 7}

    return wrap


@pytest.mark.parametrize(
    ("name", "wrap"),
    [
        ("edsr", _authors("mambasr")),
        ("srno", _authors("sronet")),
        ("c2ssm", lambda state: state),
        ("c2ssm", lambda state: {"params": state}),
        (
            "c2ssm",
            lambda state: {"params": {k: v * 0 for k, v in state.items()}, "params_ema": state},
        ),
        (
            "c2ssm",
            lambda state: {"state_dict": {f"module._orig_mod.{k}": v for k, v in state.items()}},
        ),
    ],
)
def test_other_peoples_files(name, wrap, tmp_path):
    model = MODELS[name]()
    torch.save(wrap(model.state_dict()), tmp_path / "model.pth")
    assert _output(sf.load(tmp_path / "model.pth")).equal(_output(model))


@pytest.mark.parametrize(
    "missing", ["encoder_level1.0.", "encoder_level1.1.", "decoder_level3.2.", "up.body.0.bias"]
)
def test_missing_weights_are_listed(missing):
    state = {k: v for k, v in MODELS["c2ssm"]().state_dict().items() if not k.startswith(missing)}
    with pytest.raises(ValueError, match=f"(?s)Missing key.*{missing}"):
        sf.load(state)


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("mambasr", "layers.1.residual_group.blocks.5"),
        ("mambasr", "encoder.body.15"),
        ("c2ssm", "refine.3"),
        ("c2ssm", "latent.3"),
    ],
)
def test_a_published_model_without_a_last_block_is_refused(name, block):
    state = sf.models.MODELS[name]().state_dict()
    with pytest.raises(ValueError, match="Missing key"):
        sf.load({k: v for k, v in state.items() if not k.startswith(block)})


def test_a_shorter_c2ssm_is_not_taken_for_a_damaged_one():
    assert len(sf.load(sf.models.C2SSM(refine_depth=3).state_dict()).refine) == 3


def test_weights_for_another_clustering_are_refused():
    with pytest.raises(ValueError, match="these weights are for the folds"):
        tiny_c2ssm(folds=(1, 1, 1)).load_state_dict(tiny_c2ssm(folds=(2, 2, 2)).state_dict())


def test_a_pickle_with_code_is_not_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"params": Payload()}, tmp_path / "model.pth")
    with pytest.raises(ValueError, match="would run code"):
        sf.load(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "save", [sf.save, lambda model, path: torch.save(model.state_dict(), path)]
)
@pytest.mark.parametrize("kept", [0, 5, 3000])
def test_a_cut_file_is_named(save, kept, tmp_path):
    save(tiny_c2ssm(), path := tmp_path / "cut")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut is (damaged|not a file of plain tensors)"):
        sf.load(path)


def test_a_later_format_is_refused(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "new", {"scanfuse": '{"version": 2}'})
    with pytest.raises(ValueError, match="needs a newer scanfuse"):
        sf.load(tmp_path / "new")


def test_the_shipped_model():
    model = sf.load("mambasr-tiny")
    assert model.config["groups"] > 0 and model.config["fft_conv"]
    assert 4 * sum(p.numel() for p in model.parameters()) < 2_000_000
