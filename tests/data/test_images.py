"""Pictures are read as viewers show them, and written so that viewers show the same."""

import io
import struct

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageCms, PngImagePlugin

from scanfuse.data.images import read_image, read_size, write_image
from scanfuse.data.images.formats import FORMATS
from tests.pictures import cmyk_profile, load, save, scene

RGB, GRAY, ALPHA = scene(), scene()[..., :1], scene(seed=1)[..., :1] | 1
NOISE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
PALETTE = NOISE.reshape(-1, 3)[:256]


def _deep(samples):
    return samples * np.uint16(257)


def _gap(samples, expected):
    assert samples.shape == np.shape(expected)
    return np.abs(samples.astype(int) - expected).max()


def _shown(path):
    """In sRGB, by Pillow's colour management."""
    with Image.open(path) as image:
        if not (profile := image.info.get("icc_profile")):
            return np.asarray(image.convert("RGB"))
        exact = {"outputMode": "RGB", "flags": ImageCms.Flags.NOOPTIMIZE}
        srgb = ImageCms.createProfile("sRGB")
        return np.asarray(ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, **exact))


def _srgb(linear):
    return 255 * np.where(linear > 0.0031308, 1.055 * linear ** (1 / 2.4) - 0.055, 12.92 * linear)


def _png(path, pixels, **chunks):
    info = PngImagePlugin.PngInfo()
    for kind, body in chunks.items():
        info.add(kind.encode(), body)
    return save(path, pixels, pnginfo=info)


def _converted(source, suffix):
    write_image(read_image(source), target := source.with_name(f"result{suffix}"))
    return target


