"""Norms over channels. A program holds all the channels of a few pixels."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, aligned, pixel_block, read_pixels, write_pixels
from ..core.sums import add_up
from ..core.tiles import launch, power_of_2, read_vector, write

PARTS = 1024  # partial sums of the parameters' gradients, at most


@triton.jit
def standardise(
    x: tl.tensor, c: tl.tensor, eps: tl.tensor, C: tl.constexpr, CENTRED: tl.constexpr
) -> tl.tuple:
    """x before the norm's weight and bias, and each pixel's factor."""
    if CENTRED:
        x = tl.where((c < C)[None, :], x - tl.sum(x, 1, keep_dims=True) / C, 0.0)
    factor = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / C + eps)
    return x * factor, factor


def _tiling(x: Tensor, norm: Any) -> tuple[int, dict[str, Any]]:
    """The number of blocks of pixels, and the kernels' constants."""
    batch, height, width, channels = x.shape
    block_c = power_of_2(channels)
    pixels = max(1, 2048 // block_c)
    constants = {"C": channels, "BLOCK_C": block_c, "PIXELS": pixels, "CENTRED": norm.centred}
    warps = min(16, max(4, block_c // 512))
    return batch * triton.cdiv(height * width, pixels), {**constants, "warps": warps}


@triton.jit(do_not_specialize=SIDES)
def _norm_kernel(
    out: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    eps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PIXELS: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    pixels, c = pixel_block(tl.program_id(0), height, width, PIXELS), tl.arange(0, BLOCK_C)
    unit, _ = standardise(read_pixels(x, pixels, c, C), c, eps, C, CENTRED)
    write_pixels(out, pixels, c, C, unit * read_vector(weight, c, C) + read_vector(bias, c, C))


def channel_norm(out: Tensor, x: Tensor, norm: Any) -> None:
    blocks, constants = _tiling(x, norm)
    launch(
        _norm_kernel,
        blocks,
        aligned(out),
        aligned(x),
        norm.weight,
        norm.bias,
        norm.eps,
        *x.shape[1:3],
        **constants,
    )


@triton.jit(do_not_specialize=SIDES)
def _norm_backward_kernel(
    parts: tl.tuple,
    dx: tl.tuple,
    x: tl.tuple,
    dy: tl.tuple,
    extra: tl.tuple,
    weight: tl.tuple,
    eps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    PIXELS: tl.constexpr,
    CENTRED: tl.constexpr,
) -> None:
    c, block = tl.arange(0, BLOCK_C), tl.program_id(0)
    dweight = tl.zeros((PIXELS, BLOCK_C), tl.float32)
    dbias = tl.zeros((PIXELS, BLOCK_C), tl.float32)
    while block < jobs:
        pixels = pixel_block(block, height, width, PIXELS)
        unit, factor = standardise(read_pixels(x, pixels, c, C), c, eps, C, CENTRED)
        incoming = read_pixels(dy, pixels, c, C)
        dweight += tl.where(pixels[3][:, None], incoming * unit, 0.0)
        dbias += incoming
        g = incoming * read_vector(weight, c, C)
        result = g - unit * (tl.sum(g * unit, 1, keep_dims=True) / C)
        if CENTRED:
            result -= tl.sum(g, 1, keep_dims=True) / C
        result *= factor
        if extra is not None:
            result += read_pixels(extra, pixels, c, C)
        write_pixels(dx, pixels, c, C, result)
        block += tl.num_programs(0)
    row, real = tl.arange(0, 1), (c < C)[None, :]
    write(parts, (tl.program_id(0),), row, c, real, tl.sum(dweight, 0, keep_dims=True))
    write(parts, (tl.program_id(0),), row + 1, c, real, tl.sum(dbias, 0, keep_dims=True))


def channel_norm_backward(
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor,
    x: Tensor,
    norm: Any,
    dy: Tensor,
    extra: Tensor | None,
) -> None:
    blocks, constants = _tiling(x, norm)
    parts = x.new_empty(min(blocks, PARTS), 2, x.shape[3], dtype=torch.float32)
    arguments = (
        parts,
        *map(aligned, (dx, x, dy, extra)),
        norm.weight,
        norm.eps,
        *x.shape[1:3],
        blocks,
    )
    launch(_norm_backward_kernel, len(parts), *arguments, **constants)
    add_up((dweight, parts[:, 0]), (dbias, parts[:, 1]))
