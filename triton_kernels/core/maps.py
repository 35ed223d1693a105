"""Tiles of (pixels, channels) in a (batch, H, W, channels) map. Some pixels are given as the tuple
(batch item, rows, columns, which of them exist)."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .products import dot
from .tiles import disguised, loose, origin, read_matrix, revealed, strided, tight

# Specialising on these would compile a kernel anew for each kind of image size.
SIDES = ("height", "width", "jobs")


def aligned(x: Tensor | None) -> Any:
    """A map, and two facts that make its addresses cheap: what its pixels' offsets are multiples
    of, which Triton itself sees only for 16; and whether 32 bits hold them."""
    if x is None:
        return None
    found: Any = strided(x)
    item, row, column = found[1:4]
    joint, size = item | row | column | 16, x.untyped_storage().nbytes() // x.itemsize
    return *found, tl.constexpr(joint & -joint), tl.constexpr(size < 2**31)


def planar_or_aligned(x: Tensor | None) -> Any:
    """For a kernel whose pixels come from `pixel_block`. Where each channel is a contiguous plane,
    its threads then lie along the pixels."""
    if x is None or x.stride(3) == 1 or x.stride()[1:3] != (x.shape[2], 1):
        return aligned(x)
    return x, *map(disguised, x.stride()), tl.constexpr(True)


def steady(x: Tensor | None) -> Any:
    """`aligned`; but `loose` for a map such as an image, whose loads could not be vectors anyway.
    It is for `window_places`."""
    return loose(x) if x is not None and (x.stride(3) != 1 or x.shape[3] % 2) else aligned(x)


@triton.jit
def quotient(count: tl.tensor, by: tl.tensor) -> tl.tensor:
    """Neither is negative, which saves half the instructions."""
    return (count.to(tl.uint32) // tl.cast(by, tl.uint32)).to(tl.int32)


@triton.jit
def pixel_block(
    block: tl.tensor, height: tl.tensor, width: tl.tensor, PIXELS: tl.constexpr
) -> tl.tuple:
    """Each batch item has triton.cdiv(H·W, PIXELS) blocks."""
    per_item = tl.cdiv(height * width, PIXELS)
    p = block % per_item * PIXELS + tl.arange(0, PIXELS)
    row = quotient(p, width)
    return block // per_item, row, p - row * width, p < height * width


@triton.jit
def shifted(
    pixels: tl.tuple, down: tl.tensor, right: tl.tensor, height: tl.tensor, width: tl.tensor
) -> tl.tuple:
    y, x = pixels[1] + down, pixels[2] + right
    return pixels[0], y, x, pixels[3] & (y >= 0) & (y < height) & (x >= 0) & (x < width)


@triton.jit
def pixel_starts(tensor: tl.tuple, pixels: tl.tuple) -> tl.tensor:
    if len(tensor) == 7:  # from `aligned`
        INDEX: tl.constexpr = tl.int32 if tensor[6] else tl.int64
        offsets = tl.cast(pixels[0], INDEX) * tensor[1] + pixels[1].to(INDEX) * tensor[2]
        starts = tensor[0] + tl.multiple_of(offsets + pixels[2].to(INDEX) * tensor[3], tensor[5])
    elif len(tensor) == 6:  # planes
        offsets = pixels[1] * revealed(tensor[2]) + pixels[2]
        starts = tensor[0] + tl.cast(pixels[0], tl.int64) * revealed(tensor[1])
        starts += tl.max_contiguous(offsets, offsets.shape[0])
    else:
        offsets = pixels[1].to(tl.int64) * tensor[2] + pixels[2].to(tl.int64) * tensor[3]
        starts = origin(tensor, (pixels[0],)) + offsets
    return starts[:, None]


@triton.jit
def _across(tensor: tl.tuple, c: tl.tensor) -> tl.tensor:
    return c.to(tl.int64) * (revealed(tensor[4]) if len(tensor) == 6 else tensor[4])


@triton.jit
def _places(tensor: tl.tuple, pixels: tl.tuple, c: tl.tensor, channels: tl.tensor) -> tl.tuple:
    mask = pixels[3][:, None] & (c < channels)[None, :]
    return pixel_starts(tensor, pixels) + _across(tensor, c)[None, :], mask


@triton.jit
def read_pixels(tensor: tl.tuple, pixels: tl.tuple, c: tl.tensor, channels: tl.tensor) -> tl.tensor:
    pointers, mask = _places(tensor, pixels, c, channels)
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def write_pixels(
    tensor: tl.tuple, pixels: tl.tuple, c: tl.tensor, channels: tl.tensor, values: tl.tensor
) -> None:
    pointers, mask = _places(tensor, pixels, c, channels)
    tl.store(pointers, values, mask)


@triton.jit
def window_places(
    tensor: tl.tuple,
    pixels: tl.tuple,
    k: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
) -> tl.tuple:
    """The pointers to what a SIZE × SIZE convolution sees from each of its output pixels, and
    which are on the map, whose sides those are. k counts (row, column, channel)."""
    if len(tensor) == 5:  # from `steady`
        tensor = tight(tensor)
    PAD: tl.constexpr = (SIZE - STRIDE) // 2
    down, right = k // (C * SIZE) - PAD, k // C % SIZE - PAD
    y, x = STRIDE * pixels[1], STRIDE * pixels[2]
    mask = pixels[3][:, None] & (k < SIZE * SIZE * C)[None, :]
    if SIZE > 1:  # unsigned, so that one comparison tests both ends
        mask &= (y[:, None] + down[None, :]).to(tl.uint32) < height
        mask &= (x[:, None] + right[None, :]).to(tl.uint32) < width
        across = down.to(tl.int64) * tensor[2] + right.to(tl.int64) * tensor[3]
        across += (k % C).to(tl.int64) * tensor[4]
    else:
        across = _across(tensor, k)
    return pixel_starts(tensor, (pixels[0], y, x)) + across[None, :], mask


@triton.jit
def project(
    x: tl.tuple,
    pixels: tl.tuple,
    weight: tl.tuple,
    leading: tl.tuple,
    rows: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
    OPERANDS: tl.constexpr = "float32",
) -> tl.tensor:
    """(pixels, rows): a 1×1 convolution by those rows of `weight[*leading]` before `end`."""
    total = tl.zeros((pixels[1].shape[0], rows.shape[0]), tl.float32)
    DEPTH: tl.constexpr = 16 if C <= 16 else 32
    for first in range(0, C, DEPTH):
        c = first + tl.arange(0, DEPTH)
        matrix = read_matrix(weight, leading, rows, end, c, C)
        total = dot(read_pixels(x, pixels, c, C), tl.trans(matrix), OPERANDS, total)
    return total
