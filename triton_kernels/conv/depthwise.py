"""Norm, 1×1, depthwise 3×3, and then SiLU, or the gate, 1×1 and residual.

On narrow maps memory is the limit, and one kernel does it all. A program expands a patch with its
halo, 16 channels at a time, into its own scratch, which stays in cache; the output stays in
registers. On wide maps, and for gradients, the products go to cuBLAS, in bands of rows.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, read_pixels, shifted, write_pixels
from ..core.tiles import (
    dot_side,
    fresh,
    launch,
    needs_exact_products,
    normal_mass,
    origin,
    packed,
    product,
    read_matrix,
    read_row,
    read_vector,
    sigmoid,
)
from ..norm import channel_norm, standardise
from .activation import activate, transpose_convolution

WIDEST_FUSED = 64
PATCH_ROWS = tl.constexpr(8)  # with the halo
PATCH_COLUMNS = tl.constexpr(16)
MARGIN = tl.constexpr(18)  # pixels of scratch around a patch, so that the taps need no masks
PROGRAMS = 528
BAND_VALUES = 1 << 25  # of the wide tensor


@triton.jit
def _expand(
    staged: tl.tensor,
    normed: tl.tensor,
    on_map: tl.tensor,
    weights: tl.tuple,
    e: tl.tensor,
    end: tl.tensor,
    C: tl.constexpr,
    EXACT: tl.constexpr,
) -> tl.tensor:
    """The depthwise convolution's channels e. On the halo it is rubbish, which nothing uses."""
    matrix = read_matrix(weights.in_weight, (), e, end, tl.arange(0, normed.shape[1]), C)
    wide = product(normed, tl.trans(matrix), EXACT) + read_vector(weights.in_bias, e, end)
    tl.debug_barrier()
    tl.store(staged, tl.where(on_map[:, None], wide, 0.0))
    tl.debug_barrier()
    total = tl.zeros_like(wide) + read_vector(weights.depthwise_bias, e, end)
    for row in tl.range(3, loop_unroll_factor=1):  # all nine loads at once would spill
        for column in tl.static_range(3):
            near = tl.load(staged + ((row - 1) * PATCH_COLUMNS + column - 1) * 16)
            total += near * read_row(weights.depthwise, 3 * row + column, e, e < end)
    return total