WHITE, INKS = {"photometric": "miniswhite"}, {"photometric": "separated"}
INDEXED = {"photometric": "palette", "colormap": _deep(PALETTE.T)}
TIFFS = {  # what is stored, how, and what it shows
    "white is zero": (~GRAY[..., 0], WHITE, GRAY),
    "white is zero, 16 bits": (_deep(~GRAY[..., 0]), WHITE, _deep(GRAY)),
    "white is zero, 1 bit": (GRAY[..., 0] < 99, WHITE, (GRAY >= 99) * np.uint8(255)),
    "white is zero, turned": (~GRAY[..., 0].T, WHITE | {"extratags": [(274, "H", 1, 5)]}, GRAY),
    "4 bits": (GRAY[..., 0] // 17, {"bitspersample": 4}, GRAY // 17 * 17),
    "planes": (RGB.transpose(2, 0, 1), {"photometric": "rgb", "planarconfig": "separate"}, RGB),
    "big-endian tiles": (_deep(RGB) // 3, {"byteorder": ">", "tile": (16, 16)}, _deep(RGB) // 3),
    "palette": (GRAY[..., 0], INDEXED, PALETTE[GRAY[..., 0]]),
    "CMYK, 16 bits": (_deep(np.dstack([~RGB, 0 * GRAY])), INKS, _deep(RGB)),
    "CMYK and alpha": (
        np.dstack([~RGB, 0 * GRAY, ALPHA]),
        INKS | {"extrasamples": [2]},
        np.dstack([RGB, ALPHA]),
    ),
    "premultiplied": (
        np.uint8([[[40, 20, 10, 51]]]),
        {"photometric": "rgb", "extrasamples": [1]},
        np.uint8([[[200, 100, 50, 51]]]),
    ),
}


@pytest.mark.parametrize("kind", TIFFS)
def test_kinds_of_tiff(tmp_path, kind):
    stored, options, shown = TIFFS[kind]
    tifffile.imwrite(tmp_path / "a.tif", stored, **options)
    picture = read_image(tmp_path / "a.tif")
    assert picture.samples.dtype == shown.dtype and np.array_equal(picture.samples, shown)
    assert read_size(tmp_path / "a.tif") == shown.shape[:2]


@pytest.mark.parametrize(
    ("suffix", "mode"), [(".tif", "PA"), (".tif", "YCbCr"), (".tga", "P"), (".bmp", "P")]
)
def test_kinds_that_pillow_writes(tmp_path, suffix, mode):
    pixels = np.dstack([RGB, ALPHA]) if mode == "PA" else RGB
    Image.fromarray(pixels).convert(mode).save(path := tmp_path / f"a{suffix}", compression="raw")
    shown = Image.fromarray(pixels).convert(mode).convert("RGBA" if mode == "PA" else "RGB")
    assert _gap(read_image(path).samples, np.asarray(shown)) <= 2


@pytest.mark.parametrize(
    ("stored", "options", "cause"),
    [
        (RGB.astype(np.float32), {}, "float pixels"),
        (RGB.astype(np.int16), {}, "int16 pixels"),
        (RGB, {"photometric": "minisblack", "planarconfig": "contig"}, "not all are colour"),
    ],
)
def test_tiffs_that_are_no_pictures(tmp_path, stored, options, cause):
    tifffile.imwrite(tmp_path / "a.tif", stored, **{"photometric": "rgb"} | options)
    with pytest.raises(ValueError, match=cause):
        read_image(tmp_path / "a.tif")


@pytest.mark.parametrize("bits", [8, 16])
def test_lab(tmp_path, bits):
    lab = np.array([[[100, 0, 0], [50, 0, 0], [60, 30, 20], [40, -10, -25]]], float)
    f = (lab[..., :1] + 16) / 116 + lab[..., [1, 0, 2]] * [1 / 500, 0, -1 / 200]
    from_d50 = [[3.1339, -1.6169, -0.4906], [-0.9788, 1.9161, 0.0335], [0.0719, -0.229, 1.4052]]
    shown = _srgb(f**3 * [0.9642, 1, 0.8252] @ np.transpose(from_d50))
    top = 2**bits - 1
    chroma = lab[..., 1:] * (top + 1) / 256
    stored = (
        np.dstack([lab[..., :1] * top / 100, chroma]).round().astype(int).astype(f"u{bits // 8}")
    )
    tifffile.imwrite(tmp_path / "a.tif", stored, photometric="cielab")
    assert np.abs(read_image(tmp_path / "a.tif").samples / top * 255 - shown).max() < 1.5


@pytest.mark.parametrize("suffix", [".jpg", ".tif"])
def test_cmyk_goes_through_its_profile(tmp_path, suffix):
    inks = Image.frombytes("CMYK", (32, 24), np.dstack([RGB, ALPHA // 4]).tobytes())
    inks.save(source := tmp_path / f"a{suffix}", icc_profile=cmyk_profile())
    assert _gap(_shown(source), np.asarray(inks.convert("RGB"))) > 40
    assert _gap(_shown(_converted(source, ".png")), _shown(source)) <= 1


@pytest.mark.parametrize("suffix", [".webp", ".png", ".tif", ".bmp", ".tga", ".pgm"])
@pytest.mark.parametrize("said_by", ["profile", "gamma"])
def test_linear_gray_looks_the_same_in_any_format(tmp_path, suffix, said_by):
    if said_by == "profile":
        profile = imagecodecs.cms_profile("gray", gamma=1.0)
        source = save(tmp_path / "a.png", GRAY[..., 0], icc_profile=profile)
    else:
        source = _png(tmp_path / "a.png", GRAY[..., 0], gAMA=(100_000).to_bytes(4))
    result = _converted(source, suffix)
    if (suffix, said_by) == (".png", "gamma"):
        with Image.open(result) as image:
            assert image.info["gamma"] == 1 and np.array_equal(image, GRAY[..., 0])
    else:
        assert _gap(_shown(result), _srgb(GRAY / 255).round().repeat(3, 2)) <= 1


def test_a_pngs_primaries_are_kept(tmp_path):
    swapped = 31270, 32900, 30000, 60000, 64000, 33000, 15000, 6000  # sRGB's red and green
    source = _png(tmp_path / "a.png", RGB, cHRM=struct.pack(">8I", *swapped))
    with Image.open(_converted(source, ".png")) as result:
        assert result.info["chromaticity"] == pytest.approx([n / 1e5 for n in swapped])
    for suffix in (".tif", ".bmp"):  # with a profile, and without
        assert _gap(_shown(_converted(source, suffix)), RGB[..., [1, 0, 2]]) <= 1


def test_hdr_stays_in_png(tmp_path):
    source = _png(tmp_path / "a.png", RGB, cICP=bytes([9, 16, 0, 1]))
    assert b"cICP\x09\x10\x00\x01" in _converted(source, ".png").read_bytes()
    with pytest.raises(ValueError, match="HDR or wide colours"):
        _converted(source, ".jpg")


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp", ".avif", ".bmp"])
def test_the_resolution_turns_with_the_picture_and_is_not_made_up(tmp_path, suffix):
    exif = Image.Exif()
    exif.update({0x0112: 6, 0x011A: 300, 0x011B: 150, 0x0128: 2})
    turned = read_image(_converted(save(tmp_path / "a.jpg", RGB, exif=exif), suffix))
    assert turned.dpi == pytest.approx((150, 300), rel=1e-3)
    assert read_image(_converted(save(tmp_path / "b.jpg", RGB), suffix)).dpi is None


def _before(marker, spare):
    return lambda whole: whole.replace(marker, spare + marker, 1)


UNTIDY = {
    "before the tables": _before(b"\xff\xdb", b"\0\0\0"),
    "before the scan": _before(b"\xff\xda", b"spare"),
    "before the end": _before(b"\xff\xd9", b"\1" * 40),
    "an odd scan header": lambda whole: whole.replace(b"\3\x11\0\x3f\0", b"\3\x11\0\0\0", 1),
    "a film after it": lambda whole: whole + b"\0\0\0\x18ftypmp42" + NOISE.tobytes(),
}


@pytest.mark.parametrize("kind", UNTIDY)
def test_an_untidy_jpeg_is_read_unless_it_has_lost_data(tmp_path, kind):
    whole, path = save(tmp_path / "whole.jpg", NOISE).read_bytes(), tmp_path / "a.jpg"
    assert UNTIDY[kind](whole) != whole
    path.write_bytes(UNTIDY[kind](whole))
    assert _gap(read_image(path).samples, load(tmp_path / "whole.jpg")) <= 1
    for broken in (UNTIDY[kind](whole)[:1500], UNTIDY[kind](whole[:1500] + whole[-2:])):
        path.write_bytes(broken)
        with pytest.raises(ValueError, match="is damaged"):
            read_image(path)


def test_a_phones_jpeg_with_a_gain_map(tmp_path):
    light = np.dstack([RGB / 128, np.ones_like(GRAY)]).astype(np.float16)
    (tmp_path / "a.jpg").write_bytes(imagecodecs.ultrahdr_encode(light))
    picture = read_image(tmp_path / "a.jpg")
    assert picture.file_format == "jpeg" and _gap(picture.samples, load(tmp_path / "a.jpg")) <= 1


@pytest.mark.parametrize("kind", [*FORMATS, "tiff lzw", "tiff jpeg"])
def test_a_cut_file_is_refused(tmp_path, kind):
    name, _, compression = kind.partition(" ")
    path = tmp_path / f"a{FORMATS[name].suffixes.split()[0]}"
    tifffile.imwrite(path, NOISE, compression=compression) if compression else save(path, NOISE)
    whole = path.read_bytes()
    for kept in (3, 20, len(whole) // 2, len(whole) - 40):
        path.write_bytes(whole[:kept])
        with pytest.raises(ValueError, match=r"is (damaged|not a readable image)"):
            read_image(path)


@pytest.mark.parametrize("steps", [(1, 4), (4, 1)])
def test_a_tiffs_thumbnail_is_passed_over(tmp_path, steps):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        for step in steps:
            file.write(RGB[::step, ::step], subfiletype=int(step > 1), metadata=None)
    assert np.array_equal(read_image(tmp_path / "a.tif").samples, RGB)


@pytest.mark.parametrize("suffix", [".png", ".gif", ".webp", ".avif", ".tif"])
def test_several_frames_are_refused(tmp_path, suffix):
    more = [Image.fromarray(scene(seed=1))]
    with pytest.raises(ValueError, match="several frames"):
        read_image(save(tmp_path / f"a{suffix}", RGB, save_all=True, append_images=more))
