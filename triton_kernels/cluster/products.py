"""The products of a patch of pixels with its region's centroids, and with the key.

A region's matrix has a row for each head and centroid, and those are taken 16 at a time. Scores
become a dense (pixels, rows) tile in registers, in hard mode too, so each product is a tl.dot. The
patch's first tile of channels is read once, and passed to each product as `first_tile`.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_hip

from ..core.maps import SIDES, aligned, read_pixels
from ..core.products import dot, multiply, operand
from ..core.tiles import bare, dot_side, origin, read_matrix, read_vector
from .regions import PIXELS, Work, find, in_planes, own_part, patch, patch_count, read_planes

type Rule = Callable[[Tensor, Any], str]  # the precision policy

LINES = tl.constexpr(16)  # rows of a region's matrix, at a time
NORM_FLOOR = tl.constexpr(1e-12)
WIDEST = 64  # tile of channels


def tile_of(channels: int, walks: bool = False) -> int:
    """A program that `walks` along several tiles has registers only for small ones."""
    return WIDEST // 2 if walks and channels > WIDEST else dot_side(channels, WIDEST)


def for_gradients(operands: str) -> str:
    """A gradient over a count of pixels, or over a key's length, can leave float16's range."""
    return "tf32" if operands == "float16" else operands


@triton.jit
def _rounded(values: tl.tensor, OPERANDS: tl.constexpr) -> tl.tensor:
    """An operand with just the bits that a tensor core sees. In TF32 a NaN may become zero, so what
    is left over must go into some product too."""
    if OPERANDS == "tf32" and not is_hip():
        values = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(
            tl.float32, bitcast=True
        )
    else:
        values = operand(values, OPERANDS)
    return values


@triton.jit
def fine_dot(
    a: tl.tensor, b: tl.tensor, OPERANDS: tl.constexpr, total: tl.tensor = None
) -> tl.tensor:
    """Rounds a alone: an error in b would be the same for a whole region, and not average out. So
    b is two operands, and for float32 a is too. That takes half the instructions of Triton's own
    form, and the larger part of a serves the keys as well."""
    if is_hip():
        total = dot(a, b, "float32", total)
    else:
        NARROW: tl.constexpr = "tf32" if OPERANDS == "float32" else OPERANDS
        b_high = _rounded(b, NARROW)
        if OPERANDS == "float32":
            a_high = _rounded(a, NARROW)
            total = multiply(a - a_high, b_high, NARROW, total)
        else:
            a_high = operand(a, NARROW)
        total = multiply(a_high, (b - b_high.to(tl.float32)).to(b_high.dtype), NARROW, total)
        total = multiply(a_high, b_high, NARROW, total)
    return total


@triton.jit
def rows_of(
    matrices: tl.tuple,
    b: tl.tensor,
    region: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    K: tl.constexpr,
) -> tl.tuple:
    """Of (batch, fold², heads·K, ...) or (batch, fold², heads, K, ...): where those rows start,
    which of them exist, and the step along one."""
    if len(matrices) == 6:
        down = (rows // K).to(tl.int64) * matrices[3] + (rows % K).to(tl.int64) * matrices[4]
    else:
        down = rows.to(tl.int64) * matrices[3]
    return origin(matrices, (b, region)) + down, rows < end, matrices[len(matrices) - 1]


@triton.jit
def read_rows(rows: tl.tuple, c: tl.tensor, width: tl.tensor) -> tl.tensor:
    pointers = rows[0][:, None] + c.to(tl.int64)[None, :] * rows[2]
    return tl.load(pointers, rows[1][:, None] & (c < width)[None, :], other=0.0).to(tl.float32)


@triton.jit
def write_rows(rows: tl.tuple, c: tl.tensor, width: tl.tensor, values: tl.tensor) -> None:
    pointers = rows[0][:, None] + c.to(tl.int64)[None, :] * rows[2]
    tl.store(pointers, values, rows[1][:, None] & (c < width)[None, :])


@triton.jit
def read_column(rows: tl.tuple, c: tl.constexpr) -> tl.tensor:
    return tl.load(rows[0] + c * rows[2], rows[1], other=0.0)


@triton.jit
def match(
    first_tile: tl.tensor,
    x: tl.tuple,
    pixels: tl.tuple,
    rows: tl.tuple,
    C: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    """(pixels, rows): each pixel times each row."""
    SIDE: tl.constexpr = first_tile.shape[1]
    dots = fine_dot(first_tile, tl.trans(read_rows(rows, tl.arange(0, SIDE), C)), OPERANDS)
    for first in range(SIDE, C, SIDE):
        c = first + tl.arange(0, SIDE)
        dots = fine_dot(
            read_pixels(x, pixels, c, C), tl.trans(read_rows(rows, c, C)), OPERANDS, dots
        )
    return dots


@triton.jit
def key_operand(
    key: tl.tuple,
    d: tl.tensor,
    end: tl.tensor,
    c: tl.tensor,
    C: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    """(c, d)"""
    return tl.trans(operand(read_matrix(key, (), d, end, c, C), OPERANDS))


@triton.jit
def keys_of(
    first_tile: tl.tensor,
    held: tl.tensor,
    x: tl.tuple,
    pixels: tl.tuple,
    key: tl.tuple,
    bias: tl.tuple,
    d: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    """(pixels, d). `held` is the `key_operand` for the first tile of channels."""
    SIDE: tl.constexpr = first_tile.shape[1]
    keys = multiply(_rounded(first_tile, OPERANDS), held, OPERANDS)
    for first in range(SIDE, C, SIDE):
        c = first + tl.arange(0, SIDE)
        weight = key_operand(key, d, end, c, C, OPERANDS)
        keys = multiply(operand(read_pixels(x, pixels, c, C), OPERANDS), weight, OPERANDS, keys)
    return keys + read_vector(bias, d, end)


@triton.jit
def hold_key(
    key: tl.tuple,
    head: tl.tensor,
    c: tl.tensor,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    """A head's first tile, for `key_lengths`: it stays on the chip from patch to patch."""
    if key is None:
        held = c
    else:
        d = head * DEPTH + tl.arange(0, BLOCK_D)
        held = key_operand(key, d, (head + 1) * DEPTH, c, C, OPERANDS)
    return held