@triton.jit(do_not_specialize=SIDES)
def _depthwise_kernel(
    out: tl.tuple,
    x: tl.tuple,
    scratch: tl.tuple,
    weights: tl.tuple,
    norm_weight: tl.tuple,
    norm_bias: tl.tuple,
    eps: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    C: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    RESIDUAL: tl.constexpr,
    EXACT: tl.constexpr,
) -> None:
    p, job = tl.arange(0, PATCH_ROWS * PATCH_COLUMNS), tl.program_id(0)
    row, column = p // PATCH_COLUMNS, p % PATCH_COLUMNS
    staged = packed(origin(scratch, (job,)), p + MARGIN, 16)
    inside = (row > 0) & (row < PATCH_ROWS - 1) & (column > 0) & (column < PATCH_COLUMNS - 1)
    down, across = tl.cdiv(height, PATCH_ROWS - 2), tl.cdiv(width, PATCH_COLUMNS - 2)
    while job < jobs:
        top = job // across % down * (PATCH_ROWS - 2) - 1
        left = job % across * (PATCH_COLUMNS - 2) - 1
        patch = shifted((job // across // down, row, column, p >= 0), top, left, height, width)
        own = patch[0], patch[1], patch[2], patch[3] & inside
        c = fresh(tl.arange(0, BLOCK), job, BLOCK)
        normed = read_pixels(x, patch, c, C)
        if norm_weight is not None:
            unit, _ = standardise(normed, c, eps, C, False)
            normed = unit * read_vector(norm_weight, c, C) + read_vector(norm_bias, c, C)
        total = tl.zeros(normed.shape, tl.float32)
        for first in range(0, HIDDEN, 16):
            e = first + tl.arange(0, 16)
            gate = _expand(staged, normed, patch[3], weights, e, HIDDEN, C, EXACT)
            if weights.out_weight is None:
                write_pixels(out, own, e, HIDDEN, gate * sigmoid(gate))
            else:
                value = _expand(staged, normed, patch[3], weights, HIDDEN + e, 2 * HIDDEN, C, EXACT)
                matrix = read_matrix(weights.out_weight, (), c, OUTPUTS, e, HIDDEN)
                total += product(gate * normal_mass(gate) * value, tl.trans(matrix), EXACT)
        if weights.out_weight is not None:
            c = fresh(c, jobs - job, BLOCK)
            if RESIDUAL:
                total += read_pixels(x, own, c, C)
            write_pixels(out, own, c, OUTPUTS, total)
        job += tl.num_programs(0)


def _bands(x: Tensor, wide: int) -> Iterator[tuple[slice, slice, slice]]:
    """Each band's own rows; those with a halo; and where its own are among those."""
    batch, height, width, _ = x.shape
    rows = max(16, BAND_VALUES // (batch * width * wide))
    for top in range(0, height, rows):
        first, count = max(0, top - 1), min(rows, height - top)
        yield (
            slice(top, top + rows),
            slice(first, top + rows + 1),
            slice(top - first, top - first + count),
        )


def _prepared(weights: Any, dtype: torch.dtype | None = None) -> Any:
    """The taps as (9, channels), and the operands of cuBLAS in one dtype."""
    names = ("in_weight", "in_bias", "out_weight") if dtype else ()
    cast = {name: t.to(dtype) for name in names if (t := getattr(weights, name)) is not None}
    return weights._replace(**cast, depthwise=weights.depthwise.T.contiguous())


def _banded_forward(out: Tensor, x: Tensor, norm: Any, weights: Any, residual: bool) -> None:
    weights = _prepared(weights, x.dtype)
    for own, around, inner in _bands(x, len(weights.in_weight)):
        band = x[:, around]
        if norm.weight is not None:
            band = band.new_empty(band.shape)
            channel_norm(band, x[:, around], norm)
        wide = F.linear(band, weights.in_weight, weights.in_bias)
        halves = 1 if weights.out_weight is None else 2
        result = wide.new_empty(*wide.shape[:3], wide.shape[3] // halves)
        activate(result, wide, weights.depthwise, weights.depthwise_bias)
        if weights.out_weight is not None:
            result = F.linear(result, weights.out_weight)
        if residual:
            torch.add(result[:, inner], x[:, own], out=out[:, own])
        else:
            out[:, own] = result[:, inner]


def depthwise_forward(out: Tensor, x: Tensor, norm: Any, weights: Any, residual: bool) -> None:
    (batch, height, width, channels), gated = x.shape, weights.out_weight is not None
    widest = max(channels, out.shape[3] if gated else 0)
    if widest > WIDEST_FUSED:
        return _banded_forward(out, x, norm, weights, residual)
    jobs = (
        batch
        * triton.cdiv(height, PATCH_ROWS.value - 2)
        * triton.cdiv(width, PATCH_COLUMNS.value - 2)
    )
    scratch = x.new_empty(
        min(jobs, PROGRAMS),
        (PATCH_ROWS.value * PATCH_COLUMNS.value + 2 * MARGIN.value) * 16,
        dtype=torch.float32,
    )
    x = x if x.stride(3) == 1 else x.contiguous()
    tensors = out, x, scratch, _prepared(weights), norm.weight, norm.bias
    sizes = height, width, jobs, channels, len(weights.in_weight) // (1 + gated), out.shape[3]
    constants = dot_side(widest, WIDEST_FUSED), residual, needs_exact_products(x)
    launch(_depthwise_kernel, len(scratch), *tensors, norm.eps, *sizes, *constants, warps=8)


def depthwise_backward(dx: Tensor, grads: Any, x: Tensor, weights: Any, dy: Tensor) -> None:
    """A band with its halo is a map of its own, whose incoming gradient is zero on the halo."""
    weights = _prepared(weights, dy.dtype)
    totals: list[Any] = [0] * 5
    dx.zero_()
    for own, around, inner in _bands(x, len(weights.in_weight)):
        band = x[:, around].to(dy.dtype)
        incoming = dy.new_zeros(*band.shape[:3], dy.shape[3])
        incoming[:, inner] = dy[:, own]
        wide = F.linear(band, weights.in_weight, weights.in_bias)
        hidden = incoming if weights.out_weight is None else incoming @ weights.out_weight
        dconv = torch.empty_like(wide)
        activate(hidden, wide, weights.depthwise, weights.depthwise_bias, dconv)
        vectors = transpose_convolution(wide, dconv, weights.depthwise)
        dx[:, around] += wide @ weights.in_weight
        parts = [
            wide.flatten(0, 2).T @ band.flatten(0, 2),
            vectors[10],
            vectors[1:10].T,
            vectors[0],
        ]
        if weights.out_weight is not None:
            parts.append(incoming.flatten(0, 2).T @ hidden.flatten(0, 2))
        totals = [total + part.float() for total, part in zip(totals, parts, strict=False)]
    for gradient, total in zip(grads, totals, strict=False):
        if gradient is not None:
            gradient.copy_(total)
