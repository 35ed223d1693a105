"""A 1×1 convolution and a depthwise 3×3 whose wide result never leaves the registers.

The batch's maps lie side by side, with a line of zeros before each. That is cut into strips of 32
columns, which overlap by their rims, and the strips are laid end to end. A program walks down its
share of those rows, so no map is too small or too odd to fill it.

A row of the wide tensor is a tile (64 channels, 32 columns): 32 gates and their 32 values, or 64
channels with no gate. A tensor core leaves each thread 8 columns of 2 channels. The operands are
ordered so that those are neighbouring columns of a gate and its value; then only a thread's first
and last column need another thread. Any other layout is slower, but as right.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import quotient
from ..core.products import operand
from ..core.tiles import address, fixed, processors

COLUMNS = tl.constexpr(32)
BLOCKS = 2  # that fit on one processor
PLACES = ("batch", "height", "width", "span")  # on which no kernel is specialised


def passed(weights: Any) -> Any:
    return type(weights)(*map(fixed, weights))


def chunks_of(weights: Any) -> tuple[int, int]:
    """The channels after the activation, and the tiles that those before it fill."""
    wide = len(weights.in_weight)
    return wide if weights.out_weight is None else wide // 2, triton.cdiv(wide, 64)


def padded(channels: int) -> int:
    """Of a map that only our kernels see, so that its loads are vectors at any size."""
    return triton.cdiv(channels, 16) * 16


def share_rows(x: Tensor, rim: int, step: int, chunks: int) -> tuple[int, int]:
    """The walks that fill the GPU once, with `chunks` programs on each; and the rows that each
    owns. With its rims, a walk is whole steps."""
    batch, height, width, _ = x.shape
    rows = triton.cdiv(batch * (width + 1) - 1, COLUMNS.value - 2 * rim) * (height + 1) - 1
    walks = max(1, BLOCKS * processors(x.device) // chunks)
    span = triton.cdiv(max(6, triton.cdiv(rows, walks)) + 2 * rim, step) * step - 2 * rim
    return triton.cdiv(rows, span), span


@triton.jit
def pixels_at(row: tl.tensor, column: tl.tensor, sides: tl.tuple, RIM: tl.constexpr) -> tl.tuple:
    """`row` counts along all the strips, from the first map's first."""
    batch, height, width = sides
    row += tl.zeros_like(column)
    strip = quotient(tl.maximum(row + 1, 0), height + 1)
    y, across = row - strip * (height + 1), strip * (COLUMNS - 2 * RIM) + column - RIM
    item = quotient(tl.maximum(across + 1, 0), width + 1)
    x = across - item * (width + 1)
    return item, y, x, (y >= 0) & (x >= 0) & (item < batch)


@triton.jit
def owned(
    pixels: tl.tuple, row: tl.tensor, column: tl.tensor, span: tl.tensor, RIM: tl.constexpr
) -> tl.tuple:
    """Here `row` counts from the walk's first."""
    row += tl.zeros_like(column)
    inside = (column >= RIM) & (column < COLUMNS - RIM) & (row >= 0) & (row < span)
    return pixels[0], pixels[1], pixels[2], pixels[3] & inside


@triton.jit
def product_columns(n: tl.tensor) -> tl.tensor:
    """The strip's column at each place n of a product's operand."""
    return n // 2 % 4 * 8 + n // 8 % 4 * 2 + n % 2


@triton.jit
def product_rows() -> tl.tensor:
    """The tile's row at each place of a product's operand."""
    m = tl.arange(0, 64)
    return m // 8 % 2 * 32 + m // 16 * 8 + m % 8


@triton.jit
def in_order(product: tl.tensor) -> tl.tensor:
    """Undoes those two orders, which moves nothing. It gives (64, 32, rows of the map)."""
    ROWS: tl.constexpr = product.shape[1] // COLUMNS
    parts = tl.permute(tl.reshape(product, (4, 2, 8, ROWS, 4, 4, 2)), (1, 0, 2, 5, 4, 6, 3))
    return tl.reshape(parts, (64, COLUMNS, ROWS))


