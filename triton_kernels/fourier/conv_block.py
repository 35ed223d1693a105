"""The passes of the FFT conv block that have no product: what follows a convolution of cuDNN's, and
the channels' means with their ECA gate.

For the means a program takes evenly spaced blocks of one item's pixels, and leaves one part.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..conv.pointwise import finish
from ..core.maps import SIDES, aligned, pixel_block, planar_or_aligned, read_pixels
from ..core.tiles import (
    bare,
    dot_side,
    launch,
    origin,
    read,
    read_matrix,
    read_vector,
    sigmoid,
    write,
)

TILE = 2048  # values
PARTS = 1056  # in all. It depends on no device, so neither does the order of the sums.
ROWS, CHANNELS = tl.constexpr(128), tl.constexpr(16)  # of the parts, at a time


def _tile(channels: int) -> tuple[int, int]:
    """Its pixels and channels."""
    return TILE // dot_side(channels, 64), dot_side(channels, 64)


def _tiles(x: Tensor) -> int:
    (batch, height, width, channels), (pixels, block) = x.shape, _tile(x.shape[3])
    return batch * triton.cdiv(height * width, pixels) * triton.cdiv(channels, block)


@triton.jit(do_not_specialize=SIDES)
def _finish_kernel(
    out: tl.tuple,
    y: tl.tuple,
    residual: tl.tuple,
    bias: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (C + BLOCK - 1) // BLOCK
    pixels = pixel_block(tl.program_id(0) // TILES, height, width, PIXELS)
    c = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    finish(
        out, read_pixels(y, pixels, c, C) + read_vector(bias, c, C), residual, pixels, c, C, RELU
    )


def finish_convolution(
    out: Tensor, y: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool
) -> None:
    tensors = *map(planar_or_aligned, (out, y, residual)), bias
    launch(_finish_kernel, _tiles(out), *tensors, *out.shape[1:], *_tile(out.shape[3]), relu)


@triton.jit(do_not_specialize=(*SIDES, "count"))
def _sums_kernel(
    parts: tl.tuple,
    s: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (C + BLOCK - 1) // BLOCK
    part, c = tl.program_id(0) // TILES, tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    blocks, block = tl.cdiv(height * width, PIXELS), part % count
    total = tl.zeros((PIXELS, BLOCK), tl.float32)
    while block < blocks:
        pixels = pixel_block(part // count * blocks + block, height, width, PIXELS)
        total += read_pixels(s, pixels, c, C)
        block += count
    tl.store(parts[0] + part.to(tl.int64) * C + c, tl.sum(total, 0), c < C)


@triton.jit(do_not_specialize=["count"])
def _gate_kernel(
    gate: tl.tuple,
    means: tl.tuple,
    parts: tl.tuple,
    eca: tl.tuple,
    per_pixel: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
) -> None:
    """A program adds up its own channels, and the next one on either side."""
    OWN: tl.constexpr = CHANNELS - 2
    TILES: tl.constexpr = (C + OWN - 1) // OWN
    item, i, rows = tl.program_id(0) // TILES, tl.arange(0, CHANNELS), tl.arange(0, ROWS)[:, None]
    c = tl.program_id(0) % TILES * OWN + i - 1
    places = parts[0] + (item.to(tl.int64) * count + rows) * C + c[None, :]
    total = tl.zeros((ROWS, CHANNELS), tl.float32)
    while count > 0:
        total += tl.load(places, (rows < count) & ((c >= 0) & (c < C))[None, :], other=0.0)
        places += ROWS * C
        count -= ROWS
    mean = tl.sum(total, 0, keep_dims=True) * per_pixel
    tap = i[:, None] - i[None, :] + 1
    is_tap = (tap >= 0) & (tap < 3)
    taps = tl.load(eca[0] + tap.to(tl.int64) * eca[1], is_tap, other=0.0).to(tl.float32)
    logits = tl.sum(tl.where(is_tap, taps * tl.trans(mean), 0.0), 0, keep_dims=True)
    row, mask = item + tl.arange(0, 1), ((i > 0) & (i <= OWN) & (c < C))[None, :]
    write(means, (), row, c, mask, mean)
    write(gate, (), row, c, mask, sigmoid(logits))


def channel_gate(gate: Tensor, means: Tensor, s: Tensor, eca: Tensor) -> None:
    batch, height, width, channels = s.shape
    pixels, block = _tile(channels)
    count = min(triton.cdiv(height * width, pixels), triton.cdiv(PARTS, batch))
    parts = bare(means.new_empty(batch, count, channels))
    programs, sizes = batch * count * triton.cdiv(channels, block), (count, channels)
    launch(_sums_kernel, programs, *parts, aligned(s), height, width, *sizes, pixels, block)
    programs = batch * triton.cdiv(channels, CHANNELS.value - 2)
    launch(_gate_kernel, programs, gate, means, *parts, eca[0, 0], 1 / (height * width), *sizes)


@triton.jit
def _dlogits(
    gate: tl.tuple,
    dgate: tl.tuple,
    items: tl.tensor,
    batch: tl.tensor,
    c: tl.tensor,
    C: tl.constexpr,
) -> tl.tensor:
    mask = (items < batch)[:, None] & ((c >= 0) & (c < C))[None, :]
    opened = read(gate, (), items, c, mask)
    return read(dgate, (), items, c, mask) * opened * (1 - opened)


@triton.jit(do_not_specialize=(*SIDES, "batch"))
def _gate_backward_kernel(
    ds: tl.tuple,
    deca: tl.tuple,
    gate: tl.tuple,
    dgate: tl.tuple,
    means: tl.tuple,
    eca: tl.tuple,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """The first three programs each sum one tap's gradient. The rest each have a tile of ds."""
    TILES: tl.constexpr = (C + BLOCK - 1) // BLOCK
    program = tl.program_id(0)
    if program < 3:
        total, first = tl.zeros((PIXELS, BLOCK), tl.float32), program * 0
        while first < batch:
            items = first + tl.arange(0, PIXELS)
            for tile in range(TILES):
                own = tile * BLOCK + tl.arange(0, BLOCK)
                dlogits = _dlogits(gate, dgate, items, batch, own + 1 - program, C)
                total += dlogits * read_matrix(means, (), items, batch, own, C)
            first += PIXELS
        tl.store(deca[0] + program.to(tl.int64) * deca[1], tl.sum(total))
    else:
        pixels = pixel_block((program - 3) // TILES, height, width, PIXELS)
        c, item = (program - 3) % TILES * BLOCK + tl.arange(0, BLOCK), pixels[0] + tl.arange(0, 1)
        dmeans = tl.zeros((1, BLOCK), tl.float32)
        for tap in tl.static_range(3):
            weight = tl.load(origin(eca, (tap,))).to(tl.float32)
            dmeans += weight * _dlogits(gate, dgate, item, batch, c + 1 - tap, C)
        finish(ds, dmeans / (height * width), ds, pixels, c, C, False)


def channel_gate_backward(
    ds: Tensor, deca: Tensor, gate: Tensor, means: Tensor, eca: Tensor, dgate: Tensor
) -> None:
    tensors = aligned(ds), deca[0, 0], gate, dgate, means, eca[0, 0]
    launch(_gate_backward_kernel, 3 + _tiles(ds), *tensors, *ds.shape, *_tile(ds.shape[3]))
