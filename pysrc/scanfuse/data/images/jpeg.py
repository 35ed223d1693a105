"""What OpenImageIO does not tell of a JPEG: its inks, its EXIF, and whether it has lost pixels."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from scanfuse.data.images import colours

# libjpeg's warnings after which every pixel is still decoded.
UNTIDY = re.compile(
    r"extraneous bytes before marker|Invalid SOS parameters|unknown JFIF revision"
    r"|Unknown Adobe color transform|bad ICC marker"
)
_MARKER = re.compile(rb"\xff[^\x00\x01\xd0-\xd8\xff]")  # those with a length, and the end
_END = b"\xff\xd9"
_SCAN, _SEQUENTIAL = 0xDA, (0xC0, 0xC1, 0xC9)
_REMARKS = (*range(0xE0, 0xF0), 0xFE)


def tidied(contents: bytes) -> bytes:
    """Its scans and tables alone, with regular headers. libjpeg reports only its first warning,
    so one about the header would hide a later one about lost data."""
    parts, position, sequential, in_scan = [contents[:2]], 2, False, False
    while marker := _MARKER.search(contents, position):
        start, kind = marker.start(), marker[0][1]
        if in_scan:
            parts.append(contents[position:start])
        if marker[0] == _END:
            return b"".join([*parts, _END])
        position = start + 2 + int.from_bytes(contents[start + 2 : start + 4])
        segment, in_scan = contents[start:position], kind == _SCAN
        sequential |= kind in _SEQUENTIAL
        if in_scan and sequential:
            segment = segment[:-3] + bytes([0, 63, 0])  # all the coefficients, all their bits
        if kind not in _REMARKS:
            parts.append(segment)
    raise ValueError("it ends before its last marker")


def read_cmyk(path: Path, profile: bytes | None) -> np.ndarray:
    from PIL.JpegImagePlugin import JpegImageFile

    try:
        with JpegImageFile(path) as image:
            return colours.to_srgb(np.asarray(image), "cmyk", profile, np.uint8)
    except (SyntaxError, OSError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def read_exif(path: Path) -> Any:
    from PIL.JpegImagePlugin import JpegImageFile

    try:
        with JpegImageFile(path) as image:
            return image.getexif()
    except (SyntaxError, OSError):  # the pixels are whole, and matter more
        return {}
