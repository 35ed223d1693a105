"""A depthwise 3×3 and its activation on a wide tensor in memory, forward and backward.

A program takes a block of pixels and 32 channels. Neighbours come from the cache.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, pixel_block, read_pixels, shifted, write_pixels
from ..core.tiles import LOG2E, launch, normal_mass, read_row, read_vector, sigmoid, write

PIXELS = tl.constexpr(16)
LANES = tl.constexpr(32)
PARTS = 1024  # partial sums of the taps' gradients, at most


@triton.jit
def _convolve(
    wide: tl.tuple,
    pixels: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    taps: tl.tuple,
    bias: tl.tuple,
    c: tl.tensor,
    end: tl.tensor,
) -> tl.tensor:
    """The channels c before `end`. The taps are (9, channels)."""
    total = read_vector(bias, c, end)
    for tap in tl.static_range(9):
        near = shifted(pixels, tap // 3 - 1, tap % 3 - 1, height, width)
        total += read_pixels(wide, near, c, end) * read_row(taps, tap, c, c < end)
    return total


@triton.jit(do_not_specialize=SIDES)
def _activate_kernel(
    hidden: tl.tuple,
    dconv: tl.tuple,
    wide: tl.tuple,
    taps: tl.tuple,
    bias: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    HIDDEN: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """With `dconv`, `hidden` comes in as its own gradient."""
    TILES: tl.constexpr = (HIDDEN + LANES - 1) // LANES
    pixels = pixel_block(tl.program_id(0) // TILES, height, width, PIXELS)
    c = tl.program_id(0) % TILES * LANES + tl.arange(0, LANES)
    gate = _convolve(wide, pixels, height, width, taps, bias, c, HIDDEN)
    if GATED:
        value = _convolve(wide, pixels, height, width, taps, bias, HIDDEN + c, 2 * HIDDEN)
        share = normal_mass(gate)
        slope = 0.3989422804014327 * tl.exp2(gate * gate * (-0.5 * LOG2E))
    else:
        value, share = 1.0, sigmoid(gate)
        slope = share * (1 - share)
    if dconv is not None:
        incoming = read_pixels(hidden, pixels, c, HIDDEN)
        write_pixels(dconv, pixels, c, HIDDEN, incoming * value * (share + gate * slope))
        if GATED:
            write_pixels(dconv, pixels, HIDDEN + c, 2 * HIDDEN, incoming * gate * share)
        tl.debug_barrier()
    write_pixels(hidden, pixels, c, HIDDEN, gate * share * value)


def activate(
    hidden: Tensor, wide: Tensor, taps: Tensor, bias: Tensor | None, dconv: Tensor | None = None
) -> None:
    batch, height, width, channels = hidden.shape
    programs = (
        batch * triton.cdiv(height * width, PIXELS.value) * triton.cdiv(channels, LANES.value)
    )
    launch(
        _activate_kernel,
        programs,
        hidden,
        dconv,
        wide,
        taps,
        bias,
        height,
        width,
        channels,
        wide.shape[3] > channels,
    )


@triton.jit(do_not_specialize=SIDES)
def _transpose_kernel(
    wide: tl.tuple,
    parts: tl.tuple,
    dconv: tl.tuple,
    taps: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    WIDE: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (WIDE + LANES - 1) // LANES
    part, c = tl.program_id(0) // TILES, tl.program_id(0) % TILES * LANES + tl.arange(0, LANES)
    zero = tl.zeros((PIXELS, LANES), tl.float32)
    sums = zero, zero, zero, zero, zero, zero, zero, zero, zero, zero, zero
    block = part
    while block < jobs:
        pixels = pixel_block(block, height, width, PIXELS)
        value, dwide = read_pixels(wide, pixels, c, WIDE), zero
        grown = (sums[0] + read_pixels(dconv, pixels, c, WIDE),)
        for tap in tl.static_range(9):
            near = read_pixels(
                dconv, shifted(pixels, 1 - tap // 3, 1 - tap % 3, height, width), c, WIDE
            )
            dwide += near * read_row(taps, tap, c, c < WIDE)
            grown += (sums[1 + tap] + near * value,)  # type: ignore[assignment]
        sums = grown + (sums[10] + dwide,)  # type: ignore[assignment]  # noqa: RUF005
        tl.debug_barrier()
        write_pixels(wide, pixels, c, WIDE, dwide)
        block += tl.num_programs(0) // TILES
    for i in tl.static_range(11):
        write(
            parts,
            (part,),
            i + tl.arange(0, 1),
            c,
            (c < WIDE)[None, :],
            tl.sum(sums[i], 0, keep_dims=True),
        )


def transpose_convolution(wide: Tensor, dconv: Tensor, taps: Tensor) -> Tensor:
    """Replaces `wide` with its gradient. Returns (11, channels): the gradients of the
    convolution's bias, of its nine taps, and of a bias on `wide`."""
    batch, height, width, channels = wide.shape
    blocks = batch * triton.cdiv(height * width, PIXELS.value)
    parts = wide.new_empty(min(blocks, PARTS), 11, channels, dtype=torch.float32)
    programs = len(parts) * triton.cdiv(channels, LANES.value)
    launch(_transpose_kernel, programs, wide, parts, dconv, taps, height, width, blocks, channels)
    return parts.sum(0)
