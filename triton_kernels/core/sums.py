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


@triton.jit
def _outer_sum(
    job: tl.tuple, program: tl.tensor, SHAPE: tl.constexpr, OPERANDS: tl.constexpr
) -> None:
    """A program has one tile of one part. Those of a part are neighbours, and share the cache."""
    OUTPUTS: tl.constexpr = SHAPE[0]
    C: tl.constexpr = SHAPE[1]
    SIZE: tl.constexpr = SHAPE[2]
    DOWN: tl.constexpr = SHAPE[4]
    ACROSS: tl.constexpr = SHAPE[5]
    PIXELS: tl.constexpr = SHAPE[6]
    DEPTH: tl.constexpr = SIZE * SIZE * C
    LINES: tl.constexpr = (OUTPUTS + DOWN - 1) // DOWN
    TILES: tl.constexpr = (DEPTH + ACROSS - 1) // ACROSS
    height, width = revealed(job.sides[0]), revealed(job.sides[1])
    x_height, x_width = revealed(job.sides[2]), revealed(job.sides[3])
    blocks, count = revealed(job.blocks), revealed(job.parts)
    k = program % TILES * ACROSS + tl.arange(0, ACROSS)
    o = program // TILES % LINES * DOWN + tl.arange(0, DOWN)
    block, group = program // (TILES * LINES) % count, program // (TILES * LINES) // count
    part = block, group
    total = tl.zeros((DOWN, ACROSS), tl.float32)
    y_total, x_total = tl.zeros((PIXELS, DOWN), tl.float32), tl.zeros((PIXELS, ACROSS), tl.float32)
    while block < blocks:
        pixels = pixel_block(group * blocks + block, height, width, PIXELS)
        left = read_pixels(job.y, pixels, o, OUTPUTS)
        places, mask = window_places(job.x, pixels, k, x_height, x_width, C, SIZE, SHAPE[3])
        right = tl.load(places, mask, other=0.0)
        total = dot(tl.trans(left), gated(right, job, pixels, width, k, C), OPERANDS, total)
        y_total += left
        x_total += right.to(tl.float32)
        block += count
    write(job.products, part, o, k, (o < OUTPUTS)[:, None] & (k < DEPTH)[None, :], total)
    row = group + tl.arange(0, 1)
    if job.y_sums is not None:
        mask = (o < tl.where(program % TILES == 0, OUTPUTS, 0))[None, :]
        write(job.y_sums, (part[0],), row, o, mask, tl.sum(y_total, 0, keep_dims=True))
    if job.x_sums is not None:
        mask = (k < tl.where(program // TILES % LINES == 0, DEPTH, 0))[None, :]
        write(job.x_sums, (part[0],), row, k, mask, tl.sum(x_total, 0, keep_dims=True))


@triton.jit(do_not_specialize=("split",))
def _outer_sums_kernel(
    first: tl.tuple,
    second: tl.tuple,
    split: tl.tensor,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    if SECOND is not None and tl.program_id(0) >= split:
        _outer_sum(second, tl.program_id(0) - split, SECOND, OPERANDS)
    else:
        _outer_sum(first, tl.program_id(0), FIRST, OPERANDS)


class OuterSum(NamedTuple):
    """`out[o, k] = Σ y[..., o] · x[..., k]` over the pixels of two maps, and each one's own sum.
    With a window (size, stride), k is as `window_places` has it."""

    out: Tensor
    y: Tensor
    x: Tensor
    y_sum: Tensor | None = None
    x_sum: Tensor | None = None
    gate: Any = Gate()  # of x
    per_item: bool = False
    window: tuple[int, int] = (1, 1)


class _Job(NamedTuple):
    products: Tensor
    y_sums: Tensor | None
    x_sums: Tensor | None
    y: Any
    x: Any
    by_channel: Tensor | None
    by_pixel: Tensor | None
    sides: tuple[int, ...]  # y's and x's. These three are disguised
    blocks: int
    parts: int


def _plan(wanted: OuterSum, operands: str) -> tuple[_Job, tuple[int, ...], int, list[Sum]]:
    """The job, its constants, its number of programs and its sums."""
    out, y, x, y_sum, x_sum, gate, per_item, window = wanted
    (batch, height, width, outputs), channels = y.shape, x.shape[3]
    depth, groups = window[0] ** 2 * channels, batch if per_item else 1
    down, across = dot_side(outputs, 64), dot_side(depth, 128 if x_sum is None else 64)
    pixels = 32 if operands in ("float32", "tf32") else 64
    tiles = groups * triton.cdiv(outputs, down) * triton.cdiv(depth, across)
    blocks = batch // groups * triton.cdiv(height * width, pixels)
    count = max(1, min(blocks // 2, PROGRAMS // tiles))
    products = y.new_empty(count, groups, outputs, depth, dtype=torch.float32)
    y_sums, x_sums = (
        None if result is None else products.new_empty(count, groups, length)
        for result, length in ((y_sum, outputs), (x_sum, depth))
    )
    left, right = planar_or_aligned(y), (planar_or_aligned if window == (1, 1) else steady)(x)
    sides = tuple(map(disguised, (height, width, *x.shape[1:3])))
    sizes = sides, disguised(blocks), disguised(count)
    job = _Job(products, y_sums, x_sums, left, right, gate.by_channel, gate.by_pixel, *sizes)
    vectors = [(v, t.flatten(0, 1)) for v, t in ((y_sum, y_sums), (x_sum, x_sums)) if t is not None]
    return (
        job,
        (outputs, channels, *window, down, across, pixels),
        count * tiles,
        [(out, products), *vectors],
    )


def outer_sums(operands: str, *wanted: OuterSum) -> list[Sum]:
    """Of one or two, in one launch, for `add_up`."""
    jobs, shapes, programs, sums = zip(*(_plan(each, operands) for each in wanted), strict=True)
    arguments = *(*jobs, None)[:2], programs[0], *(*shapes, None)[:2], operands
    launch(_outer_sums_kernel, sum(programs), *arguments)
    return [each for own in sums for each in own]
