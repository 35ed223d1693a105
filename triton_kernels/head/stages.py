"""The GELU of a stage's values, and the output's colours after that, while they are in registers.
A gradient's kernel makes the values again.

A program has a tile of pixels and up to 128 outputs. Those of one tile are neighbours in the grid,
so its inputs come from memory once.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import read_pixels, write_pixels
from ..core.products import operand
from ..core.tiles import (
    dot_side,
    fresh,
    gelu,
    gelu_slope,
    launch,
    loose,
    power_of_2,
    read_row,
    read_vector,
    tight,
)
from .values import PIXELS, PLACE, WIDEST, Values, outputs_of, tile_of, values_of


@triton.jit(do_not_specialize=PLACE)
def _gelu_kernel(
    out: tl.tuple,
    dy: tl.tuple,
    product: tl.tuple,
    blend: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    top_cell: tl.tensor,
    full_height: tl.tensor,
    K: tl.constexpr,
    OPERANDS: tl.constexpr,
    ROUNDED: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (N + BLOCK - 1) // BLOCK
    tile = tile_of(tl.program_id(0) // PARTS, blend, height, width)
    part, place = tl.program_id(0) % PARTS, (height, width, top, top_cell, full_height)
    n = part * BLOCK + tl.arange(0, BLOCK)
    values = values_of(tile, part, product, blend, place, (BLOCK, N), K, OPERANDS, ROUNDED)
    result = gelu(values) if dy is None else read_pixels(dy, tile, n, N) * gelu_slope(values)
    write_pixels(out, tile, n, N, operand(result, OPERANDS) if ROUNDED else result)


def head_gelu(out: Tensor, values: Values, dy: Tensor | None = None) -> None:
    """With dy, it is the values' gradient. It is rounded if the values' own map is."""
    block = dot_side(outputs := out.shape[3], WIDEST)
    programs = len(out) * values.tiles * triton.cdiv(outputs, block)
    launch(_gelu_kernel, programs, out, dy, *values.arguments(), outputs, block, warps=values.warps)


@triton.jit(do_not_specialize=PLACE)
def _colours_kernel(
    out: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    product: tl.tuple,
    blend: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    top_cell: tl.tensor,
    full_height: tl.tensor,
    K: tl.constexpr,
    OPERANDS: tl.constexpr,
    ROUNDED: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    COLOURS: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    place, c = (height, width, top, top_cell, full_height), tl.arange(0, PADDED)
    colours = tl.zeros((PIXELS, PADDED), tl.float32)
    for part in range((N + BLOCK - 1) // BLOCK):
        tile = tile_of(fresh(tl.program_id(0), height + part, 1), blend, height, width)
        first, n, real = outputs_of(part, tl.arange(0, BLOCK), (BLOCK, N))
        values = values_of(tile, part, product, blend, place, (BLOCK, N), K, OPERANDS, ROUNDED)
        hidden = gelu(values)
        for colour in tl.range(COLOURS, loop_unroll_factor=1):
            total = tl.sum(hidden * read_row(weight, colour, first + n, real), 1)
            colours += tl.where((c == colour)[None, :], total[:, None], 0.0)
    pixels = tile_of(tl.program_id(0), blend, height, width)
    write_pixels(tight(out), pixels, c, COLOURS, colours + read_vector(bias, c, COLOURS))


def head_colours(image: Tensor, values: Values, weight: Tensor, bias: Tensor) -> None:
    outputs, colours = weight.shape
    sizes = outputs, dot_side(outputs, WIDEST), colours, power_of_2(colours)
    arguments = loose(image), weight.T, bias, *values.arguments(), *sizes
    launch(_colours_kernel, len(image) * values.tiles, *arguments, warps=values.warps)
