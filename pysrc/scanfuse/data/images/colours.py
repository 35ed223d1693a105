"""Colour profiles, and conversion through them by Little CMS."""

import struct
from typing import Any

import numpy as np

from scanfuse.data.images.picture import Picture

_SRGB_POINTS = (0.3127, 0.329, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)  # white, red, green, blue
_PNG_UNIT = 100_000


def space_of(profile: bytes | None) -> str:
    """Such as "rgb", "gray" or "cmyk"."""
    return (profile or b"")[16:20].decode("latin-1").strip().lower()


def requantise(samples: np.ndarray, dtype: Any) -> np.ndarray:
    if samples.dtype == dtype:
        return samples
    factor = np.float32(np.iinfo(dtype).max / np.iinfo(samples.dtype).max)
    return (samples * factor).round().astype(dtype)


def to_srgb(colours: np.ndarray, space: str, profile: bytes | None, dtype: Any) -> np.ndarray:
    """Without a profile that works, as viewers do: CMYK by the plain formula, the rest as it is."""
    import imagecodecs

    if profile and space_of(profile) == space:
        settings: Any = {"colorspace": space, "planar": False, "outdtype": dtype}
        # Its lookup tables for speed are off by several levels in the shadows.
        settings["flags"] = imagecodecs.CMS.FLAGS.NOOPTIMIZE
        srgb = imagecodecs.cms_profile("srgb")
        try:
            planes = np.array(colours[..., 0] if space == "gray" else colours, order="C")
            return imagecodecs.cms_transform(planes, profile, srgb, **settings)
        except imagecodecs.CmsError:
            pass
    if space == "cmyk":
        top = np.iinfo(dtype).max
        paper = (top - colours).astype(np.float32)
        return (paper[..., :3] * paper[..., 3:] / top).round().astype(dtype)
    return colours[..., [0, 0, 0]] if space == "gray" else colours


def lab_to_srgb(lab: np.ndarray, dtype: Any) -> np.ndarray:
    """From floats: L* up to 100, under D50."""
    import imagecodecs

    return to_srgb(lab, "lab", imagecodecs.cms_profile("lab4"), dtype)


def is_srgb_code(primaries: int, transfer: int) -> bool:
    """Whether viewers show these codes of ITU-T H.273 as sRGB. 2 is "not stated"."""
    return primaries in (1, 2) and transfer in (1, 2, 6, 13)


def profile_of(picture: Picture) -> bytes | None:
    """Its own, or one that says what a PNG's gamma and primaries say."""
    import imagecodecs

    chunks = picture.colour_chunks
    if picture.profile or b"sRGB" in chunks or b"cICP" in chunks:
        return picture.profile
    points = _SRGB_POINTS
    if b"cHRM" in chunks:
        points = tuple(value / _PNG_UNIT for value in struct.unpack(">8I", chunks[b"cHRM"]))
    stored = int.from_bytes(chunks.get(b"gAMA", b""))
    gamma = _PNG_UNIT / stored if stored else 2.2
    if abs(gamma - 2.2) < 0.01 and np.allclose(points, _SRGB_POINTS, atol=1e-3):
        return None  # how old writers say sRGB
    settings: Any = {"gamma": gamma} if stored else {"transferfunction": "srgb"}
    if not picture.is_gray:
        settings |= {"whitepoint": points[:2], "primaries": points[2:]}
    try:
        return imagecodecs.cms_profile("gray" if picture.is_gray else "rgb", **settings)
    except imagecodecs.CmsError:  # impossible primaries, which viewers pass over
        return None
