"""What follows the FFT conv block's 3×3 convolutions, which are cuDNN's: one pass for the bias, the
residual or ReLU, and the sums that the gate needs.

A program takes evenly spaced blocks of one item's pixels, and leaves one part of the sums.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, aligned, pixel_block, read_pixels, write_pixels
from ..core.tiles import bare, dot_side, launch, read_vector, sigmoid, write

TILE = 2048  # values
PARTS = 1056  # in all. It depends on no device, so neither does the order of the sums.
ROWS, CHANNELS = tl.constexpr(128), tl.constexpr(16)  # of the parts, at a time


@triton.jit(do_not_specialize=(*SIDES, "count"))
def _finish_kernel(
    out: tl.tuple,
    y: tl.tuple,
    residual: tl.tuple,
    bias: tl.tuple,
    parts: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    count: tl.tensor,
    C: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (C + BLOCK - 1) // BLOCK
    part, c = tl.program_id(0) // TILES, tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    blocks, block = tl.cdiv(height * width, PIXELS), part % count
    shift, total = read_vector(bias, c, C), tl.zeros((PIXELS, BLOCK), tl.float32)
    while block < blocks:
        pixels = pixel_block(part // count * blocks + block, height, width, PIXELS)
        values = read_pixels(y, pixels, c, C) + shift
        if residual is not None:
            values += read_pixels(residual, pixels, c, C)
        if RELU:
            values = tl.maximum(values, 0.0, propagate_nan=tl.PropagateNan.ALL)
        write_pixels(out, pixels, c, C, values)
        total += tl.where(pixels[3][:, None], values, 0.0)
        block += count
    if parts is not None:
        tl.store(parts[0] + part.to(tl.int64) * C + c, tl.sum(total, 0), c < C)


def _finish(
    out: Tensor, y: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool, summed: bool
) -> Tensor | None:
    batch, height, width, channels = out.shape
    block = dot_side(channels, 64)
    count = triton.cdiv(height * width, pixels := TILE // block)
    count = min(count, triton.cdiv(PARTS, batch)) if summed else count
    parts = out.new_empty(batch, count, channels, dtype=torch.float32) if summed else None
    tensors = *map(aligned, (out, y, residual)), bias, *bare(parts)
    sizes = height, width, count, channels, block, pixels
    launch(_finish_kernel, batch * count * triton.cdiv(channels, block), *tensors, *sizes, relu)
    return parts


def finish_convolution(
    out: Tensor, y: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool
) -> None:
    _finish(out, y, bias, residual, relu, False)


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


def finish_with_gate(
    s: Tensor, gate: Tensor, means: Tensor, y: Tensor, bias: Tensor, x: Tensor, eca: Tensor
) -> None:
    parts = _finish(s, y, bias, x, False, True)
    assert parts is not None
    batch, count, channels = parts.shape
    programs, per_pixel = (
        batch * triton.cdiv(channels, CHANNELS.value - 2),
        1 / s.shape[1:3].numel(),
    )
    launch(_gate_kernel, programs, gate, means, *bare(parts), eca[0, 0], per_pixel, count, channels)
