"""Norm, 1×1, depthwise 3×3, and then SiLU, or the gate, 1×1 and residual. See strips.py.

A step is two or four rows. In a narrow FFN a program takes all the wide channels in turn, with its
input in shared memory and its output in registers; the two begun rows wait in its own scratch, in
cache. Otherwise a program has one tile of channels, keeps those rows in registers and stores the
activation: the output, or an FFN's hidden map, which the pointwise kernel then projects.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import aligned, read_pixels, write_pixels
from ..core.products import dot, multiply, operand, operand_dtype
from ..core.tiles import dot_side, fixed, fresh, gelu, launch, read_matrix, read_vector, sigmoid
from ..norm.channel import channel_norm
from . import strips
from .pointwise import Term, pointwise
from .strips import COLUMNS, PLACES

TILE = tl.constexpr(64 * COLUMNS.value)


@triton.jit
def _inputs(top: tl.tensor, sides: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    n = tl.arange(0, ROWS * COLUMNS)
    return strips.pixels_at(top + n // COLUMNS, strips.product_columns(n), sides, 1)


@triton.jit
def _outputs(
    top: tl.tensor, first: tl.tensor, span: tl.tensor, sides: tl.tuple, ROWS: tl.constexpr
) -> tl.tuple:
    n = tl.arange(0, ROWS * COLUMNS)
    row, column = top - 1 + n // COLUMNS, n % COLUMNS
    return strips.owned(strips.pixels_at(row, column, sides, 1), row - first, column, span, 1)


@triton.jit
def _normed(
    x: tl.tensor, factor: tl.tensor, norm: tl.tuple, real: tl.tensor, c: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    x = x * factor * read_vector(norm.weight, c, C) + read_vector(norm.bias, c, C)
    return tl.where(real[:, None], x, 0.0)


@triton.jit
def _unstacked(tiles: tl.tensor) -> tl.tuple:
    if tiles.shape[2] == 2:
        rows = tl.split(tiles)
    else:
        even, odd = tl.split(tl.reshape(tiles, (64, COLUMNS, 2, 2)))
        first, third = tl.split(even)
        second, fourth = tl.split(odd)
        rows = first, second, third, fourth
    return rows


@triton.jit
def _activated(
    product: tl.tensor,
    begun: tl.tuple,
    top: tl.tensor,
    sides: tl.tuple,
    weights: tl.tuple,
    chunk: tl.tensor,
    HIDDEN: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tuple:
    """From a step's 1×1 to its activation's rows, and the two that it has begun."""
    WIDE: tl.constexpr = HIDDEN * (1 + GATED)
    e = strips.channels_at(tl.arange(0, 64), chunk, HIDDEN, GATED)
    taps = strips.read_taps(weights.depthwise, e, WIDE)
    bias = strips.read_bias(weights.depthwise_bias, e, WIDE)
    rows, done = _unstacked(strips.in_order(product)), ()
    for r in tl.static_range(len(rows)):
        row = strips.biased(rows[r], weights.in_bias, e, WIDE, top + r, sides, 1)
        row, begun = strips.roll(row, begun, taps, bias)
        if GATED:
            gate, value = strips.halves(row)
            done += (gelu(gate) * value,)  # type: ignore[assignment]
        else:
            done += (row * sigmoid(row),)  # type: ignore[assignment]
    return done, begun


@triton.jit
def _stacked(rows: tl.tuple) -> tl.tensor:
    """Four rows as (pixels, channels)."""
    joined = tl.join(tl.join(rows[0], rows[2]), tl.join(rows[1], rows[3]))
    return tl.reshape(tl.permute(joined, (2, 3, 1, 0)), (4 * COLUMNS, rows[0].shape[0]))


@triton.jit
def _unpacked(values: tl.tensor) -> tl.tensor:
    """Scratch holds a tile in the order in which threads load, so none needs another's values."""
    return tl.reshape(tl.permute(tl.reshape(values, (2, 2, 128, 4)), (0, 2, 1, 3)), (64, COLUMNS))


@triton.jit
def _packed(tile: tl.tensor) -> tl.tensor:
    return tl.reshape(tl.permute(tl.reshape(tile, (2, 128, 2, 4)), (0, 2, 1, 3)), (TILE,))


