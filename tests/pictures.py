"""Image files for the tests, made and read with Pillow or by hand, never with scanfuse."""

import contextlib
import resource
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


def cmyk_profile():
    """A press whose inks are dull: a table of Lab at each of the 16 corners."""
    c, m, y, k = np.indices((2,) * 4).reshape(4, -1)
    lightness = 255 * (1 - 0.3 * c) * (1 - 0.4 * m) * (1 - 0.1 * y) * (1 - 0.9 * k)
    lab = np.stack([lightness, 128 - 20 * c + 45 * m, 128 - 25 * c + 50 * y], 1).astype(np.uint8)
    ramp, identity = bytes(range(256)), (np.eye(3) * 65536).astype(">i4").tobytes()
    table = (
        b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + lab.tobytes() + ramp * 3
    )
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp")
    return header.ljust(128, b"\0") + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table


@contextlib.contextmanager
def disk_full_at(size):
    """No file of this process can grow past that many bytes."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
