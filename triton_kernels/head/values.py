"""A stage's values on a tile of 128 pixels, before whatever follows them.

They are a product of a map with the stage's matrix. On a grid, the part that the input cells give
is instead blended from a table, which holds each cell's product with each corner's rows. The tile
is then 8×16 pixels, which share few cells.

A matrix is first packed: rounded for the tensor cores, with a row per output. So are the maps
between the stages of a pass, and both operands then go straight to shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, pixel_block, pixel_starts, write_pixels
from ..core.products import multiply, operand
from ..core.tiles import address, dot_side, launch, origin, read, read_row, write
from .inputs import area, per_area

PIXELS, ROWS, COLUMNS = tl.constexpr(128), tl.constexpr(8), tl.constexpr(16)
WIDEST = 128  # of a tile
PLACE = (*SIDES, "top", "top_cell", "full_height")


def _warps(operands: str) -> int:
    """Two programs on an SM hide each other's loads. A product that rounds or splits its
    operands needs the registers of both."""
    return 8 if operands == "float32" else 4


class Blend(NamedTuple):
    table: Tensor  # (batch, the band's cell rows, cell columns, 4, outputs)
    vectors: Tensor  # (1 or batch, 5, outputs): contiguous rows for dy−, dy+, dx−, dx+ and 1
    cells: Tensor  # see `head_axes`
    offsets: Tensor


class Product(NamedTuple):
    x: Tensor  # a map
    packed: Tensor  # (1 or batch, outputs, inputs)
    bias: Tensor | None = None  # (1 or batch, outputs)


class Values(NamedTuple):
    """The sum of a blend and a product, of which one may be absent."""

    sides: tuple[int, int]  # of the band
    operands: str
    product: Product | None
    is_rounded: bool = False  # whether the product's map is, as its matrix is
    blend: Blend | None = None
    place: tuple[int, int, int] = (0, 0, 0)  # the band's first row and cell row, and the height

    @property
    def tiles(self) -> int:
        """Per batch item."""
        height, width = self.sides
        if self.blend is None:
            return triton.cdiv(height * width, PIXELS.value)
        return triton.cdiv(height, ROWS.value) * triton.cdiv(width, COLUMNS.value)

    @property
    def warps(self) -> int:
        return _warps(self.operands if self.is_rounded else "float32")

    def arguments(self) -> tuple[object, ...]:
        inputs = 0 if self.product is None else self.product.x.shape[3]
        settings = inputs, self.operands, self.is_rounded
        # Triton 3.6 cannot ask whether such a tuple is None, so its fields are None instead.
        parts = self.product or Product._make([None] * 3), self.blend or Blend._make([None] * 4)
        return *parts, *self.sides, *self.place, *settings


@triton.jit
def _pack_one(
    stage: tl.tuple,
    item: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    wanted: tl.tensor,
    INPUTS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    mask = (wanted & (k < INPUTS))[:, None] & ((n >= 0) & (n < WIDTH))[None, :]
    return read(stage, (item,), k, n, mask)


@triton.jit
def _pack_kernel(
    out: tl.tuple,
    first: tl.tuple,
    second: tl.tuple,
    third: tl.tuple,
    INPUTS: tl.constexpr,
    START: tl.constexpr,
    END: tl.constexpr,
    A: tl.constexpr,
    B: tl.constexpr,
    C: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """A, B and C are the stages' widths. What follows the INPUTS of the first moves to START."""
    DOWN: tl.constexpr = (A + B + C + 63) // 64
    ACROSS: tl.constexpr = (END + 63) // 64
    item, tile = tl.program_id(0) // (DOWN * ACROSS), tl.program_id(0) % (DOWN * ACROSS)
    n, place = tile // ACROSS * 64 + tl.arange(0, 64), tile % ACROSS * 64 + tl.arange(0, 64)
    k, wanted = tl.where(place < START, place, place - START + INPUTS), place < INPUTS
    wanted |= place >= START
    matrix = _pack_one(first, item, n, k, wanted, INPUTS, A)
    if second is not None:
        matrix += _pack_one(second, item, n - A, k, wanted, INPUTS + A, B)
    if third is not None:
        matrix += _pack_one(third, item, n - A - B, k, wanted, INPUTS + A + B, C)
    mask = (n < A + B + C)[:, None] & (place < END)[None, :]
    write(out, (item,), n, place, mask, operand(tl.trans(matrix), OPERANDS))


