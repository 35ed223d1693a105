"""The norm, gate and projection that close a state-space layer.

A program walks along the wide channels of a block of pixels, with the output in registers, so no
wide map is stored. It reads the scan's result three times, the later two from the cache. Backward
it stores the gated map and the gate's gradient, whose products the pointwise kernels make.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..conv.pointwise import Term, pointwise
from ..core.maps import SIDES, aligned, pixel_block, project, read_pixels, write_pixels
from ..core.products import dot, operand_dtype
from ..core.sums import PROGRAMS, OuterSum, add_up, outer_sums
from ..core.tiles import dot_side, fixed, fresh, launch, read_matrix, read_vector, sigmoid

LANES = tl.constexpr(32)


@triton.jit
def _deviation(
    y: tl.tuple, pixels: tl.tuple, shift: tl.tuple, mean: tl.tensor, d: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    values = read_pixels(y, pixels, d, D) + read_vector(shift, d, D) - mean
    return tl.where((d < D)[None, :], values, 0.0)


@triton.jit
def _statistics(
    y: tl.tuple, pixels: tl.tuple, shift: tl.tuple, eps: tl.tensor, D: tl.constexpr
) -> tl.tuple:
    """Each pixel's mean, and the factor on its deviations."""
    PIXELS: tl.constexpr = pixels[1].shape[0]
    sums, squares = tl.zeros((PIXELS, LANES), tl.float32), tl.zeros((PIXELS, LANES), tl.float32)
    for first in range(0, D, LANES):
        sums += _deviation(y, pixels, shift, 0.0, first + tl.arange(0, LANES), D)
    mean = tl.sum(sums, 1, keep_dims=True) / D
    for first in range(0, D, LANES):
        deviation = _deviation(y, pixels, shift, mean, first + tl.arange(0, LANES), D)
        squares += deviation * deviation
    return mean, tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / D + eps)


