"""Image files through `upscale` and `restore`."""

import os

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms, ImageOps

import scanfuse as sf
from scanfuse.data import images
from tests.pictures import load, save, save_png16, scene
from tests.support import tiny_c2ssm, tiny_mambasr


@pytest.fixture(scope="module")
def unchanging():
    model = tiny_c2ssm()
    for parameter in model.output_proj.parameters():
        parameter.detach().zero_()
    return model


@pytest.fixture
def passed_through(unchanging, tmp_path):
    def run(path):
        sf.restore(path, tmp_path / "out", weights=unchanging)
        return tmp_path / "out" / path.name

    return run


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
@pytest.mark.parametrize("top", [255, 65535])
def test_16_bits_stay_16_bits(passed_through, tmp_path, channels, top):
    pixels = np.random.default_rng(0).integers(1, top + 1, (5, 7, channels), np.uint16)
    result = images.read_image(passed_through(save_png16(tmp_path / "a.png", pixels)))
    assert result.samples.dtype == np.uint16
    assert np.array_equal(result.samples, pixels)
    assert result.rgb().max() <= top / 65535 + 1e-7


@pytest.mark.parametrize(
    ("suffix", "mode"),
    [
        (".png", "L"),
        (".png", "LA"),
        (".png", "RGBA"),
        (".bmp", "RGB"),
        (".bmp", "L"),
        (".tif", "RGBA"),
        (".tiff", "LA"),
        (".tif", "L"),
        (".webp", "RGB"),
        (".webp", "RGBA"),
        (".tga", "RGBA"),
        (".ppm", "RGB"),
        (".pgm", "L"),
    ],
)
def test_formats_and_channels_are_kept(passed_through, tmp_path, suffix, mode):
    image = Image.fromarray(np.dstack([scene(), scene(seed=1)[..., 0] | 1])).convert(mode)
    image.save(source := tmp_path / f"a{suffix}", lossless=True)
    with Image.open(passed_through(source)) as result, Image.open(source) as original:
        assert result.format == original.format
        assert result.mode == mode or (suffix, result.mode) == (".bmp", "P")  # of grays
        assert np.array_equal(result.convert(mode), image)


def test_a_misnamed_file_keeps_its_real_format(passed_through, tmp_path):
    with Image.open(passed_through(save(tmp_path / "a.jpg", scene(), format="png"))) as result:
        assert result.format == "PNG"


@pytest.mark.parametrize("kind", ["alpha", "palette", "colour key"])
def test_transparency_leaves_no_dark_fringe(tmp_path, kind):
    inside = np.pad(np.ones((8, 8), np.uint8), 6)
    rgb = inside[..., None] * np.uint8([250, 220, 200])
    if kind == "alpha":
        save(tmp_path / "a.png", np.dstack([rgb, 255 * inside]))
    elif kind == "palette":
        image = Image.fromarray(inside)
        image.putpalette([0, 0, 0, 250, 220, 200])
        image.save(tmp_path / "a.png", transparency=0)
    else:
        save(tmp_path / "a.png", rgb, transparency=(0, 0, 0))
    sf.upscale(tmp_path / "a.png", tmp_path / "b.png", 3)
    result = load(tmp_path / "b.png").astype(int)
    assert (result[0, 0, 3], result[30, 30, 3]) == (0, 255)
    assert np.abs(result[result[..., 3] > 0][:, :3] - [250, 220, 200]).max() < 8


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_once(passed_through, tmp_path, orientation, suffix):
    exif = Image.Exif()
    exif[0x0112] = orientation
    source = save(
        tmp_path / f"a{suffix}", scene(), exif=exif, quality=98, subsampling=0, lossless=True
    )
    with Image.open(passed_through(source)) as result, Image.open(source) as original:
        assert result.getexif().get(0x0112, 1) == 1
        assert (
            np.abs(np.asarray(result, int) - np.asarray(ImageOps.exif_transpose(original))).mean()
            < 3
        )


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".tif", ".webp"])
def test_the_colour_profile_is_kept(passed_through, tmp_path, suffix):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    with Image.open(
        passed_through(save(tmp_path / f"a{suffix}", scene(), icc_profile=profile))
    ) as result:
        assert result.info["icc_profile"] == profile


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_becomes_rgb(passed_through, tmp_path, suffix):
    image = Image.new("CMYK", (16, 16), (0, 200, 100, 50))
    image.save(source := tmp_path / f"a{suffix}", icc_profile=bytes(16) + b"CMYK" + bytes(200))
    with Image.open(passed_through(source)) as result:
        assert result.mode == "RGB" and not result.info.get("icc_profile")
        assert np.abs(np.asarray(result, int) - [205, 44, 125]).max() < 4


@pytest.mark.parametrize(
    ("sides", "request_", "size"),
    [
        ((719, 1279), {"scale": 1}, (719, 1279)),
        ((5, 3), {"scale": 4}, (20, 12)),
        ((1, 1), {"size": (2, 3)}, (2, 3)),
        ((53, 37), {"scale": 2.5}, (133, 93)),
    ],
)
def test_exact_sizes(tmp_path, sides, request_, size):
    sf.upscale(
        save(tmp_path / "a.png", scene(*sides)),
        tmp_path / "b.jpg",
        **request_,
        weights=tiny_mambasr(),
    )
    assert load(tmp_path / "b.jpg").shape == (*size, 3)


