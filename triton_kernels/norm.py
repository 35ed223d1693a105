"""Norms over channels, and the norm, gate and projection that close a state-space layer.

A program of the norm holds all the channels of a few pixels. One of the gate walks along the
channels of a block of pixels, with the output in registers, so no wide tensor is stored.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .core.maps import SIDES, pixel_block, project, read_pixels, write_pixels
from .core.tiles import (
    dot_side,
    launch,
    needs_exact_products,
    power_of_2,
    product,
    read_matrix,
    read_vector,
    sigmoid,
    write,
)

PARTS = 1024  # partial sums of the parameters' gradients, at most
GATE_PIXELS = tl.constexpr(64)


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
        _norm_kernel, blocks, out, x, norm.weight, norm.bias, norm.eps, *x.shape[1:3], **constants
    )


@triton.jit(do_not_specialize=SIDES)
def _norm_backward_kernel(
    dx: tl.tuple,
    parts: tl.tuple,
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
    arguments = dx, parts, x, dy, extra, norm.weight, norm.eps, *x.shape[1:3], blocks
    launch(_norm_backward_kernel, len(parts), *arguments, **constants)
    for gradient, total in zip((dweight, dbias), parts.sum(0), strict=True):
        gradient.copy_(total)


@triton.jit
def _deviation(
    y: tl.tuple, pixels: tl.tuple, shift: tl.tuple, mean: tl.tensor, d: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    return tl.where(
        (d < D)[None, :], read_pixels(y, pixels, d, D) + read_vector(shift, d, D) - mean, 0.0
    )


@triton.jit(do_not_specialize=SIDES)
def _gate_kernel(
    out: tl.tuple,
    y: tl.tuple,
    x: tl.tuple,
    residual: tl.tuple,
    weights: tl.tuple,
    norm_weight: tl.tuple,
    norm_bias: tl.tuple,
    eps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    D: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    pixels = pixel_block(tl.program_id(0) // TILES, height, width, GATE_PIXELS)
    rows, lanes = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK), tl.arange(0, 32)
    sums, squares = tl.zeros((GATE_PIXELS, 32), tl.float32), tl.zeros((GATE_PIXELS, 32), tl.float32)
    for first in range(0, D, 32):
        sums += _deviation(y, pixels, weights.shift, 0.0, first + lanes, D)
    mean = tl.sum(sums, 1, keep_dims=True) / D
    for first in range(0, D, 32):
        deviation = _deviation(y, pixels, weights.shift, mean, first + lanes, D)
        squares += deviation * deviation
    factor = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / D + eps)
    total = tl.zeros((GATE_PIXELS, BLOCK), tl.float32)
    for first in range(0, D, 32):
        d = first + lanes
        z = project(x, pixels, weights.gate_weight, (), d, D, C, "float32" if EXACT else "tf32")
        z += read_vector(weights.gate_bias, d, D)
        normed = (
            _deviation(y, pixels, weights.shift, mean, d, D)
            * factor
            * read_vector(norm_weight, d, D)
        )
        gated = (normed + read_vector(norm_bias, d, D)) * z * sigmoid(z)
        total += product(
            gated, tl.trans(read_matrix(weights.out_weight, (), rows, OUTPUTS, d, D)), EXACT
        )
    total += read_vector(weights.out_bias, rows, OUTPUTS)
    if residual is not None:
        total += read_pixels(residual, pixels, rows, OUTPUTS)
    write_pixels(out, pixels, rows, OUTPUTS, total)


def norm_gate(
    out: Tensor, y: Tensor, x: Tensor, norm: Any, weights: Any, residual: Tensor | None
) -> None:
    batch, height, width, outputs = out.shape
    block = dot_side(outputs, 128)
    programs = batch * triton.cdiv(height * width, GATE_PIXELS.value) * triton.cdiv(outputs, block)
    tensors = out, y, x, residual, weights, norm.weight, norm.bias
    sizes = height, width, x.shape[3], y.shape[3], outputs, block
    launch(
        _gate_kernel,
        programs,
        *tensors,
        norm.eps,
        *sizes,
        needs_exact_products(x),
        warps=4 if block < 128 else 8,
    )
