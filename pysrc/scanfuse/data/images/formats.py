"""The file formats: their names, and what each can hold."""

import re
from typing import NamedTuple


class Format(NamedTuple):
    suffixes: str
    longest: int = 2**31 - 1  # side
    deep: bool = False  # 16 bits
    alpha: bool = True
    profile: bool = True
    gray: tuple[int, ...] = (1, 2)  # the channel counts that need not become RGB


# By OpenImageIO's names.
FORMATS = {
    "png": Format(".png", 1_000_000, deep=True),
    "jpeg": Format(".jpg .jpeg .jfif .jpe", 65_500, alpha=False),
    "bmp": Format(".bmp", profile=False, gray=(1,)),
    "tiff": Format(".tif .tiff", deep=True),
    "webp": Format(".webp", 16_383, gray=()),
    "avif": Format(".avif", 16_384, gray=()),
    "gif": Format(".gif", 65_535, alpha=False, profile=False),
    "targa": Format(".tga", 65_535, profile=False),
    "pnm": Format(".ppm .pgm .pnm", deep=True, alpha=False, profile=False),
}
SUFFIXES = {suffix: name for name, kind in FORMATS.items() for suffix in kind.suffixes.split()}

# Pictures that get an error, so that a folder's are not passed over in silence.
RAW = {".dng", ".nef", ".nrw", ".cr2", ".cr3", ".arw", ".orf", ".raf", ".rw2", ".pef", ".srw"}
OTHERS = {".heic", ".heif", ".hif", ".jxl", ".jp2", ".j2k", ".jxr", ".psd", ".xcf", ".ico", ".svg"}
OTHERS |= {".exr", ".hdr", ".pfm", ".pbm", ".pam", ".pcx", ".dds", ".dpx", ".qoi", ".fits", ".dcm"}

SIGNATURE_BYTES = 32
_SIGNATURES = {
    "png": rb"\x89PNG\r\n",
    "jpeg": rb"\xff\xd8\xff",
    "tiff": rb"II[*+]\x00|MM\x00[*+]",
    "webp": rb"RIFF....WEBP",
    "gif": rb"GIF8[79]a",
    "bmp": rb"BM....\x00{4}",
    "avif": rb"....ftyp(....)*avi[fs]",
    "heif": rb"....ftyp(hei[cx]|mif1)",
}


def sniff(start: bytes) -> str | None:
    """The format of a file that starts so, among those that turn up under other names."""
    return next((name for name, s in _SIGNATURES.items() if re.match(s, start, re.DOTALL)), None)
