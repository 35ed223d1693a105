"""Sums over pixels that repeat bit for bit. Programs store their parts, and one launch adds up the
parts of several results in a fixed order, straight into their places."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .maps import pixel_block, planar_or_aligned, read_pixels, steady, window_places
from .products import dot
from .tiles import disguised, dot_side, launch, read_row, revealed, tight, write

PROGRAMS = 528  # of a sum over pixels. It depends on no device, so neither does the order.

# A result of up to four axes, or None if it is not wanted; and its float32 parts (count, ...),
# each contiguous and in the result's order.
type Sum = tuple[Tensor | None, Tensor]


@triton.jit
def _add_up(
    out: tl.tuple, sides: tl.tuple, parts: tl.tuple, i: tl.tensor, count: tl.tensor
) -> None:
    COLUMNS: tl.constexpr = i.shape[0]
    ROWS: tl.constexpr = 2048 // COLUMNS
    real = i < revealed(sides[0]) * revealed(sides[1]) * revealed(sides[2]) * revealed(sides[3])
    total, row = tl.zeros((ROWS, COLUMNS), tl.float32), tl.arange(0, ROWS)[:, None]
    while count > 0:
        pointers = parts[0] + (count - 1 - row).to(tl.int64) * parts[1] + i[None, :]
        total += tl.load(pointers, (row < count) & real[None, :], other=0.0)
        count -= ROWS
    places = out[0]
    for axis in tl.static_range(4):
        places += (i % revealed(sides[3 - axis])).to(tl.int64) * out[4 - axis]
        i //= revealed(sides[3 - axis])
    tl.store(places, tl.sum(total, 0), real)


@triton.jit
def _add_up_kernel(
    outs: tl.tuple, shapes: tl.tuple, parts: tl.tuple, spans: tl.tuple, COLUMNS: tl.constexpr
) -> None:
    for j in tl.static_range(len(outs)):
        own = tl.program_id(0) - revealed(spans[j][0])
        if (own >= 0) & (own < revealed(spans[j][1])):
            i = own * COLUMNS[j] + tl.arange(0, COLUMNS[j])
            _add_up(tight(outs[j]), shapes[j], tight(parts[j]), i, revealed(spans[j][2]))


def add_up(*sums: Sum) -> None:
    jobs, first = [], 0
    for out, parts in sums:
        if out is not None:
            columns = 16 if out.numel() <= 8192 else 128  # a large result has few parts
            columns = 1024 if len(parts) <= 8 else columns
            missing, programs = 4 - out.ndim, triton.cdiv(out.numel(), columns)
            place = out, *map(disguised, (0,) * missing + out.stride())
            shape = tuple(map(disguised, (1,) * missing + out.shape))
            span = tuple(map(disguised, (first, programs, len(parts))))
            jobs.append((place, shape, (parts, disguised(parts.stride(0))), span, columns))
            first += programs
    if jobs:
        launch(_add_up_kernel, first, *zip(*jobs, strict=True))


class Gate(NamedTuple):
    by_channel: Tensor | None = None  # (batch, channels)
    by_pixel: Tensor | None = None  # (batch, H·W)


@triton.jit
def gated(
    x: tl.tensor, gate: tl.tuple, pixels: tl.tuple, width: tl.tensor, c: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """`gate` has the fields of a Gate."""
    if gate.by_channel is not None:
        x = x.to(tl.float32) * read_row(gate.by_channel, pixels[0], c, c < C)
    if gate.by_pixel is not None:
        by_pixel = read_row(gate.by_pixel, pixels[0], pixels[1] * width + pixels[2], pixels[3])
        x = x.to(tl.float32) * tl.trans(by_pixel)
    return x


@triton.jit(do_not_specialize=("height", "width", "x_height", "x_width", "blocks", "count"))
def _outer_sum_kernel(
    products: tl.tuple,
    y_sums: tl.tuple,
    x_sums: tl.tuple,
    y: tl.tuple,
    x: tl.tuple,
    gate: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    x_height: tl.tensor,
    x_width: tl.tensor,
    blocks: tl.tensor,
    count: tl.tensor,
    OUTPUTS: tl.constexpr,
    C: tl.constexpr,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    PIXELS: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """A program has one tile of one part. Those of a part are neighbours, and share the cache."""
    DEPTH: tl.constexpr = SIZE * SIZE * C
    LINES: tl.constexpr = (OUTPUTS + DOWN - 1) // DOWN
    TILES: tl.constexpr = (DEPTH + ACROSS - 1) // ACROSS
    program = tl.program_id(0)
    k = program % TILES * ACROSS + tl.arange(0, ACROSS)
    o = program // TILES % LINES * DOWN + tl.arange(0, DOWN)
    block, group = program // (TILES * LINES) % count, program // (TILES * LINES) // count
    part = block, group
    total = tl.zeros((DOWN, ACROSS), tl.float32)
    y_total, x_total = tl.zeros((PIXELS, DOWN), tl.float32), tl.zeros((PIXELS, ACROSS), tl.float32)
    while block < blocks:
        pixels = pixel_block(group * blocks + block, height, width, PIXELS)
        left = read_pixels(y, pixels, o, OUTPUTS)
        places, mask = window_places(x, pixels, k, x_height, x_width, C, SIZE, STRIDE)
        right = tl.load(places, mask, other=0.0)
        total = dot(tl.trans(left), gated(right, gate, pixels, width, k, C), OPERANDS, total)
        y_total += left
        x_total += right.to(tl.float32)
        block += count
    write(products, part, o, k, (o < OUTPUTS)[:, None] & (k < DEPTH)[None, :], total)
    row = group + tl.arange(0, 1)
    if y_sums is not None:
        mask = (o < tl.where(program % TILES == 0, OUTPUTS, 0))[None, :]
        write(y_sums, (part[0],), row, o, mask, tl.sum(y_total, 0, keep_dims=True))
    if x_sums is not None:
        mask = (k < tl.where(program // TILES % LINES == 0, DEPTH, 0))[None, :]
        write(x_sums, (part[0],), row, k, mask, tl.sum(x_total, 0, keep_dims=True))


def outer_sums(
    out: Tensor,
    y: Tensor,
    x: Tensor,
    operands: str,
    *,
    y_sum: Tensor | None = None,
    x_sum: Tensor | None = None,
    gate: Any = Gate(),  # noqa: B008 (it is a tuple)
    per_item: bool = False,
    window: tuple[int, int] = (1, 1),
) -> list[Sum]:
    """For `add_up`: `out[o, k] = Σ y[..., o] · x[..., k]` over the pixels of two maps, and each
    one's own sum. With a window (size, stride), k is as `window_places` has it."""
    (batch, height, width, outputs), channels = y.shape, x.shape[3]
    depth, groups = window[0] ** 2 * channels, batch if per_item else 1
    down, across = dot_side(outputs, 64), dot_side(depth, 128 if x_sum is None else 64)
    pixels = 32 if operands in ("float32", "tf32") else 64
    tiles = groups * triton.cdiv(outputs, down) * triton.cdiv(depth, across)
    blocks = batch // groups * triton.cdiv(height * width, pixels)
    count = max(1, min(blocks // 2, PROGRAMS // tiles))
    products, y_sums, x_sums = (
        None if result is None else y.new_empty(count, groups, *shape, dtype=torch.float32)
        for result, *shape in ((out, outputs, depth), (y_sum, outputs), (x_sum, depth))
    )
    right = planar_or_aligned if window == (1, 1) else steady
    tensors = products, y_sums, x_sums, planar_or_aligned(y), right(x)
    sizes = height, width, *x.shape[1:3], blocks, count, outputs, channels, *window
    constants = down, across, pixels, operands
    gate = Gate(gate.by_channel, gate.by_pixel)
    launch(_outer_sum_kernel, count * tiles, *tensors, gate, *sizes, *constants)
    assert products is not None
    vectors = (y_sum, y_sums), (x_sum, x_sums)
    return [(out, products), *((v, t.flatten(0, 1)) for v, t in vectors if t is not None)]