def head_pack(out: Tensor, stages: list[Tensor], operands: str) -> None:
    """Fills (1 or batch, all their outputs, inputs) from up to three stages. The first one's
    inputs are padded with zeros, so that those of the rest end the row."""
    (batch, outputs, end), absent = out.shape, 3 - len(stages)
    widths = [stage.shape[2] for stage in stages]
    layout = stages[0].shape[1], end - sum(widths[:-1]), end, *widths, *[0] * absent
    programs = batch * triton.cdiv(outputs, 64) * triton.cdiv(end, 64)
    launch(_pack_kernel, programs, out, *stages, *[None] * absent, *layout, operands)


@triton.jit
def _add_product(
    total: tl.tensor,
    x: tl.tuple,
    pixels: tl.tuple,
    packed: tl.tuple,
    start: tl.tensor,
    n: tl.tensor,
    real: tl.tensor,
    K: tl.constexpr,
    OPERANDS: tl.constexpr,
    ROUNDED: tl.constexpr,
) -> tl.tensor:
    """With the K columns of `packed` from `start`."""
    IS_HALF: tl.constexpr = OPERANDS == "bfloat16" or OPERANDS == "float16"
    IS_SHORT: tl.constexpr = K <= 16 or OPERANDS == "float32"  # whose tiles are each held twice
    DEPTH: tl.constexpr = 16 if IS_SHORT else 64 if IS_HALF and K % 64 == 0 else 32
    k = tl.arange(0, DEPTH)
    left = pixel_starts(x, pixels) + k.to(tl.int64)[None, :] * x[4]
    right = address(packed, (pixels[0],), n, start + k)
    for first in tl.range(0, K, DEPTH, num_stages=2 if OPERANDS == "float32" else 3):
        of_pixels, of_outputs = tl.full((PIXELS, 1), True, tl.int1), real[:, None]
        if K % DEPTH:
            of_pixels &= (first + k < K)[None, :]
            of_outputs &= (first + k < K)[None, :]
        a = tl.load(left + tl.cast(first, tl.int64) * x[4], of_pixels, other=0.0)
        b = tl.load(right + first, of_outputs, other=0.0)
        total = multiply(a if ROUNDED else operand(a, OPERANDS), tl.trans(b), OPERANDS, total)
    return total