@triton.jit
def channels_at(
    row: tl.tensor, chunk: tl.tensor, HIDDEN: tl.constexpr, GATED: tl.constexpr
) -> tl.tensor:
    """The wide channel in each of a tile's rows, or one past them all. Such a row is given the last
    channel's weights, which saves the masks, and is never used."""
    if GATED:
        e = chunk * 32 + row % 32
        wide = tl.where(e < HIDDEN, e + row // 32 * HIDDEN, 2 * HIDDEN)
    else:
        wide = chunk * 64 + row
    return wide


@triton.jit
def expansion(
    weight: tl.tuple,
    chunk: tl.tensor,
    c: tl.tensor,
    C: tl.constexpr,
    HIDDEN: tl.constexpr,
    GATED: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    rows = tl.minimum(channels_at(product_rows(), chunk, HIDDEN, GATED), HIDDEN * (1 + GATED) - 1)
    places = address(weight, (), rows, c)
    if (c.shape[0] - 1) & C == 0:
        matrix = tl.load(places)
    else:
        matrix = tl.load(places, (c < C)[None, :], other=0.0)
    return operand(matrix, OPERANDS)


@triton.jit
def per_channel(pointer: tl.tensor, stride: tl.tensor, e: tl.tensor, end: tl.tensor) -> tl.tensor:
    return tl.load(pointer + tl.minimum(e, end - 1).to(tl.int64) * stride).to(tl.float32)[:, None]


@triton.jit
def read_bias(bias: tl.tuple, e: tl.tensor, end: tl.tensor) -> tl.tensor:
    if bias is None:
        values = tl.zeros((64, 1), tl.float32)
    else:
        values = per_channel(bias[0], bias[1], e, end)
    return values


@triton.jit
def biased(
    tile: tl.tensor,
    bias: tl.tuple,
    e: tl.tensor,
    end: tl.tensor,
    row: tl.tensor,
    sides: tl.tuple,
    RIM: tl.constexpr,
) -> tl.tensor:
    """The 1×1's bias is on the maps, and not on the zeros between them."""
    if bias is not None:
        real = pixels_at(row, tl.arange(0, COLUMNS), sides, RIM)[3]
        tile += tl.where(real[None, :], read_bias(bias, e, end), 0.0)
    return tile


@triton.jit
def read_taps(taps: tl.tuple, e: tl.tensor, end: tl.tensor) -> tl.tuple:
    found = ()
    for tap in tl.static_range(9):
        found += (per_channel(taps[0] + tap * taps[2], taps[1], e, end),)  # type: ignore[assignment]
    return found


@triton.jit
def _shifted(x: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """`x[:, i + STEP]`, for a STEP of ±1. The end that has no such neighbour gets another."""
    N: tl.constexpr = x.shape[1]
    if N == 4:
        lanes = tl.broadcast_to((tl.arange(0, 4)[None, :] + STEP) & 3, (64, 4))
        result = tl.gather(x, lanes, 1)
    else:
        even, odd = tl.split(tl.reshape(x, (64, N // 2, 2)))
        if STEP < 0:
            pairs = tl.join(_shifted(odd, STEP), even)
        else:
            pairs = tl.join(odd, _shifted(even, STEP))
        result = tl.reshape(pairs, (64, N))
    return result


@triton.jit
def neighbours(row: tl.tensor) -> tl.tuple:
    return _shifted(row, -1), row, _shifted(row, 1)


@triton.jit
def add_taps(total: tl.tensor, near: tl.tuple, taps: tl.tuple, i: tl.constexpr) -> tl.tensor:
    return total + near[0] * taps[3 * i] + near[1] * taps[3 * i + 1] + near[2] * taps[3 * i + 2]


@triton.jit
def roll(row: tl.tensor, begun: tl.tuple, taps: tl.tuple, bias: tl.tensor) -> tl.tuple:
    """Adds a row to the two sums that are begun, and begins a third. Returns the convolution one
    row up, and the other two."""
    near = neighbours(row)
    rest = add_taps(begun[1], near, taps, 1), add_taps(bias, near, taps, 0)
    return add_taps(begun[0], near, taps, 2), rest


@triton.jit
def halves(tile: tl.tensor) -> tl.tuple:
    """The gates and the values."""
    return tl.split(tl.permute(tl.reshape(tile, (2, 32, tile.shape[1])), (1, 2, 0)))