@triton.jit
def key_lengths(
    first_tile: tl.tensor,
    held: tl.tensor,
    x: tl.tuple,
    pixels: tl.tuple,
    key: tl.tuple,
    bias: tl.tuple,
    head: tl.tensor,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    d, end = head * DEPTH + tl.arange(0, BLOCK_D), (head + 1) * DEPTH
    if key is None:
        keys = read_pixels(x, pixels, d, end)
    else:
        keys = keys_of(first_tile, held, x, pixels, key, bias, d, end, C, OPERANDS)
    squares = tl.sum(keys * keys, 1)
    for first in range(BLOCK_D, DEPTH, BLOCK_D):
        if key is None:
            more = read_pixels(x, pixels, d + first, end)
        else:
            weight = key_operand(
                key, d + first, end, tl.arange(0, first_tile.shape[1]), C, OPERANDS
            )
            more = keys_of(first_tile, weight, x, pixels, key, bias, d + first, end, C, OPERANDS)
        squares += tl.sum(more * more, 1)
    return tl.maximum(tl.sqrt_rn(squares), NORM_FLOOR, tl.PropagateNan.ALL)


@triton.jit
def dense_scores(
    scores: tl.tuple,
    indices: tl.tuple,
    at: tl.tuple,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """(pixels, rows)"""
    if indices is None:
        dense = read_planes(scores, at, rows, HEADS * K, HEADS * K)
    else:
        is_chosen = read_planes(indices, at, rows // K, HEADS, HEADS) == (rows % K)[None, :]
        dense = tl.where(is_chosen, read_planes(scores, at, rows // K, HEADS, HEADS), 0.0)
    return dense


@triton.jit
def gather(sums: tl.tensor, tile: tl.tensor, dense: tl.tensor, OPERANDS: tl.constexpr) -> tl.tensor:
    """Adds a patch to (channels, rows). A tensor core cuts as it adds up, which over a long sum is
    a bias; and Triton would hand it a plain addition."""
    return tl.fma(fine_dot(tl.trans(tile), dense, OPERANDS), 1.0, sums)


@triton.jit
def write_sums(
    part: tl.tensor,
    sums: tl.tensor,
    totals: tl.tensor,
    means: tl.tuple,
    place: tl.tuple,
    rows: tl.tensor,
    end: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
    C: tl.constexpr,
) -> None:
    """Writes points, of which the tile from channel 0 has the counts. `place` is (batch item,
    region, job), and a region's first job adds the anchors' points, if they are given."""
    c, sums, counts = first + tl.arange(0, sums.shape[0]), tl.trans(sums), tl.sum(totals, 0)
    if means is not None:
        anchors = rows_of(means, place[0], place[1], rows % K, tl.where(place[2] == 0, K, 0), K)
        sums, counts = sums + read_rows(anchors, c, C), counts + read_column(anchors, C)
    starts = part + rows * (C + 1)
    write_rows((starts, rows < end, 1), c, C, sums)
    tl.store(starts + C, counts, rows < tl.where(first == 0, end, 0))


@triton.jit(do_not_specialize=SIDES)
def _gather_kernel(
    parts: tl.tuple,
    x: tl.tuple,
    scores: tl.tuple,
    indices: tl.tuple,
    means: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    WIDE: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    TILES: tl.constexpr = (HEADS * K + LINES - 1) // LINES * WIDE
    b, region, box, job, tile = find(height, width, jobs, FOLD, TILES)
    rows, first = tile // WIDE * LINES + tl.arange(0, LINES), tile % WIDE * BLOCK_C
    sums, totals = tl.zeros((BLOCK_C, LINES), tl.float32), tl.zeros((PIXELS, LINES), tl.float32)
    n = job
    while n < patch_count(box):
        pixels = patch(b, box, n)
        dense = dense_scores(scores, indices, in_planes(pixels, height, width), rows, HEADS, K)
        values = read_pixels(x, pixels, first + tl.arange(0, BLOCK_C), C)
        sums, totals = gather(sums, values, dense, OPERANDS), totals + dense
        n += jobs
    part = own_part(parts, TILES, HEADS * K * (C + 1))
    write_sums(part, sums, totals, means, (b, region, job), rows, HEADS * K, first, K, C)


def gather_points(
    sums: Tensor,
    given: Any,
    scores: Tensor,
    indices: Tensor | None,
    means: Tensor | None,
    operands: str,
) -> None:
    """`Σ score · point` for each head and centroid, unless a kernel can make it in passing."""
    rows, channels = sums.shape[2], given.x.shape[3]
    tiles = triton.cdiv(rows, LINES.value) * triton.cdiv(channels, tile_of(channels))
    tensors = aligned(given.x), *bare(scores, indices), means
    Work(given.x, given.fold, tiles, sums=True).sum(
        _gather_kernel, sums, *tensors, **sizes_of(given), OPERANDS=operands
    )


def sizes_of(given: Any, walks: bool = False) -> dict[str, int]:
    heads, count, channels = given.heads, given.rows * given.columns, given.x.shape[3]
    return {"HEADS": heads, "K": count, "C": channels, "BLOCK_C": tile_of(channels, walks)}


def key_sizes_of(given: Any, walks: bool = False) -> dict[str, int]:
    depth = (given.x.shape[3] if given.key is None else len(given.key)) // given.heads
    widest = tile_of(max(depth, given.x.shape[3]), walks)
    return {"DEPTH": depth, "BLOCK_D": dot_side(depth, widest)}