@triton.jit
def _run_of_pixels(tile: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    item, y, x, real = pixel_block(tile, height, width, PIXELS)
    return item, tl.minimum(y, height - 1), x, real


@triton.jit(do_not_specialize=SIDES)
def _table_kernel(
    table: tl.tuple,
    features: tl.tuple,
    packed: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    N: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    PARTS: tl.constexpr = (N + BLOCK - 1) // BLOCK
    cells = _run_of_pixels(tl.program_id(0) // (4 * PARTS), height, width)
    corner = tl.program_id(0) // PARTS % 4
    first, n, real = outputs_of(tl.program_id(0) % PARTS, tl.arange(0, BLOCK), (BLOCK, N))
    n += first
    total = tl.zeros((PIXELS, BLOCK), tl.float32)
    total = _add_product(total, features, cells, packed, corner * C, n, real, C, OPERANDS, False)
    write_pixels(table, cells, corner * N + n, corner * N + N, total)


def head_table(table: Tensor, features: Tensor, packed: Tensor, operands: str) -> None:
    """Fills a map with each corner's outputs in turn."""
    (batch, height, width, channels), outputs = features.shape, packed.shape[1]
    block = dot_side(outputs, WIDEST // 2)  # its limit is memory, and a wider one can spill
    programs = batch * triton.cdiv(height * width, PIXELS.value) * 4 * triton.cdiv(outputs, block)
    sizes = height, width, channels, outputs, block
    launch(
        _table_kernel, programs, table, features, packed, *sizes, operands, warps=_warps(operands)
    )


@triton.jit
def tile_of(tile: tl.tensor, blend: tl.tuple, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """Its pixels, and on a grid its first row and column. A pixel outside the band is moved inside,
    so that reading needs no mask."""
    if blend.table is None:
        found = _run_of_pixels(tile, height, width)
    else:
        across, down, p = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS), tl.arange(0, PIXELS)
        top, left = tile // across % down * ROWS, tile % across * COLUMNS
        y, x = top + p // COLUMNS, left + p % COLUMNS
        item, real = tile // (across * down), (y < height) & (x < width)
        found = item, tl.minimum(y, height - 1), tl.minimum(x, width - 1), real, top, left
    return found


@triton.jit
def outputs_of(part: tl.tensor, c: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tuple:
    """A part of the stage's outputs: its first, those in columns c from there, and which are real.

    OUTPUTS is (a part's width, all the outputs); or for k and v (a part's width, heads, depth, a
    head's columns). A part then has the k of some heads, and after those their v."""
    real = tl.full(c.shape, True, tl.int1)
    if len(OUTPUTS) == 2:
        first, n = part * OUTPUTS[0], c
        if OUTPUTS[1] % OUTPUTS[0]:
            real = first + c < OUTPUTS[1]
    else:
        D: tl.constexpr = OUTPUTS[3]
        GROUP: tl.constexpr = OUTPUTS[0] // (2 * D)
        PITCH: tl.constexpr = (OUTPUTS[2] + 15) // 16 * 16
        first = part * (2 * GROUP * PITCH)
        n = (2 * (c // D % GROUP) + c // (GROUP * D)) * PITCH + c % D
        if OUTPUTS[1] % GROUP:
            real &= part * GROUP + c // D % GROUP < OUTPUTS[1]
        if OUTPUTS[2] < D:
            real &= c % D < OUTPUTS[2]
    return first, n, real


@triton.jit
def _blended(
    blend: tl.tuple, tile: tl.tuple, place: tl.tuple, part: tl.tensor, OUTPUTS: tl.constexpr
) -> tl.tensor:
    """As (runs, rows, columns, outputs of a run), so that a thread has many outputs of few pixels,
    and works out few places and weights."""
    RUN: tl.constexpr = 32 if OUTPUTS[0] > 32 else OUTPUTS[0]
    c = tl.arange(0, OUTPUTS[0] // RUN)[:, None, None, None] * RUN
    first, n, real = outputs_of(part, c + tl.arange(0, RUN)[None, None, None, :], OUTPUTS)
    height, width, top, top_cell, full_height = place
    y = tl.minimum(tile[4] + tl.arange(0, ROWS), height - 1)[None, :, None, None]
    x = tl.minimum(tile[5] + tl.arange(0, COLUMNS), width - 1)[None, None, :, None]
    y, x, cells, offsets = 2 * (top + y), 2 * (full_height + x), blend.cells[0], blend.offsets[0]
    dy = tl.load(offsets + y), tl.load(offsets + y + 1)
    dx = tl.load(offsets + x), tl.load(offsets + x + 1)

    vectors, step = origin(blend.vectors, (tile[0],)) + first + n, blend.vectors[2]
    total = tl.load(vectors + 4 * step, real, other=0.0)
    for side in tl.static_range(2):
        total += dx[side] * tl.load(vectors + (2 + side) * step, real, other=0.0)
    for side in tl.static_range(2):
        total += dy[side] * tl.load(vectors + side * step, real, other=0.0)

    table, scale = blend.table, per_area(dy, dx)
    for corner in tl.range(4, loop_unroll_factor=1):  # unrolled, its loads would spill
        row, column = tl.load(cells + y + corner // 2), tl.load(cells + x + corner % 2)
        down = origin(table, (tile[0],)) + (row - top_cell).to(tl.int64) * table[2]
        cell = down + (column.to(tl.int64) * table[3] + (corner * table[4] + first))
        share = (
            area(tl.where(corner < 2, dy[1], dy[0]), tl.where(corner % 2 == 0, dx[1], dx[0]))
            * scale
        )
        total += share * tl.load(cell + n, real, other=0.0).to(tl.float32)
    return tl.reshape(tl.permute(total, (1, 2, 0, 3)), (PIXELS, OUTPUTS[0]))


@triton.jit
def values_of(
    tile: tl.tuple,
    part: tl.tensor,
    product: tl.tuple,
    blend: tl.tuple,
    place: tl.tuple,
    OUTPUTS: tl.constexpr,
    K: tl.constexpr,
    OPERANDS: tl.constexpr,
    ROUNDED: tl.constexpr,
) -> tl.tensor:
    """(pixels, a part of the outputs), and zero where one is not real. See `outputs_of`."""
    if blend.table is None:
        total = tl.zeros((PIXELS, OUTPUTS[0]), tl.float32)
    else:
        total = _blended(blend, tile, place, part, OUTPUTS)
    if product.x is not None:
        first, n, real = outputs_of(part, tl.arange(0, OUTPUTS[0]), OUTPUTS)
        total = _add_product(
            total, product.x, tile, product.packed, 0, first + n, real, K, OPERANDS, ROUNDED
        )
        if product.bias is not None:
            total += read_row(product.bias, tile[0], first + n, real)
    return total
