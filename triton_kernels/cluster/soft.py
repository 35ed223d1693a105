"""Soft assignment. A cosine is divided by its sum over the region, so each direction is a pass over
the map that makes planes and their sums, a pass over those planes alone, and the gathering.

In the first a program takes 16 centroids of one head through its patches. In the second it has one
head of one patch.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, aligned, read_pixels
from ..core.tiles import bare, fixed, origin, power_of_2, sigmoid
from .products import (
    LINES,
    gather_points,
    hold_key,
    key_lengths,
    key_sizes_of,
    match,
    read_column,
    rows_of,
    sizes_of,
)
from .regions import (
    PIXELS,
    Work,
    area,
    find,
    in_planes,
    own_part,
    patch,
    patch_count,
    read_plane,
    read_planes,
    write_plane,
    write_planes,
)
from .scoring import add_up_scoring, alpha_of, length_factor, new_scoring, write_scoring

MEAN_COSINE_FLOOR = tl.constexpr(1e-3)


def _by_centroids(given: Any) -> Work:
    tiles = given.heads * triton.cdiv(given.rows * given.columns, LINES.value)
    return Work(given.x, given.fold, tiles, sums=True)


def _by_patch(kernel: Any, given: Any, *tensors: Any) -> None:
    count = given.rows * given.columns
    block = min(LINES.value, power_of_2(count))
    constants = {"HEADS": given.heads, "K": count, "BLOCK_K": block, "SCALED": given.scale_alpha}
    Work(given.x, given.fold, given.heads, sums=False).launch(kernel, *tensors, **constants)


@triton.jit
def _read_region(
    values: tl.tuple, b: tl.tensor, region: tl.tensor, rows: tl.tensor, end: tl.tensor
) -> tl.tensor:
    return tl.load(origin(values, (b, region)) + rows * values[3], rows < end, other=0.0)


@triton.jit
def _floored(means: tl.tensor) -> tl.tensor:
    size = tl.maximum(tl.abs(means), MEAN_COSINE_FLOOR, tl.PropagateNan.ALL)
    return tl.where(means < 0, -size, size)


@triton.jit
def _unit(box: tl.tuple, SCALED: tl.constexpr) -> tl.tensor:
    """A logit is `alpha · unit · cosine / floored mean + beta`."""
    return 1.0 if SCALED else 1.0 / area(box)


@triton.jit(do_not_specialize=SIDES)
def _cosines_kernel(
    parts: tl.tuple,
    cosines: tl.tuple,
    norms: tl.tuple,
    x: tl.tuple,
    probes: tl.tuple,
    key: tl.tuple,
    key_bias: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CONV: tl.constexpr,
    MATMUL: tl.constexpr,
) -> None:
    CHUNKS: tl.constexpr = (K + LINES - 1) // LINES
    b, region, box, n, tile = find(height, width, jobs, FOLD, HEADS * CHUNKS)
    head, c = tile // CHUNKS, tl.arange(0, BLOCK_C)
    i, end = head * K + tile % CHUNKS * LINES + tl.arange(0, LINES), (head + 1) * K
    rows = rows_of(probes, b, region, i, end, K)
    held = hold_key(key, head, c, C, DEPTH, BLOCK_D, CONV)
    totals = tl.zeros((PIXELS, LINES), tl.float32)
    while n < patch_count(box):
        pixels = patch(b, box, n)
        values, at = read_pixels(x, pixels, c, C), in_planes(pixels, height, width)
        length = key_lengths(values, held, x, pixels, key, key_bias, head, C, DEPTH, BLOCK_D, CONV)
        dots = match(values, x, pixels, rows, C, MATMUL) + read_column(rows, C)[None, :]
        cosine = tl.where(pixels[3][:, None], dots / length[:, None], 0.0)
        write_planes(cosines, at, i, HEADS * K, (i < end)[None, :], cosine)
        if tile % CHUNKS == 0:
            write_plane(norms, at, head, HEADS, length)
        totals += cosine
        n += jobs
    tl.store(own_part(parts, HEADS * CHUNKS, HEADS * K) + i, tl.sum(totals, 0) / area(box), i < end)


@triton.jit
def _logits(
    cosines: tl.tuple,
    means: tl.tuple,
    at: tl.tuple,
    region: tl.tensor,
    scale: tl.tensor,
    i: tl.tensor,
    end: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Without beta, and −∞ past the end."""
    scales = scale / _floored(_read_region(means, at[0], region, i, end))
    logits = read_planes(cosines, at, i, ROWS, end) * scales[None, :]
    return tl.where((i < end)[None, :], logits, -float("inf"))