@triton.jit(do_not_specialize=PLACES)
def _ffn_kernel(
    out: tl.tuple,
    x: tl.tuple,
    scratch: tl.tuple,
    weights: tl.tuple,
    norm: tl.tuple,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    C: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    RESIDUAL: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    ROWS: tl.constexpr = 4
    sides, first = (batch, height, width), tl.program_id(0) * span
    top = first - 1
    while top < first + span:
        c, pixels = fresh(tl.arange(0, BLOCK), span + top, BLOCK), _inputs(top, sides, ROWS)
        source = read_pixels(x, pixels, c, C)
        if norm.weight is not None:
            factor = tl.rsqrt(tl.sum(source * source, 1, keep_dims=True) / C + norm.eps)
            source = _normed(source, factor, norm, pixels[3], c, C)
        source = tl.trans(operand(source, OPERANDS))
        total = tl.zeros((ROWS * COLUMNS, BLOCK), tl.float32)
        tl.debug_barrier()
        for chunk in range((HIDDEN + 31) // 32):
            # At the first step the scratch holds rubbish, which reaches only rows of another walk.
            kept = scratch[0] + tl.program_id(0) * scratch[1] + 2 * TILE * chunk
            kept += tl.arange(0, TILE)
            begun = (
                _unpacked(tl.load(kept, eviction_policy="evict_last")),
                _unpacked(tl.load(kept + TILE, eviction_policy="evict_last")),
            )
            matrix = strips.expansion(weights.in_weight, chunk, c, C, HIDDEN, True, OPERANDS)
            product = multiply(matrix, source, OPERANDS)
            hidden, begun = _activated(product, begun, top, sides, weights, chunk, HIDDEN, True)
            tl.debug_barrier()
            tl.store(kept, _packed(begun[0]), eviction_policy="evict_last")
            tl.store(kept + TILE, _packed(begun[1]), eviction_policy="evict_last")
            e = chunk * 32 + tl.arange(0, 32)
            matrix = read_matrix(weights.out_weight, (), c, OUTPUTS, e, HIDDEN)
            total = dot(_stacked(hidden), tl.trans(matrix), OPERANDS, total)
        pixels = _outputs(top, first, span, sides, ROWS)
        if RESIDUAL:
            total += read_pixels(x, pixels, c, C)
        write_pixels(out, pixels, c, OUTPUTS, total)
        top += ROWS


@triton.jit(do_not_specialize=PLACES)
def _activation_kernel(
    out: tl.tuple,
    x: tl.tuple,
    weights: tl.tuple,
    norm: tl.tuple,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    C: tl.constexpr,
    HIDDEN: tl.constexpr,
    OUTPUTS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """The programs of one walk are neighbours, so they find its input in the cache."""
    LANES: tl.constexpr = 64 // (1 + GATED)
    CHUNKS: tl.constexpr = (HIDDEN + LANES - 1) // LANES
    DEPTH: tl.constexpr = 16 if C <= 16 else 32
    sides, first = (batch, height, width), tl.program_id(0) // CHUNKS * span
    top, zero = first - 1, tl.zeros((64, COLUMNS), tl.float32)
    begun = zero, zero
    while top < first + span:
        chunk, pixels = fresh(tl.program_id(0) % CHUNKS, span + top, 1), _inputs(top, sides, ROWS)
        if norm.weight is not None:
            squares = tl.zeros((ROWS * COLUMNS, DEPTH), tl.float32)
            for start in range(0, C, DEPTH):
                values = read_pixels(x, pixels, start + tl.arange(0, DEPTH), C)
                squares += values * values
            factor = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / C + norm.eps)
        product = tl.zeros((64, ROWS * COLUMNS), tl.float32)
        for start in range(0, C, DEPTH):
            c = start + tl.arange(0, DEPTH)
            source = read_pixels(x, pixels, c, C)
            if norm.weight is not None:
                source = _normed(source, factor, norm, pixels[3], c, C)
            matrix = strips.expansion(weights.in_weight, chunk, c, C, HIDDEN, GATED, OPERANDS)
            product = multiply(matrix, tl.trans(operand(source, OPERANDS)), OPERANDS, product)
        hidden, begun = _activated(product, begun, top, sides, weights, chunk, HIDDEN, GATED)
        e = chunk * LANES + tl.arange(0, LANES)
        if GATED and ROWS == 4:
            write_pixels(out, _outputs(top, first, span, sides, ROWS), e, OUTPUTS, _stacked(hidden))
        else:  # 64 channels of all the rows at once would spill
            for r in tl.static_range(ROWS):
                pixels = _outputs(top + r, first, span, sides, 1)
                write_pixels(out, pixels, e, OUTPUTS, tl.trans(hidden[r]))
        top += ROWS


def depthwise_forward(
    out: Tensor, x: Tensor, norm: Any, weights: Any, residual: bool, operands: str
) -> None:
    *sides, channels = x.shape
    (hidden, chunks), gated = strips.chunks_of(weights), weights.out_weight is not None
    source, widest = x, max(channels, out.shape[3])
    if norm.weight is not None and norm.centred:  # the kernels have only the RMS norm
        channel_norm(source := x.new_empty(x.shape), x, norm)
        norm = type(norm)()
    norm = norm._replace(weight=fixed(norm.weight), bias=fixed(norm.bias), centred=None)
    # A float32 product takes each operand in two parts, and so twice the shared memory.
    if gated and widest <= (32 if operands == "float32" else 64) and source is x:
        walks, span = strips.share_rows(x, 1, 4, 1)
        scratch = x.new_empty(walks, chunks * 2 * TILE.value, dtype=torch.float32)
        tensors = aligned(out), aligned(x), scratch, strips.passed(weights), norm
        sizes = *sides, span, channels, hidden, out.shape[3], dot_side(widest, 64)
        return launch(_ffn_kernel, walks, *tensors, *sizes, residual, operands)
    rows = 2 if operands == "float32" else 4  # whose three products need a second accumulator
    walks, span = strips.share_rows(x, 1, rows, chunks)
    dtype = operand_dtype(operands)
    result = x.new_empty(*sides, strips.padded(hidden), dtype=dtype) if gated else out
    maps = aligned(result), aligned(source), strips.passed(weights._replace(out_weight=None))
    constants = channels, hidden, result.shape[3], gated, rows, operands
    launch(_activation_kernel, walks * chunks, *maps, norm, *sides, span, *constants)
    if gated:
        pointwise(out, [Term(result, weights.out_weight)], x if residual else None, False, operands)
