"""The gradients of depthwise_forward.py, without the norm and the residual. See strips.py.

A program has one tile of the wide channels, and a step is one row. It expands that row again,
finds the activation's gradient one row up, and stores the wide tensor's own two rows up, so its
strip has rims of two. The taps' gradients stay in registers. The pointwise kernels do the rest.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import aligned, pixel_starts, read_pixels, write_pixels
from ..core.products import multiply, operand, operand_dtype
from ..core.sums import OuterSum, Sum, add_up, outer_sums
from ..core.tiles import (
    dot_side,
    fresh,
    gelu_slope,
    launch,
    normal_mass,
    read_matrix,
    sigmoid,
    write,
)
from . import strips
from .pointwise import Term, pointwise
from .strips import COLUMNS, PLACES


@triton.jit
def _matrix(
    weights: tl.tuple,
    chunk: tl.tensor,
    c: tl.tensor,
    C: tl.constexpr,
    HIDDEN: tl.constexpr,
    OF_OUTPUT: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    """What takes x to the wide tile; or dy to the activation's gradient, in both its halves."""
    if OF_OUTPUT:
        e = chunk * 32 + strips.product_rows() % 32
        matrix = operand(tl.trans(read_matrix(weights.out_weight, (), c, C, e, HIDDEN)), OPERANDS)
    else:
        GATED: tl.constexpr = weights.out_weight is not None
        matrix = strips.expansion(weights.in_weight, chunk, c, C, HIDDEN, GATED, OPERANDS)
    return matrix


