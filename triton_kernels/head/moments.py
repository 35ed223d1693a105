"""The moments of a stage's normalised k and v, while those are in registers; and their gradient.

A program has a tile of pixels, and 64 columns each of k and v. It multiplies them whole, which the
tensor cores do in less time than sorting the heads apart would take, and keeps each head's block.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import pixel_starts
from ..core.products import dot, multiply
from ..core.tiles import dot_side, launch, origin, power_of_2
from .inputs import reciprocal
from .values import PIXELS, PLACE, WIDEST, Values, tile_of, values_of


@triton.jit
def _heads(t: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.reshape(t, (PIXELS, t.shape[1] // D, D))


@triton.jit
def _deviation(heads: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    variance = tl.sum(heads * heads, 2, keep_dims=True) * (1.0 / (DEPTH - 1)) + 1e-30
    return variance * tl.rsqrt(variance)


@triton.jit
def _unit(t: tl.tensor, DEPTH: tl.constexpr, D: tl.constexpr) -> tl.tensor:
    heads = _heads(t, D)
    return tl.reshape(heads * reciprocal(_deviation(heads, DEPTH) + 1e-5), t.shape)


@triton.jit
def _through_unit(
    t: tl.tensor, dunit: tl.tensor, DEPTH: tl.constexpr, D: tl.constexpr
) -> tl.tensor:
    heads, dunit = _heads(t, D), _heads(dunit, D)
    deviation = _deviation(heads, DEPTH)
    scale = reciprocal(deviation + 1e-5)
    along = tl.sum(dunit * heads, 2, keep_dims=True) * scale * reciprocal(deviation * (DEPTH - 1))
    return tl.reshape((dunit - heads * along) * scale, t.shape)


@triton.jit
def _pairs(k: tl.tensor, v: tl.tensor, EXACT: tl.constexpr) -> tl.tensor:
    """kᵀv. Normalised values are small enough for float16, which has TF32's precision; and two of
    them have float32's. Unlike TF32, it is transposed for free."""
    high_k, high_v = k.to(tl.float16), v.to(tl.float16)
    total = tl.zeros((k.shape[1], v.shape[1]), tl.float32)
    if EXACT:
        total = multiply(tl.trans((k - high_k).to(tl.float16)), high_v, "float16", total)
        total = multiply(tl.trans(high_k), (v - high_v).to(tl.float16), "float16", total)
    return multiply(tl.trans(high_k), high_v, "float16", total)


@triton.jit
def _place(
    moments: tl.tuple, index: tl.tensor, head: tl.tensor, row: tl.tensor, column: tl.tensor
) -> tl.tensor:
    offsets = head.to(tl.int64) * moments[2] + tl.cast(row, tl.int64) * moments[3]
    return origin(moments, (index,)) + (offsets + column.to(tl.int64) * moments[4])


@triton.jit
def _write_moments(
    moments: tl.tuple,
    index: tl.tensor,
    first: tl.tensor,
    shifted: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    D: tl.constexpr,
) -> None:
    """From `(k + 1)ᵀ(v + 1)` over `count` pixels. As k and v are centred, the means of its rows
    give Σ k, and those of its columns Σ v."""
    GROUP: tl.constexpr = shifted.shape[0] // D
    group = tl.arange(0, GROUP)
    is_own = (group[:, None] == group[None, :])[:, None, :, None]
    blocks = tl.sum(tl.where(is_own, tl.reshape(shifted, (GROUP, D, GROUP, D)) - count, 0.0), 2)
    head = (first + group)[:, None, None]
    i, j = tl.arange(0, D)[None, :, None], tl.arange(0, D)[None, None, :]
    rows, columns = (head < HEADS) & (i < DEPTH), (head < HEADS) & (j < DEPTH)
    blocks = tl.where(rows & columns, blocks, 0.0)
    k = tl.sum(blocks, 2, keep_dims=True) * (1.0 / DEPTH)
    v = tl.sum(blocks, 1, keep_dims=True) * (1.0 / DEPTH)
    tl.store(_place(moments, index, head, i, j), blocks - k - v, rows & columns)
    tl.store(_place(moments, index, head, DEPTH, i), k, rows)
    tl.store(_place(moments, index, head, DEPTH + 1, j), v, columns)


@triton.jit(do_not_specialize=PLACE)
def _moments_kernel(
    moments: tl.tuple,
    dvalues: tl.tuple,
    product: tl.tuple,
    blend: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    top: tl.tensor,
    top_cell: tl.tensor,
    full_height: tl.tensor,
    K: tl.constexpr,
    OPERANDS: tl.constexpr,
    ROUNDED: tl.constexpr,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    """Fills each tile's moments; or with `dvalues`, fills that from each item's moments' gradient.
    A tile has GROUP heads of D columns. PAIRS is the operands' type in kᵀv."""
    PARTS: tl.constexpr = (HEADS + GROUP - 1) // GROUP
    index, part = tl.program_id(0) // PARTS, tl.program_id(0) % PARTS
    tile, place = tile_of(index, blend, height, width), (height, width, top, top_cell, full_height)
    both = values_of(
        tile, part, product, blend, place, (2 * GROUP * D, HEADS, DEPTH, D), K, OPERANDS, ROUNDED
    )
    k, v = tl.split(tl.permute(tl.reshape(both, (PIXELS, 2, GROUP * D)), (0, 2, 1)))
    unit_k, unit_v, inside = _unit(k, DEPTH, D), _unit(v, DEPTH, D), tile[3][:, None]
    if dvalues is None:
        shifted = _pairs(tl.where(inside, unit_k + 1, 0.0), unit_v + 1, PAIRS == "float32")
        count = tl.sum(tile[3].to(tl.float32))
        _write_moments(moments, index, part * GROUP, shifted, count, HEADS, DEPTH, D)
    else:
        PITCH: tl.constexpr = (DEPTH + 15) // 16 * 16
        head, d = part * GROUP + tl.arange(0, GROUP * D) // D, tl.arange(0, GROUP * D) % D
        real, exists = (head < HEADS) & (d < DEPTH), (head < HEADS) & (d < PITCH)
        is_own = (head[:, None] == head[None, :]) & real[:, None] & real[None, :]
        for side in tl.static_range(2):
            i, j = (d[:, None], d[None, :]) if side else (d[None, :], d[:, None])
            matrix = tl.load(_place(moments, tile[0], head[:, None], i, j), is_own, other=0.0)
            dunit = dot(unit_k if side else unit_v, matrix, PAIRS)
            dsum = tl.load(_place(moments, tile[0], head, DEPTH + side, d), real, other=0.0)
            dt = _through_unit(v if side else k, dunit + dsum[None, :], DEPTH, D)
            output = (2 * head + side) * PITCH + d
            tl.store(pixel_starts(dvalues, tile) + output[None, :], dt, inside & exists[None, :])


def head_moment_parts(
    moments: Tensor, values: Values, pairs: str, dvalues: Tensor | None = None
) -> None:
    """Fills (batch·tiles, heads, depth + 2, depth). With `dvalues`, a channels-last map, it fills
    that instead, from the gradient of each item's moments."""
    count, heads, _, depth = moments.shape
    if (side := dot_side(depth, WIDEST // 2)) < depth:
        raise ValueError(f"depth must be at most {side} on the triton back end, got {depth}")
    group = min(WIDEST // (2 * side), power_of_2(heads))
    programs = (count if dvalues is None else count * values.tiles) * triton.cdiv(heads, group)
    arguments = moments, dvalues, *values.arguments(), heads, depth, group, side, pairs
    launch(_moments_kernel, programs, *arguments, warps=values.warps)
