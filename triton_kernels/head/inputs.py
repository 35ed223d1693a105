"""Where the head's output pixels lie among the input cells, and what they take from those.

A program gathers the four cells of a block of pixels. The gradient is left per pixel and corner,
with the cell's number, for torch to add up in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, pixel_block, pixel_starts, read_pixels, write_pixels
from ..core.products import operand
from ..core.tiles import dot_side, launch, loose, origin, tight

PIXELS = tl.constexpr(32)
OUTPUTS = tl.constexpr(256)  # of an axis, per program
CELLS = ("cell_rows", "cell_columns")


@triton.jit
def _floor_of(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """⌊a / b⌋ up to 2⁴⁰, by a corrected guess. A GPU's own 64-bit division is a long call."""
    inverse = 1.0 / b.to(tl.float32)
    guess = (a.to(tl.float32) * inverse).to(tl.int64)
    guess += tl.floor((a - guess * b).to(tl.float32) * inverse).to(tl.int64)
    rest = a - guess * b
    return guess + (rest >= b).to(tl.int64) - (rest < 0).to(tl.int64)


@triton.jit
def _neighbours(i: tl.tensor, n: tl.tensor, m: tl.tensor) -> tl.tuple:
    """The two cells of n around output i of m, and its offsets from them."""
    n, m = tl.cast(n, tl.int64), tl.cast(m, tl.int64)
    twice = (2 * i.to(tl.int64) + 1) * n
    after = _floor_of(twice + m + n * m // 1000000, 2 * m)
    low = tl.minimum(tl.maximum(after - 1, 0), n - 1)
    high = tl.minimum(tl.maximum(after, 0), n - 1)
    below = (twice - (2 * low + 1) * m).to(tl.float32) / m.to(tl.float32)
    above = (twice - (2 * high + 1) * m).to(tl.float32) / m.to(tl.float32)
    return low.to(tl.int32), high.to(tl.int32), below, above


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Of a positive number, without a division's care for the ends of float32's range."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def area(dy: tl.tensor, dx: tl.tensor) -> tl.tensor:
    """A corner's weight is the opposite one's share of these."""
    return tl.abs(dy) * tl.abs(dx) + 1e-9


@triton.jit
def per_area(rows: tl.tuple, columns: tl.tuple) -> tl.tensor:
    """From both offsets along each axis."""
    down, across = tl.abs(rows[0]) + tl.abs(rows[1]), tl.abs(columns[0]) + tl.abs(columns[1])
    return reciprocal(down * across + 4e-9)


@triton.jit
def _share(rows: tl.tuple, columns: tl.tuple, CORNER: tl.constexpr) -> tl.tensor:
    scale = per_area((rows[2], rows[3]), (columns[2], columns[3]))
    return (area(rows[3 - CORNER // 2], columns[3 - CORNER % 2]) * scale)[:, None]


@triton.jit(do_not_specialize=SIDES + CELLS)
def _axes_kernel(
    cells: tl.tuple,
    offsets: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    cell_rows: tl.tensor,
    cell_columns: tl.tensor,
) -> None:
    entry = tl.program_id(0).to(tl.int64) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_row, real = entry < height, entry - height < width
    n, m = tl.where(is_row, cell_rows, cell_columns), tl.where(is_row, height, width)
    found = _neighbours(tl.where(is_row, entry, entry - height), n, m)
    for side in tl.static_range(2):
        tl.store(cells[0] + 2 * entry + side, found[side], real)
        tl.store(offsets[0] + 2 * entry + side, found[2 + side], real)


def head_axes(cells: Tensor, offsets: Tensor, size: tuple[int, int], features: Tensor) -> None:
    """Both are contiguous, (H + W, 2): the output's rows, and then its columns."""
    programs = triton.cdiv(len(cells), OUTPUTS.value)
    launch(_axes_kernel, programs, cells, offsets, *size, *features.shape[1:3])


@triton.jit
def _locate(
    pixels: tl.tuple,
    y: tl.tuple,
    x: tl.tuple,
    sizes: tl.tuple,
    cell_rows: tl.tensor,
    cell_columns: tl.tensor,
) -> tl.tuple:
    size = origin(sizes, (pixels[0],))
    height, width = tl.load(size), tl.load(size + sizes[2])
    down = tl.load(tl.reshape(pixel_starts(tight(y), pixels), (PIXELS,)), pixels[3], other=0)
    across = tl.load(tl.reshape(pixel_starts(tight(x), pixels), (PIXELS,)), pixels[3], other=0)
    rows, columns = _neighbours(down, cell_rows, height), _neighbours(across, cell_columns, width)
    return rows, columns, height.to(tl.float32), width.to(tl.float32)


@triton.jit(do_not_specialize=SIDES + CELLS)
def _inputs_kernel(
    out: tl.tuple,
    features: tl.tuple,
    y: tl.tuple,
    x: tl.tuple,
    sizes: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    cell_rows: tl.tensor,
    cell_columns: tl.tensor,
    C: tl.constexpr,
    END: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    pixels = pixel_block(tl.program_id(0), height, width, PIXELS)
    rows, columns, full_height, full_width = _locate(pixels, y, x, sizes, cell_rows, cell_columns)
    for first in range(0, C, BLOCK):
        c = first + tl.arange(0, BLOCK)
        for corner in tl.static_range(4):
            cell = pixels[0], rows[corner // 2], columns[corner % 2], pixels[3]
            weighted = read_pixels(features, cell, c, C) * _share(rows, columns, corner)
            write_pixels(out, pixels, corner * C + c, corner * C + C, operand(weighted, OPERANDS))

    c = tl.arange(0, 32)
    stretch = 2 * tl.maximum(full_height / cell_rows / 4, 1.0)
    rest = tl.where(c == 5, stretch * cell_rows / full_height, tl.where(c == 4, 1.0, 0.0))
    rest = tl.where(c == 6, stretch * cell_columns / full_width, rest)[None, :]
    for side in tl.static_range(2):
        rest = tl.where((c == side)[None, :], rows[2 + side][:, None], rest)
        rest = tl.where((c == 2 + side)[None, :], columns[2 + side][:, None], rest)
    write_pixels(out, pixels, 4 * C + c, END, operand(rest, OPERANDS))


def _blocks(pixels: Tensor) -> int:
    return len(pixels) * triton.cdiv(pixels.shape[1] * pixels.shape[2], PIXELS.value)


def head_inputs(
    out: Tensor, features: Tensor, y: Tensor, x: Tensor, sizes: Tensor, operands: str = "float32"
) -> None:
    """With `operands`, it leaves them as a product takes them."""
    channels = features.shape[3]
    sides = *out.shape[1:3], *features.shape[1:3]
    constants = channels, out.shape[3], dot_side(channels, 64), operands
    tensors = out, features, loose(y), loose(x), sizes
    launch(_inputs_kernel, _blocks(out), *tensors, *sides, *constants)


@triton.jit(do_not_specialize=SIDES + CELLS)
def _corners_kernel(
    dcorners: tl.tuple,
    cells: tl.tuple,
    y: tl.tuple,
    x: tl.tuple,
    sizes: tl.tuple,
    dy: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    cell_rows: tl.tensor,
    cell_columns: tl.tensor,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    pixels = pixel_block(tl.program_id(0), height, width, PIXELS)
    rows, columns, _, _ = _locate(pixels, y, x, sizes, cell_rows, cell_columns)
    for corner in tl.static_range(4):
        row = pixels[0].to(tl.int64) * cell_rows + rows[corner // 2]
        number = row * cell_columns + columns[corner % 2]
        place = pixel_starts(tight(cells), pixels) + corner
        tl.store(place, number[:, None], pixels[3][:, None])
        for first in range(corner * C, corner * C + C, BLOCK):
            c = first + tl.arange(0, BLOCK)
            weighted = read_pixels(dy, pixels, c, corner * C + C) * _share(rows, columns, corner)
            write_pixels(dcorners, pixels, c, corner * C + C, weighted)


def head_inputs_backward(
    dfeatures: Tensor, y: Tensor, x: Tensor, sizes: Tensor, dy: Tensor
) -> None:
    channels, count = dfeatures.shape[3], dfeatures.shape[:3].numel()
    dcorners = dy.new_empty(*y.shape, 4 * channels, dtype=torch.float32)  # as they are added up
    cells = y.new_empty(*y.shape, 4)
    sides = *dy.shape[1:3], *dfeatures.shape[1:3]
    tensors = dcorners, loose(cells), loose(y), loose(x), sizes, dy
    launch(_corners_kernel, _blocks(dy), *tensors, *sides, channels, dot_side(channels, 64))
    sums = torch.ops.aten.embedding_dense_backward.default(
        dcorners.view(-1, channels), cells.view(-1), count, -1, False
    )
    dfeatures.copy_(sums.view(dfeatures.shape))