@triton.jit(do_not_specialize=SIDES)
def _gate_kernel(
    out: tl.tuple,
    y: tl.tuple,
    x: tl.tuple,
    residual: tl.tuple,
    weights: tl.tuple,
    norm: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    C: tl.constexpr,
    D: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    PIXELS: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    pixels = pixel_block(tl.program_id(0) // TILES, height, width, PIXELS)
    o = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    mean, factor = _statistics(y, pixels, weights.shift, norm.eps, D)
    total = tl.zeros((PIXELS, BLOCK), tl.float32)
    for first in range(0, D, LANES):
        d = first + tl.arange(0, LANES)
        z = project(x, pixels, weights.gate_weight, (), d, D, C, OPERANDS)
        z += read_vector(weights.gate_bias, d, D)
        unit = _deviation(y, pixels, weights.shift, mean, d, D) * factor
        normed = unit * read_vector(norm.weight, d, D) + read_vector(norm.bias, d, D)
        matrix = read_matrix(weights.out_weight, (), o, OUTPUTS, d, D)
        total = dot(normed * z * sigmoid(z), tl.trans(matrix), OPERANDS, total)
    total += read_vector(weights.out_bias, o, OUTPUTS)
    if residual is not None:
        total += read_pixels(residual, pixels, o, OUTPUTS)
    write_pixels(out, pixels, o, OUTPUTS, total)


def _passed(weights: Any, norm: Any) -> tuple[Any, Any]:
    norm = norm._replace(weight=fixed(norm.weight), bias=fixed(norm.bias), centred=None)
    return type(weights)(*map(fixed, weights)), norm


def norm_gate(
    operands: str,
    out: Tensor,
    y: Tensor,
    x: Tensor,
    norm: Any,
    weights: Any,
    residual: Tensor | None,
) -> None:
    batch, height, width, outputs = out.shape
    block, pixels = dot_side(outputs, 128), 64
    programs = batch * triton.cdiv(height * width, pixels) * triton.cdiv(outputs, block)
    tensors = *map(aligned, (out, y, x, residual)), *_passed(weights, norm)
    sizes = height, width, x.shape[3], y.shape[3], outputs, block
    launch(_gate_kernel, programs, *tensors, *sizes, pixels, operands)


@triton.jit
def _add_to_part(
    parts: tl.tuple,
    row: tl.constexpr,
    d: tl.tensor,
    D: tl.constexpr,
    values: tl.tensor,
    block: tl.tensor,
) -> None:
    """Adds a tile's sums over pixels to the program's own, which its first block sets."""
    places = parts[0] + tl.program_id(0) * parts[1] + row * parts[2] + d
    earlier = tl.load(places, d < tl.where(block == tl.program_id(0), 0, D), other=0.0)
    tl.debug_barrier()
    tl.store(places, earlier + tl.sum(values, 0), d < D)


@triton.jit(do_not_specialize=SIDES)
def _backward_kernel(
    dy: tl.tuple,
    dz: tl.tuple,
    gated: tl.tuple,
    y: tl.tuple,
    x: tl.tuple,
    dout: tl.tuple,
    parts: tl.tuple,
    out_transposed: tl.tuple,
    weights: tl.tuple,
    norm: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    C: tl.constexpr,
    D: tl.constexpr,
    OUTPUTS: tl.constexpr,
    PIXELS: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """The gradient after the norm waits in dy until its two sums over channels are known."""
    block = tl.program_id(0)
    while block < jobs:
        pixels = pixel_block(block, height, width, PIXELS)
        mean, factor = _statistics(y, pixels, weights.shift, norm.eps, D)
        level, slope = tl.zeros((PIXELS, 1), tl.float32), tl.zeros((PIXELS, 1), tl.float32)
        for first in range(0, D, LANES):
            d = fresh(first + tl.arange(0, LANES), block, LANES)
            pixels = pixel_block(fresh(block, jobs + first, 1), height, width, PIXELS)
            z = project(x, pixels, weights.gate_weight, (), d, D, C, OPERANDS)
            z += read_vector(weights.gate_bias, d, D)
            dgated = project(dout, pixels, out_transposed, (), d, D, OUTPUTS, OPERANDS)
            unit = _deviation(y, pixels, weights.shift, mean, d, D) * factor
            scale, share = read_vector(norm.weight, d, D), sigmoid(z)
            normed, dnormed = unit * scale + read_vector(norm.bias, d, D), dgated * z * share
            write_pixels(gated, pixels, d, D, normed * z * share)
            write_pixels(dz, pixels, d, D, dgated * normed * share * (1 + z - z * share))
            write_pixels(dy, pixels, d, D, dnormed * scale)
            level += tl.sum(dnormed * scale, 1, keep_dims=True) / D
            slope += tl.sum(dnormed * scale * unit, 1, keep_dims=True) / D
            _add_to_part(parts, 0, d, D, tl.where(pixels[3][:, None], dnormed * unit, 0.0), block)
            _add_to_part(parts, 1, d, D, dnormed, block)
        tl.debug_barrier()
        for first in range(0, D, LANES):
            d = fresh(first + tl.arange(0, LANES), block, LANES)
            pixels = pixel_block(fresh(block, jobs + first, 1), height, width, PIXELS)
            unit = _deviation(y, pixels, weights.shift, mean, d, D) * factor
            result = (read_pixels(dy, pixels, d, D) - level - unit * slope) * factor
            tl.debug_barrier()
            write_pixels(dy, pixels, d, D, result)
            if weights.shift is not None:
                _add_to_part(parts, 2, d, D, tl.where(pixels[3][:, None], result, 0.0), block)
        block += tl.num_programs(0)


def norm_gate_backward(
    operands: str,
    dy: Tensor,
    dx: Tensor,
    dnorm: Any,
    grads: Any,
    y: Tensor,
    x: Tensor,
    norm: Any,
    weights: Any,
    dout: Tensor,
) -> None:
    batch, height, width, wide = y.shape
    pixels = 16 if wide % 4 else 64  # where loads are not vectors, their addresses would spill
    blocks = batch * triton.cdiv(height * width, pixels)
    dz, gated = (x.new_empty(y.shape, dtype=operand_dtype(operands)) for _ in range(2))
    parts = x.new_empty(min(blocks, 2 * PROGRAMS), 3, wide, dtype=torch.float32)
    tensors = *map(aligned, (dy, dz, gated, y, x, dout)), parts, fixed(weights.out_weight.T)
    sizes = height, width, blocks, x.shape[3], wide, dout.shape[3]
    arguments = *tensors, *_passed(weights, norm), *sizes, pixels, operands
    launch(_backward_kernel, len(parts), *arguments)
    pointwise(dx, [Term(dz, weights.gate_weight.T)], None, False, operands)
    gate = OuterSum(grads.gate_weight, dz, x, grads.gate_bias)
    add_up(
        *outer_sums(operands, gate, OuterSum(grads.out_weight, dout, gated, grads.out_bias)),
        *zip((dnorm.weight, dnorm.bias, grads.shift), parts.unbind(1), strict=True),
    )