@triton.jit(do_not_specialize=SIDES)
def _scores_kernel(
    gates: tl.tuple,
    shares: tl.tuple,
    cosines: tl.tuple,
    means: tl.tuple,
    alpha: tl.tuple,
    beta: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    b, region, box, n, head = find(height, width, jobs, FOLD, HEADS)
    at = in_planes(patch(b, box, n), height, width)
    own, end = head * K + tl.arange(0, BLOCK_K), (head + 1) * K
    scale, shift = alpha_of(alpha, region) * _unit(box, SCALED), tl.load(beta[0]).to(tl.float32)
    most, total = tl.full((PIXELS, 1), -float("inf"), tl.float32), tl.zeros((PIXELS, 1), tl.float32)
    for first in range(0, K, BLOCK_K):
        logits = _logits(cosines, means, at, region, scale, own + first, end, HEADS * K)
        peak = tl.maximum(most, tl.max(logits, 1, keep_dims=True))
        total = total * tl.exp(most - peak) + tl.sum(tl.exp(logits - peak), 1, keep_dims=True)
        most = peak
    for first in range(0, K, BLOCK_K):
        logits = _logits(cosines, means, at, region, scale, own + first, end, HEADS * K)
        real = (own + first < end)[None, :]
        write_planes(gates, at, own + first, HEADS * K, real, sigmoid(logits + shift))
        write_planes(shares, at, own + first, HEADS * K, real, tl.exp(logits - most) / total)


def assign(kept: Any, given: Any, conv: str, matmul: str) -> None:
    _by_centroids(given).sum(
        _cosines_kernel,
        kept.mean_cosines,
        *bare(kept.cosines, kept.norms),
        *(aligned(given.x), kept.probes, fixed(given.key), given.key_bias),
        **sizes_of(given, walks=True) | key_sizes_of(given, walks=True),
        CONV=conv,
        MATMUL=matmul,
    )
    planes = bare(kept.gates, kept.shares, kept.cosines)
    scoring = kept.mean_cosines, given.alpha.view(-1), given.beta.view(-1)
    _by_patch(_scores_kernel, given, *planes, *scoring)
    gather_points(kept.sums, given, kept.gates, None, kept.means, matmul)


@triton.jit(do_not_specialize=SIDES)
def _logits_backward_kernel(
    parts: tl.tuple,
    dscoring: tl.tuple,
    dlogits: tl.tuple,
    gates: tl.tuple,
    shares: tl.tuple,
    cosines: tl.tuple,
    dshares: tl.tuple,
    x: tl.tuple,
    dsums: tl.tuple,
    means: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    SCALED: tl.constexpr,
    MATMUL: tl.constexpr,
) -> None:
    """Its parts are of each centroid's Σ cosine · the logit's gradient."""
    CHUNKS: tl.constexpr = (K + LINES - 1) // LINES
    ROWS: tl.constexpr = HEADS * K
    b, region, box, n, tile = find(height, width, jobs, FOLD, HEADS * CHUNKS)
    own, end = tile // CHUNKS * K + tl.arange(0, LINES), (tile // CHUNKS + 1) * K
    i = own + tile % CHUNKS * LINES
    rows = rows_of(dsums, b, region, i, end, K)
    dscales, dshift = tl.zeros((PIXELS, LINES), tl.float32), tl.zeros((PIXELS, LINES), tl.float32)
    while n < patch_count(box):
        pixels = patch(b, box, n)
        values = read_pixels(x, pixels, tl.arange(0, BLOCK_C), C)
        at = in_planes(pixels, height, width)
        gate = read_planes(gates, at, i, ROWS, end)
        dgate = match(values, x, pixels, rows, C, MATMUL) + read_column(rows, C)[None, :]
        dlogit = dgate * gate * (1 - gate)
        dshift += dlogit  # a softmax ignores beta
        if dshares is not None:
            mean = tl.zeros((PIXELS, 1), tl.float32)
            for first in range(0, K, LINES):
                share = read_planes(shares, at, own + first, ROWS, end)
                dshare = read_planes(dshares, at, own + first, ROWS, end)
                mean += tl.sum(share * dshare, 1, keep_dims=True)
            centred = read_planes(dshares, at, i, ROWS, end) - mean
            dlogit += read_planes(shares, at, i, ROWS, end) * centred
        dscales += dlogit * read_planes(cosines, at, i, ROWS, end)
        write_planes(dlogits, at, i, ROWS, (i < end)[None, :], dlogit)
        n += jobs
    moments = tl.sum(dscales, 0)
    tl.store(own_part(parts, HEADS * CHUNKS, ROWS) + i, moments, i < end)
    dalpha = tl.sum(moments / _floored(_read_region(means, b, region, i, end))) * _unit(box, SCALED)
    write_scoring(dscoring, dalpha, tl.sum(tl.sum(dshift, 0)), jobs * (HEADS * CHUNKS), FOLD)


@triton.jit(do_not_specialize=SIDES)
def _dots_backward_kernel(
    ddots: tl.tuple,
    factors: tl.tuple,
    dlogits: tl.tuple,
    cosines: tl.tuple,
    norms: tl.tuple,
    moments: tl.tuple,
    means: tl.tuple,
    alpha: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SCALED: tl.constexpr,
) -> None:
    b, region, box, n, head = find(height, width, jobs, FOLD, HEADS)
    at, end = in_planes(patch(b, box, n), height, width), (head + 1) * K
    scale = alpha_of(alpha, region) * _unit(box, SCALED)
    length = tl.where(at[3], read_plane(norms, at, head, HEADS), 1.0)
    along = tl.zeros((PIXELS,), tl.float32)
    for first in range(0, K, BLOCK_K):
        i = head * K + first + tl.arange(0, BLOCK_K)
        mean = _read_region(means, b, region, i, end)
        through_mean = _read_region(moments, b, region, i, end) / (_floored(mean) * area(box))
        through_mean = tl.where(tl.abs(mean) < MEAN_COSINE_FLOOR, 0.0, through_mean)
        dlogit = read_planes(dlogits, at, i, HEADS * K, end) - through_mean[None, :]
        ddot = dlogit * (scale / _floored(mean))[None, :] / length[:, None]
        along += tl.sum(ddot * read_planes(cosines, at, i, HEADS * K, end), 1)
        write_planes(ddots, at, i, HEADS * K, (i < end)[None, :], ddot)
    write_plane(factors, at, head, HEADS, length_factor(along, length))


def assign_backward(grads: Any, given: Any, kept: Any, dscores: Tensor | None, matmul: str) -> None:
    work, means = _by_centroids(given), kept.mean_cosines
    dscoring, dlogits = new_scoring(work, grads), means.new_empty(kept.gates.shape)
    work.sum(
        _logits_backward_kernel,
        moments := means.new_empty(means.shape),
        *bare(dscoring, dlogits, kept.gates, kept.shares, kept.cosines, dscores),
        *(aligned(given.x), grads.sums, means),
        **sizes_of(given, walks=True),
        SCALED=given.scale_alpha,
        MATMUL=matmul,
    )
    add_up_scoring(grads, dscoring)
    planes = bare(grads.dots, grads.factors, dlogits, kept.cosines, kept.norms)
    _by_patch(_dots_backward_kernel, given, *planes, moments, means, given.alpha.view(-1))
    gather_points(grads.probes, given, grads.dots, None, None, matmul)
