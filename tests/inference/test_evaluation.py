import numpy as np
import pytest
import torch
from PIL import Image

import scanfuse as sf
from tests.pictures import load, pairs, save, scene
from tests.support import ROOT, tiny_c2ssm

color, metrics = (pytest.importorskip(f"skimage.{name}") for name in ("color", "metrics"))


@pytest.mark.parametrize(("scale", "jpeg"), [(2, None), (3.3, None), (2, 40), (2, 75), (2, 90)])
def test_the_shipped_model_beats_bicubic(tmp_path, scale, jpeg):
    with Image.open(ROOT / "examples" / "seeding_4k.jpg") as photo:
        photo.reduce(10).save(tmp_path / "photo.png")
    mean = sf.evaluate(tmp_path, scale=scale, jpeg=jpeg).mean
    assert mean.model["psnr"] > mean.baseline["psnr"] + (0 if jpeg else 0.5)
    assert mean.model["ssim"] > mean.baseline["ssim"]


def test_a_half_precision_costs_little(tmp_path):
    save(tmp_path / "set" / "0001.png", scene(62, 91))
    wide, narrow = (
        sf.evaluate(tmp_path / "set", scale=2, precision=precision).mean
        for precision in ("float32", "bfloat16")
    )
    assert narrow.model["psnr"] == pytest.approx(wide.model["psnr"], abs=0.05)
    assert narrow.baseline == wide.baseline
    with pytest.raises(ValueError, match="precision must be one of"):
        sf.evaluate(tmp_path / "set", scale=2, precision="int8")


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_the_precision_reaches_the_model(tmp_path, precision):
    model, seen = tiny_c2ssm(), []
    model.register_forward_pre_hook(lambda *_: seen.append(torch.is_autocast_enabled("cpu")))
    sf.evaluate(pairs(tmp_path / "set", 1), weights=model, precision=precision, device="cpu")
    source = save(tmp_path / "in.png", scene())
    sf.restore(source, tmp_path / "out.png", weights=model, precision=precision, device="cpu")
    assert seen == [precision == "bfloat16"] * 2


def test_pairs_are_scored_as_the_written_file_would_be(tmp_path):
    target = scene(62, 91)
    small = np.asarray(Image.fromarray(target[:60, :90]).resize((30, 20), Image.BICUBIC))
    save(tmp_path / "set" / "HR" / "0001.png", target)
    sf.upscale(save(tmp_path / "set" / "LR" / "0001x3.bmp", small), tmp_path / "result.png", 3)
    (row,) = sf.evaluate(tmp_path / "set").images
    a, b = (color.rgb2ycbcr(p)[3:57, 3:87, 0] for p in (target, load(tmp_path / "result.png")))
    assert row.protocol == "BT.601 luma, less a border of 3"
    assert row.model["psnr"] == pytest.approx(metrics.peak_signal_noise_ratio(a, b, data_range=255))


def test_c2ssm_is_scored_beside_its_input(tmp_path):
    result = sf.evaluate(pairs(tmp_path, 1), weights=tiny_c2ssm())
    assert (result.baseline, result.mean.protocol) == ("input", "RGB, no border")
    assert result.mean.baseline["psnr"] == pytest.approx(
        metrics.peak_signal_noise_ratio(scene(), scene() // 2)
    )


def test_problems_are_named(tmp_path):
    save(pairs(tmp_path) / "input" / "1.png", scene(24, 30))
    with pytest.raises(ValueError, match=r"1\.png are 30x24 and 32x24"):
        sf.evaluate(tmp_path, weights=tiny_c2ssm())
    with pytest.raises(ValueError, match="a scale is needed"):
        sf.evaluate(tmp_path / "gt")
    (tmp_path / "gt" / "2.png").unlink()
    with pytest.raises(ValueError, match=r"2\.png has no partner"):
        sf.evaluate(tmp_path)
