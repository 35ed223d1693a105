"""Writes a picture in a format that can hold it."""

import dataclasses
import io
import math
from pathlib import Path
from typing import Any

import numpy as np

from scanfuse.data import files
from scanfuse.data.files import PathLike
from scanfuse.data.images import colours, png, tiff
from scanfuse.data.images.formats import FORMATS, SUFFIXES, Format
from scanfuse.data.images.picture import Picture

_PILLOW: dict[str, dict[str, Any]] = {
    "jpeg": {"format": "JPEG", "quality": 95, "subsampling": 0},
    "webp": {"format": "WEBP", "lossless": True, "quality": 20, "exact": True},
    "avif": {"format": "AVIF", "quality": 95, "subsampling": "4:4:4", "speed": 8},
    "gif": {"format": "GIF"},
    "targa": {"format": "TGA", "rle": True},
    "bmp": {"format": "BMP"},
}
_MOST_DPI = 65_535  # in a JPEG's header


def check_writable(
    picture: Picture, size: tuple[int, int], path: PathLike, file_format: str | None = None
) -> str:
    """Whether a picture like this, of that size, can be written. Returns `file_format`, or else
    the format of the path's suffix."""
    name = file_format or SUFFIXES.get(Path(path).suffix.lower(), "")
    if name not in FORMATS:
        why = f"cannot be written as {name}, and " if name else ""
        raise ValueError(f"{path} {why}must end in one of {', '.join(SUFFIXES)}")
    files.check_replaceable(Path(path))
    kind, codes = FORMATS[name], picture.colour_chunks.get(b"cICP")
    if max(size) > kind.longest or (name == "bmp" and 4 * math.prod(size) >= 2**32):
        limit = "4 GiB" if name == "bmp" else f"{kind.longest} pixels a side"
        raise ValueError(
            f"{path} cannot hold {size[1]}x{size[0]}: {name} ends at {limit}; use .tif"
        )
    if picture.has_alpha and not kind.alpha:
        raise ValueError(f"{path} cannot hold the image's alpha channel; use .png")
    if name != "png" and codes and not (picture.profile or colours.is_srgb_code(*codes[:2])):
        raise ValueError(f"{path} cannot hold the image's HDR or wide colours; use .png")
    return name


def _fitted(picture: Picture, kind: Format) -> Picture:
    """In a depth, channels and colours that the format has."""
    samples, profile = picture.samples, colours.profile_of(picture)
    widened = picture.is_gray and samples.shape[2] not in kind.gray
    if widened or (profile and not kind.profile):
        space, count = ("gray", 1) if picture.is_gray else ("rgb", 3)
        shades = colours.to_srgb(samples[..., :count], space, profile, samples.dtype)
        shades = shades if widened else shades[..., :count]
        samples, profile = np.dstack([shades, samples[..., count:]]), None
    if not kind.deep:
        samples = colours.requantise(samples, np.uint8)
    return dataclasses.replace(picture, samples=samples, profile=profile)


def _by_pillow(picture: Picture, name: str) -> bytes:
    from PIL import Image

    settings, file, samples = dict(_PILLOW[name]), io.BytesIO(), picture.samples
    if picture.profile:
        settings["icc_profile"] = picture.profile
    if name == "bmp":
        settings["dpi"] = 0, 0  # Pillow would make one up
    if dpi := picture.dpi:  # EXIF holds fractions, and is all that WebP and AVIF have
        settings["exif"] = exif = Image.Exif()
        exif.update({0x011A: dpi[0], 0x011B: dpi[1], 0x0128: 2})
        if max(dpi) <= _MOST_DPI:
            settings["dpi"] = dpi
    Image.fromarray(samples[..., 0] if samples.shape[2] == 1 else samples).save(file, **settings)
    return file.getvalue()


def _encode(picture: Picture, name: str) -> bytes:
    import imagecodecs

    if name == "png":
        return png.encode(picture)
    picture = _fitted(picture, FORMATS[name])
    samples, (height, width) = picture.samples, picture.size
    if name == "tiff":
        return tiff.encode(picture)
    if name == "pnm":
        header = (
            f"P{5 if picture.is_gray else 6}\n{width} {height}\n{np.iinfo(samples.dtype).max}\n"
        )
        return header.encode() + samples.astype(samples.dtype.newbyteorder(">")).tobytes()
    if name == "bmp" and picture.has_alpha:  # Pillow's header would not say that it is alpha
        dots = picture.dpi and round(picture.dpi[0] * png.METRE)
        return bytes(imagecodecs.bmp_encode(samples, ppm=dots))
    return _by_pillow(picture, name)


def write_image(picture: Picture, path: PathLike, file_format: str | None = None) -> None:
    name = check_writable(picture, picture.size, path, file_format)
    picture = dataclasses.replace(picture, samples=np.ascontiguousarray(picture.samples))
    try:
        contents = _encode(picture, name)
    except (RuntimeError, ValueError, OSError) as error:
        raise OSError(f"{path} cannot be written: {error}") from error
    files.write(path, contents)
