"""Image files for the tests, made and read with Pillow or by hand, never with scanfuse."""

import struct
import zlib

import numpy as np
from PIL import Image


def scene(height=24, width=32, seed=0):
    """RGB blocks with sharp edges."""
    coarse = np.random.default_rng(seed).integers(
        0, 256, (height // 5 + 1, width // 7 + 1, 3), np.uint8
    )
    return coarse.repeat(5, 0).repeat(7, 1)[:height, :width]


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path, **options)
    return path


def load(path):
    with Image.open(path) as image:
        return np.asarray(image)


def save_png16(path, pixels):
    """Pillow cannot write 16-bit colour."""
    height, width, channels = pixels.shape
    header = struct.pack(">IIBBBBB", width, height, 16, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND"
    framed = (struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
    return path


def pairs(folder, count=3, size=(24, 32)):
    """Targets, and darker inputs."""
    for i in range(count):
        save(folder / "gt" / f"{i}.png", scene(*size, seed=i))
        save(folder / "input" / f"{i}.png", scene(*size, seed=i) // 2)
    return folder
