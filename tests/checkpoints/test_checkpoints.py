import functools
import gzip
import json
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import scanfuse as sf
from scanfuse import checkpoints
from tests.pictures import save, scene
from tests.support import assert_close, tiny_c2ssm, tiny_mambasr

HERE = Path(__file__).parent
TORCH_FORMS = {
    "zip": torch.save,
    "legacy": functools.partial(torch.save, _use_new_zipfile_serialization=False),
}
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


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_a_pickle_with_code_is_not_run(form, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    TORCH_FORMS[form]({"params": Payload()}, tmp_path / "model.pth")
    with pytest.raises(ValueError, match="would run code"):
        sf.load(tmp_path / "model.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", ["safetensors", *TORCH_FORMS])
def test_a_cut_file_is_named(form, tmp_path):
    model, path = tiny_c2ssm(), tmp_path / "cut"
    sf.save(model, path) if form == "safetensors" else TORCH_FORMS[form](model.state_dict(), path)
    whole = path.read_bytes()
    for kept in (5, 100, 3000, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:kept])
        with pytest.raises(ValueError, match="cut is damaged or cut short"):
            sf.load(path)


def _zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weights/model.pth", "")


@pytest.mark.parametrize(
    ("contents", "what"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12\n", "Git LFS"),
        (b"\n\n<!DOCTYPE html><html><title>Virus scan warning</title></html>", "a web page"),
        (b"Entry not found", "a text file"),
        (gzip.compress(b"weights"), "an archive"),
        (pickle.dumps({"a.weight": [1.0]}), "a plain pickle"),
        (lambda path: save(path, scene(), format="png"), "a png image"),
        (_zipped, "a zip archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_checkpoint_is_called_what_it_is(contents, what, tmp_path):
    path = tmp_path / "model.pth"
    contents(path) if callable(contents) else path.write_bytes(contents)
    with pytest.raises(ValueError, match=rf"model\.pth is [^/]*{what}"):
        sf.load(path)


@pytest.mark.parametrize("form", TORCH_FORMS)
def test_weights_load_from_beside_other_things(form, tmp_path):
    model = tiny_c2ssm()
    others = {"params_ema": None, "psnr": np.float64(31.2), "ssim": np.float32([0.9, 0.8])}
    others |= {"random": np.random.RandomState(0).get_state(), "name": "größe", "bytes": b"\xff"}
    TORCH_FORMS[form]({"params": model.state_dict(), **others}, path := tmp_path / "a.safetensors")
    assert _output(sf.load(path)).equal(_output(model))


def test_the_legacy_form_keeps_views_and_types(tmp_path):
    base = torch.arange(24.0).view(4, 6)
    state = {"a": base.T, "b": base[1:, 2:5], "c": base.half(), "d": base.bfloat16(), "e": base > 3}
    state |= {"f": torch.nn.Parameter(base), "g": torch.tensor(7), "h": base[:0].clone()}
    TORCH_FORMS["legacy"](state, tmp_path / "a.pth")
    torch.testing.assert_close(checkpoints.read(tmp_path / "a.pth")[0], state, rtol=0, atol=0)


def _tied():
    model = tiny_mambasr(blocks=2)
    blocks = model.layers[0].residual_group.blocks
    blocks[1] = blocks[0]
    return model


@pytest.mark.parametrize(
    "make",
    [
        _tied,
        lambda: tiny_c2ssm().to(memory_format=torch.channels_last),
        lambda: tiny_c2ssm(expansion=np.float32(2)),
        lambda: torch.nn.DataParallel(tiny_c2ssm()),
        lambda: tiny_c2ssm().double(),
        lambda: tiny_c2ssm().half(),
    ],
    ids=["tied", "channels-last", "numpy setting", "wrapped", "double", "half"],
)
def test_what_is_saved_loads(make, tmp_path):
    sf.save(model := make(), tmp_path / "model.pth")
    loaded = sf.load(tmp_path / "model.pth").state_dict().values()
    assert all((a == b).all() for a, b in zip(loaded, model.state_dict().values(), strict=True))


@pytest.mark.parametrize("length", [0x80, 0x280, 0x4B50])
def test_a_header_whose_length_looks_like_a_pickle_or_a_zip(length, tmp_path):
    header = json.dumps({"a.b": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]}})
    (tmp_path / "a").write_bytes(
        length.to_bytes(8, "little") + header.ljust(length).encode() + b"7"
    )
    assert checkpoints.read(tmp_path / "a")[0]["a.b"].tolist() == [ord("7")]


def test_a_model_that_could_not_be_loaded_is_not_saved(tmp_path):
    model = tiny_mambasr()
    torch.nn.utils.parametrizations.weight_norm(model.fc1)
    with pytest.raises(ValueError, match=r"(?s)is not written.*Merge.*fc1"):
        sf.save(model, tmp_path / "model")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "change", [{"width": 10**6}, {"blocks": 10**9}, {"d_state": 10**10}, {"colour": 3}], ids=str
)
def test_a_header_is_checked_against_its_tensors(change, tmp_path):
    model = tiny_mambasr()
    header = {"version": 1, "model": "mambasr", "config": model.config | change}
    contents = safetensors.torch.save(model.state_dict(), {"scanfuse": json.dumps(header)})
    (tmp_path / "a").write_bytes(contents)
    with pytest.raises(ValueError, match=r"does not fit the weights: .*(far more|colour)"):
        sf.load(tmp_path / "a")


def test_a_later_format_is_refused(tmp_path):
    safetensors.torch.save_file({}, tmp_path / "new", {"scanfuse": '{"version": 2}'})
    with pytest.raises(ValueError, match="needs a newer scanfuse"):
        sf.load(tmp_path / "new")


def test_the_shipped_model():
    model = sf.load("mambasr-tiny")
    assert model.config["groups"] > 0 and model.config["fft_conv"]
    assert 4 * sum(p.numel() for p in model.parameters()) < 2_000_000
