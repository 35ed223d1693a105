"""Reads an image file as viewers show it, or says why not."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from scanfuse.data.files import PathLike
from scanfuse.data.images import colours, formats, jpeg, png, tiff
from scanfuse.data.images.picture import Picture

_BY_PILLOW = ("avif", "gif", "webp", "targa")
_ORIENTATION = 0x0112
_THUMBNAIL_OR_MASK = 0b101  # of a TIFF page's type
# Each unit of resolution in inches, by name or by EXIF's number.
_UNITS = {"in": 1, "inch": 1, 2: 1, "cm": png.METRE / 100, 3: png.METRE / 100, "m": png.METRE}


def _unread(path: Path, name: str) -> ValueError:
    return ValueError(
        f"{path} is in the {name} format, which is not read; export it as PNG or TIFF"
    )


def _sniff(path: Path) -> str | None:
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise ValueError(f"{path} is a device or a pipe, and a file is needed")
    with path.open("rb") as file:
        kind = formats.sniff(file.read(formats.SIGNATURE_BYTES))
    suffix = path.suffix.lower()
    if kind == "heif" or suffix in formats.RAW or (not kind and suffix in formats.OTHERS):
        raise _unread(path, "HEIC" if kind == "heif" else suffix[1:].upper())
    return kind or ("targa" if suffix == ".tga" else None)  # which has no signature


def _check_single(path: Path, frames: int) -> None:
    if frames > 1:
        raise ValueError(f"{path} has several frames or pages; save each as a file of its own")


def _line(error: object) -> str:
    return "; ".join(dict.fromkeys(str(error).strip().splitlines()))


def _open(path: Path) -> Any:
    """At its one full-sized image."""
    import OpenImageIO as oiio

    name = str(path.absolute())
    if name != name.encode(errors="replace").decode():
        raise ValueError(f"the name {name!a} is not UTF-8; rename it")
    hints = oiio.ImageSpec()
    hints["oiio:UnassociatedAlpha"] = 1
    file = oiio.ImageInput.open(name, hints)
    if file is None:
        raise ValueError(f"{path} is not a readable image: {_line(oiio.geterror())}")
    if file.format_name() not in formats.FORMATS:
        raise _unread(path, file.format_name())
    if file.format_name() == "tiff":
        pages: list[int] = []
        number = 0
        while len(pages) < 2 and file.seek_subimage(number, 0):
            if not file.spec().get_int_attribute("tiff:subfiletype") & _THUMBNAIL_OR_MASK:
                pages.append(number)
            number += 1
        file.geterror()
        _check_single(path, len(pages))
        if not pages:
            raise ValueError(f"{path} has only a thumbnail as its page; export it as a plain TIFF")
        file.seek_subimage(pages[0], 0)
    return file


@contextmanager
def _open_in_pillow(path: Path) -> Iterator[Any]:
    from PIL import Image

    try:
        with Image.open(path) as image:
            yield image
    except (OSError, SyntaxError, RuntimeError, IndexError, Image.DecompressionBombError) as error:
        raise ValueError(f"{path} is not a readable image: {_line(error)}") from error


def _turned(orientation: int) -> bool:
    return orientation in range(5, 9)


def read_size(path: PathLike) -> tuple[int, int]:
    """The upright (H, W), from the header alone."""
    path = Path(path)
    if _sniff(path) in _BY_PILLOW:
        with _open_in_pillow(path) as image:
            (width, height), orientation = image.size, image.getexif().get(_ORIENTATION)
    else:
        spec = _open(path).spec()
        width, height, orientation = spec.width, spec.height, spec.get_int_attribute("Orientation")
    return (width, height) if _turned(orientation) else (height, width)


def _inches(size: Any, across: Any, down: Any, unit: Any) -> tuple[float, float] | None:
    if unit not in _UNITS or not all(0 < float(dots or 0) < 1e7 for dots in (across, down)):
        return None
    return size[0] / float(down) * _UNITS[unit], size[1] / float(across) * _UNITS[unit]


def _exif_inches(size: Any, exif: Any) -> tuple[float, float] | None:
    return _inches(size, exif.get(0x011A), exif.get(0x011B), exif.get(0x0128, 2))


def _read_by_pillow(path: Path, kind: str) -> tuple[Picture, int]:
    with _open_in_pillow(path) as image:
        _check_single(path, 1 if kind == "jpeg" else getattr(image, "n_frames", 1))
        profile, exif = image.info.get("icc_profile"), image.getexif()
        mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
        samples = np.atleast_3d(image.convert(mode + "A" * image.has_transparency_data))
    if kind == "gif" and samples.shape[2] % 2 == 0 and samples[..., -1].min() == 255:
        samples = samples[..., :-1]
    if kind == "avif" and not profile:
        codes = re.search(rb"colrnclx\0(.)\0(.)", path.read_bytes(), re.DOTALL)
        if codes and not colours.is_srgb_code(*map(ord, codes.groups())):
            raise ValueError(f"{path} has HDR or wide colours; export it as PNG or TIFF")
    inches = _exif_inches(samples.shape, exif)
    return Picture(samples, kind, profile, inches=inches), exif.get(_ORIENTATION)


def _has_all_its_data(path: Path) -> bool:
    try:
        contents = jpeg.tidied(path.read_bytes())
    except ValueError:
        return False
    with tempfile.TemporaryDirectory() as folder:  # OpenImageIO reads only files
        (copy := Path(folder, "tidied.jpg")).write_bytes(contents)
        file = _open(copy)
        file.read_image("uint8")
        error = file.geterror()
    return not error or bool(jpeg.UNTIDY.search(error))


def _decode(path: Path, file: Any) -> np.ndarray:
    spec = file.spec()
    samples = file.read_image(file.current_subimage(), 0, 0, spec.nchannels, spec.format)
    error = _line(file.geterror())  # a truncated JPEG still gives pixels
    if samples is not None and file.format_name() == "jpeg" and jpeg.UNTIDY.search(error):
        error = "" if _has_all_its_data(path) else "some of its data is missing"
    if error or samples is None:
        raise ValueError(f"{path} is damaged: {error}")
    return samples


def _read_by_oiio(path: Path) -> tuple[Picture, int]:
    file = _open(path)
    spec, kind = file.spec(), file.format_name()
    if str(spec.format) not in ("uint8", "uint16"):
        if kind == "jpeg":  # a phone's Ultra HDR, whose plain picture Pillow reads
            return _read_by_pillow(path, kind)
        raise ValueError(f"{path} has {spec.format} pixels; unsigned of up to 16 bits are needed")
    chunks, frames = png.read_chunks(path) if kind == "png" else ({}, 1)
    _check_single(path, frames)
    profile = bytes(spec["ICCProfile"]) if "ICCProfile" in spec else None
    samples = _decode(path, file)  # which notices lost data, where the readers below would pad
    if kind == "tiff":
        samples = tiff.read_page(path, file.current_subimage(), profile, samples)
    elif profile and spec.get("jpeg:ColorSpace") in ("CMYK", "YCbCrK"):
        samples = jpeg.read_cmyk(path, profile)
    across, down = (spec.get(f"{axis}Resolution") for axis in "XY")
    inches = _inches(samples.shape, across, down, spec.get("ResolutionUnit"))
    if kind == "jpeg" and inches is None and across:  # a JFIF header without a unit hides EXIF's
        inches = _exif_inches(samples.shape, jpeg.read_exif(path))
    return Picture(samples, kind, profile, chunks, inches), spec.get_int_attribute("Orientation")


def read_image(path: PathLike) -> Picture:
    path = Path(path)
    kind = _sniff(path)
    picture, orientation = (
        _read_by_pillow(path, kind) if kind in _BY_PILLOW else _read_by_oiio(path)
    )
    if colours.space_of(picture.profile) != ("gray" if picture.is_gray else "rgb"):
        picture.profile = None  # it has been applied, or viewers would pass it over
    if _turned(orientation):
        picture.samples = picture.samples.swapaxes(0, 1)
        picture.inches = picture.inches and picture.inches[::-1]
    if orientation in range(1, 9):
        picture.samples = np.flip(picture.samples, [(), (1,), (0, 1), (0,)][(orientation - 1) % 4])
    return picture