def test_an_untidy_folder(tmp_path):
    source, good = tmp_path / "in", ["größe 写真.png", "B.JPG", "sub/c.png"]
    for name in good:
        save(source / name, scene())
    (source / "notes.txt").write_text("not an image")
    (source / "._B.JPG").write_text("left by macOS")
    (source / "empty.png").touch()
    for name, whole in (("cut.png", good[0]), ("cut.jpg", good[1])):
        (source / name).write_bytes((source / whole).read_bytes()[:-60])
    Image.fromarray(scene()).save(
        source / "pages.tif", save_all=True, append_images=[Image.fromarray(scene())]
    )
    for _ in range(2):  # the first run's results are inside the source, and are not inputs
        outcome = sf.upscale(source, source / "big", 2, force=True)
        assert set(outcome.failed) == {
            str(source / n) for n in ("cut.png", "cut.jpg", "empty.png", "pages.tif")
        }
        assert {p for p in (source / "big").rglob("*") if p.is_file()} == {
            source / "big" / n for n in good
        }


def test_nothing_is_replaced_without_force(tmp_path):
    source, other = save(tmp_path / "a.png", scene()), save(tmp_path / "b.png", scene(seed=1))
    for target, reason in ((source, "is the input"), (tmp_path, "is the input"), (other, "exists")):
        with pytest.raises(FileExistsError, match=reason):
            sf.upscale(source, target, 2)
    assert np.array_equal(load(source), scene()) and np.array_equal(load(other), scene(seed=1))
    sf.upscale(source, source, 2, force=True)
    assert load(source).shape == (48, 64, 3)


@pytest.mark.parametrize(("suffix", "limit"), [(".webp", 16_383), (".jpg", 65_500)])
def test_a_formats_limit_is_found_before_the_model_runs(tmp_path, suffix, limit):
    model, source = tiny_mambasr(), save(tmp_path / "a.png", scene())
    target = save(tmp_path / f"b{suffix}", scene())
    before = target.read_bytes()
    with (
        model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran")),
        pytest.raises(ValueError, match=f"ends at {limit} pixels a side"),
    ):
        sf.upscale(source, target, size=(24, limit + 1), weights=model, force=True)
    assert target.read_bytes() == before and set(tmp_path.iterdir()) == {source, target}


@pytest.mark.parametrize("size", [(20, 20), (60, 20), (120, 20)])
@pytest.mark.parametrize("turned", [False, True])
def test_an_axis_that_shrinks_is_filtered(tmp_path, size, turned):
    stripes = np.tile(np.uint8([255, 0, 0]), (60, 20))
    source = save(tmp_path / "a.png", stripes.T if turned else stripes)
    sf.upscale(source, tmp_path / "b.png", size=size[::-1] if turned else size)
    result = load(tmp_path / "b.png").T if turned else load(tmp_path / "b.png")
    assert result.shape == size and np.abs(result[:, 3:-3].astype(int) - 85).max() <= 2


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".bmp"])
def test_the_printed_size_stays(tmp_path, suffix):
    source = save(tmp_path / f"a{suffix}", scene(), dpi=(300, 200))
    sf.upscale(source, target := tmp_path / f"b{suffix}", (2, 3), weights=tiny_mambasr())
    with Image.open(target) as result:
        assert tuple(map(float, result.info["dpi"])) == pytest.approx((900, 400), rel=1e-3)


def test_no_picture_of_a_folder_is_passed_over(tmp_path):
    source, done = tmp_path / "in", ["a.jfif", "b.avif", "c.gif", "linked/d.png", "no suffix"]
    (source / "linked").parent.mkdir()
    (source / "linked").symlink_to(save(tmp_path / "elsewhere" / "d.png", scene()).parent)
    (source / "loop").symlink_to(source)
    for name in done:
        save(source / name, scene(), format=None if "." in name else "png")
    (source / "e.heic").write_bytes(b"\0\0\0\x18ftypheic\0\0\0\0mif1heic")
    save(source / "f.NEF", scene(), format="tiff")  # whose first page is a preview
    save(source / "g.jp2", scene())
    (source / "h.png").symlink_to("gone.png")
    os.mkfifo(source / "i.png")
    outcome = sf.upscale(source, tmp_path / "out", 2, weights=tiny_mambasr())
    assert outcome.written == [str(tmp_path / "out" / name) for name in done]
    assert all(load(path).shape[:2] == (48, 64) for path in outcome.written)
    causes = {"e.heic": "HEIC", "f.NEF": "NEF", "g.jp2": "JP2", "h.png": "No such", "i.png": "pipe"}
    assert set(outcome.failed) == {str(source / name) for name in causes}
    assert all(cause in outcome.failed[str(source / name)] for name, cause in causes.items())


def test_alpha_is_not_dropped_for_jpeg(tmp_path):
    with pytest.raises(ValueError, match="alpha"):
        sf.upscale(save(tmp_path / "a.png", np.full((4, 4, 4), 9, np.uint8)), tmp_path / "b.jpg", 2)


def test_nan_is_an_error(tmp_path):
    model = tiny_mambasr()
    model.fc1.bias.detach()[0] = torch.nan
    with pytest.raises(FloatingPointError, match="NaN"):
        sf.upscale(save(tmp_path / "a.png", scene()), tmp_path / "b.png", 2, weights=model)
    assert not (tmp_path / "b.png").exists()


def test_too_large_a_result_is_refused(tmp_path):
    with pytest.raises(
        MemoryError, match=r"to 3200000x2400000 needs about [\d.]+ GiB, and .* is free"
    ):
        sf.upscale(save(tmp_path / "a.png", scene()), tmp_path / "b.png", 100_000)


def test_restore_needs_its_own_kind_of_weights(tmp_path):
    with pytest.raises(ValueError, match=r"restore needs --weights.*scanfuse train c2ssm"):
        sf.restore(tmp_path / "a.png", tmp_path / "b.png")
    with pytest.raises(ValueError, match="weights must be a c2ssm model's"):
        sf.restore(tmp_path / "a.png", tmp_path / "b.png", weights="mambasr-tiny")