@triton.jit
def _row_product(
    first: tl.tensor,
    x: tl.tuple,
    row: tl.tensor,
    sides: tl.tuple,
    weights: tl.tuple,
    chunk: tl.tensor,
    C: tl.constexpr,
    HIDDEN: tl.constexpr,
    OF_OUTPUT: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    """`first` is the matrix's first block. If that is all of it, it is kept from row to row."""
    DEPTH: tl.constexpr = first.shape[1]
    pixels = strips.pixels_at(row, strips.product_columns(tl.arange(0, COLUMNS)), sides, 2)
    total = tl.zeros((64, COLUMNS), tl.float32)
    for start in range(0, C, DEPTH):
        c = start + tl.arange(0, DEPTH)
        source = operand(read_pixels(x, pixels, c, C), OPERANDS)
        matrix = first if C <= DEPTH else _matrix(weights, chunk, c, C, HIDDEN, OF_OUTPUT, OPERANDS)
        total = multiply(matrix, tl.trans(source), OPERANDS, total)
    return tl.reshape(strips.in_order(total), (64, COLUMNS))


@triton.jit
def _read_tile(
    x: tl.tuple, row: tl.tensor, sides: tl.tuple, chunk: tl.tensor, C: tl.constexpr
) -> tl.tensor:
    """Each thread loads its own values. A plain load would impose its layout on all the tiles."""
    i = tl.arange(0, 64 * COLUMNS)
    pixels = strips.pixels_at(row, i % 4 * 8 + i // 128 % 8, sides, 2)
    c = chunk * 64 + i // 1024 * 32 + i // 4 % 32
    places = pixel_starts(x, pixels) + (c.to(tl.int64) * x[4])[:, None]
    values = tl.load(places, (pixels[3] & (c < C))[:, None], other=0.0).to(tl.float32)
    return tl.reshape(tl.permute(tl.reshape(values, (2, 8, 32, 4)), (0, 2, 3, 1)), (64, COLUMNS))


@triton.jit
def _through_gate(conv: tl.tensor, dhidden: tl.tensor) -> tl.tuple:
    """The activation, and the convolution's gradient."""
    gate, value = strips.halves(conv)
    share = normal_mass(gate)
    slope = gelu_slope(gate)
    slopes = tl.permute(tl.join(value * slope, gate * share), (2, 0, 1))
    return gate * share * value, dhidden * tl.reshape(slopes, (64, COLUMNS))


@triton.jit
def _by_thread(tile: tl.tensor) -> tl.tensor:
    return tl.sum(tl.reshape(tile, (64, 4, COLUMNS // 4)), 2)


@triton.jit(do_not_specialize=PLACES)
def _backward_kernel(
    dwide: tl.tuple,
    hidden: tl.tuple,
    x: tl.tuple,
    dy: tl.tuple,
    parts: tl.tuple,
    weights: tl.tuple,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    span: tl.tensor,
    C: tl.constexpr,
    HIDDEN: tl.constexpr,
    PADDED: tl.constexpr,
    OUTPUTS: tl.constexpr,
    DEPTH: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    GATED: tl.constexpr = weights.out_weight is not None
    WIDE: tl.constexpr = HIDDEN * (1 + GATED)
    CHUNKS: tl.constexpr = (WIDE + 63) // 64
    walk, chunk = tl.program_id(0) // CHUNKS, tl.program_id(0) % CHUNKS
    sides, first, column = (batch, height, width), walk * span, tl.arange(0, COLUMNS)
    e = strips.channels_at(tl.arange(0, 64), chunk, HIDDEN, GATED)
    expand = _matrix(weights, chunk, tl.arange(0, DEPTH), C, HIDDEN, False, OPERANDS)
    if GATED:
        project = _matrix(weights, chunk, tl.arange(0, DEPTH), OUTPUTS, HIDDEN, True, OPERANDS)
    zero, none = tl.zeros((64, COLUMNS), tl.float32), tl.zeros((64, 4), tl.float32)
    above, middle, begun = zero, zero, (zero, zero)
    sums, dbias = (none, none, none, none, none, none, none, none, none), none
    row = first - 2
    while row < first + span + 2:
        chunk = fresh(chunk, row + 2, 1)
        below = _row_product(expand, x, row, sides, weights, chunk, C, HIDDEN, False, OPERANDS)
        below = strips.biased(below, weights.in_bias, e, WIDE, row, sides, 2)
        near = strips.neighbours(above) + strips.neighbours(middle) + strips.neighbours(below)
        wide = strips.channels_at(tl.arange(0, 64), chunk, HIDDEN, GATED)
        taps = strips.read_taps(weights.depthwise, wide, WIDE)
        conv = strips.read_bias(weights.depthwise_bias, wide, WIDE)
        for tap in tl.static_range(9):
            conv += near[tap] * taps[tap]

        pixels = strips.pixels_at(row - 1, column, sides, 2)
        own = strips.owned(pixels, row - 1 - first, column, span, 2)
        if GATED:
            dhidden = _row_product(
                project, dy, row - 1, sides, weights, chunk, OUTPUTS, HIDDEN, True, OPERANDS
            )
            activation, dconv = _through_gate(conv, dhidden)
            write_pixels(hidden, own, chunk * 32 + tl.arange(0, 32), PADDED, tl.trans(activation))
        else:
            share = sigmoid(conv)
            dconv = _read_tile(dy, row - 1, sides, chunk, WIDE) * share * (1 + conv - conv * share)
        dconv = tl.where(pixels[3][None, :], dconv, 0.0)  # else a NaN could cross to another item
        counted, grown = tl.where(own[3][None, :], dconv, 0.0), ()
        for tap in tl.static_range(9):
            grown += (sums[tap] + _by_thread(counted * near[tap]),)  # type: ignore[assignment]
        sums = grown  # type: ignore[assignment]
        if weights.depthwise_bias is not None:
            dbias += _by_thread(counted)

        flipped = taps[8], taps[7], taps[6], taps[5], taps[4], taps[3], taps[2], taps[1], taps[0]
        result, begun = strips.roll(dconv, begun, flipped, 0.0)
        pixels = strips.pixels_at(row - 2, column, sides, 2)
        own = strips.owned(pixels, row - 2 - first, column, span, 2)
        place = strips.channels_at(tl.arange(0, 64), chunk, PADDED, GATED)
        write_pixels(dwide, own, place, PADDED * (1 + GATED), tl.trans(result))
        above, middle = middle, below
        row += 1
    for i in tl.static_range(10):
        total = tl.sum(sums[i] if i < 9 else dbias, 1, keep_dims=True)
        write(parts, (walk,), e, i + tl.arange(0, 1), (e < WIDE)[:, None], total)


def _by_half(sums: list[Sum], hidden: int, halves: int) -> list[Sum]:
    """The parts have each half's padding, which the gradients have not."""
    return [
        (half, parts.view(len(parts), halves, strips.padded(hidden), -1)[:, i])
        for whole, parts in sums
        if whole is not None
        for i, half in enumerate(whole.split(hidden))
    ]


def depthwise_backward(
    dx: Tensor, grads: Any, x: Tensor, weights: Any, dy: Tensor, operands: str
) -> None:
    *sides, channels = x.shape
    (hidden, chunks), gated = strips.chunks_of(weights), weights.out_weight is not None
    (walks, span), padded = strips.share_rows(x, 2, 1, chunks), strips.padded(hidden)
    dwide = dy.new_empty(*sides, padded * (1 + gated), dtype=operand_dtype(operands))
    activation = dwide.new_empty(*sides, padded) if gated else None
    parts = x.new_empty(walks, 10, len(weights.in_weight), dtype=torch.float32)
    tensors = *map(aligned, (dwide, activation, x, dy)), parts.mT, strips.passed(weights)
    depth = dot_side(channels, 32)
    sizes = *sides, span, channels, hidden, padded, dy.shape[3], depth
    launch(_backward_kernel, walks * chunks, *tensors, *sizes, operands)
    halves = zip(dwide.split(padded, 3), weights.in_weight.split(hidden), strict=True)
    pointwise(dx, [Term(half, weight.T) for half, weight in halves], None, False, operands)
    last = [] if activation is None else [OuterSum(grads.out_weight.T, activation, dy)]
    sums = outer_sums(operands, *last, OuterSum(grads.in_weight, dwide, x, grads.in_bias))
    sums[gated:] = _by_half(sums[gated:], hidden, 1 + gated)
    add_up(*sums, (grads.depthwise.T, parts), (grads.depthwise_bias, parts[:, 9]))
