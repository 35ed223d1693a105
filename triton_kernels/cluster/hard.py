"""Hard assignment. A program takes one head through its patches: it finds each pixel's key length,
best centroid and gate, with the keys only ever in registers. Where the channels and centroids are
one tile each, it also gathers the pixels while it has them. Its backward pass is laid out alike."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, aligned, read_pixels
from ..core.tiles import bare, fixed, sigmoid
from .products import (
    LINES,
    WIDEST,
    gather,
    gather_points,
    hold_key,
    key_lengths,
    key_sizes_of,
    match,
    read_column,
    rows_of,
    sizes_of,
    write_sums,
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
    write_plane,
)
from .scoring import add_up_scoring, alpha_of, length_factor, new_scoring, write_scoring


def _gathers(given: Any) -> bool:
    return given.x.shape[3] <= WIDEST and given.rows * given.columns <= LINES.value


@triton.jit(do_not_specialize=SIDES)
def _assign_kernel(
    parts: tl.tuple,
    gates: tl.tuple,
    indices: tl.tuple,
    cosines: tl.tuple,
    norms: tl.tuple,
    x: tl.tuple,
    means: tl.tuple,
    probes: tl.tuple,
    key: tl.tuple,
    key_bias: tl.tuple,
    alpha: tl.tuple,
    beta: tl.tuple,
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
    SCALED: tl.constexpr,
    CONV: tl.constexpr,
    MATMUL: tl.constexpr,
) -> None:
    b, region, box, job, head = find(height, width, jobs, FOLD, HEADS)
    c, line, end = tl.arange(0, BLOCK_C), tl.arange(0, LINES), (head + 1) * K
    scale = alpha_of(alpha, region) * (area(box) if SCALED else 1.0)
    shift = tl.load(beta[0]).to(tl.float32)
    sign = tl.where(scale > 0, 1.0, tl.where(scale < 0, -1.0, 0.0))
    held = hold_key(key, head, c, C, DEPTH, BLOCK_D, CONV)
    sums, totals = tl.zeros((BLOCK_C, LINES), tl.float32), tl.zeros((PIXELS, LINES), tl.float32)
    n = job
    while n < patch_count(box):
        pixels = patch(b, box, n)
        tile = read_pixels(x, pixels, c, C)
        length = key_lengths(tile, held, x, pixels, key, key_bias, head, C, DEPTH, BLOCK_D, CONV)
        best, chosen = tl.full((PIXELS,), -float("inf"), tl.float32), tl.zeros((PIXELS,), tl.int32)
        cosine = tl.zeros((PIXELS,), tl.float32)
        for first in range(0, K, LINES):
            k = (first + line)[None, :]
            rows = rows_of(probes, b, region, head * K + first + line, end, K)
            dots = match(tile, x, pixels, rows, C, MATMUL) + read_column(rows, C)[None, :]
            ranked = tl.where((k < K) & (dots == dots), dots * sign, -float("inf"))
            most = tl.max(ranked, 1)
            earliest = tl.min(tl.where(ranked == most[:, None], k, K), 1)
            chosen, best = tl.where(most > best, earliest, chosen), tl.maximum(most, best)
            cosine = tl.where(chosen >= first, _pick(dots, k, chosen), cosine)
        cosine /= length
        gate, at = sigmoid(scale * cosine + shift), in_planes(pixels, height, width)
        write_plane(gates, at, head, HEADS, gate)
        write_plane(indices, at, head, HEADS, chosen)
        write_plane(cosines, at, head, HEADS, cosine)
        write_plane(norms, at, head, HEADS, length)
        if parts is not None:
            dense = _place(tl.where(pixels[3], gate, 0.0), chosen)
            sums, totals = gather(sums, tile, dense, MATMUL), totals + dense
        n += jobs
    if parts is not None:
        part = own_part(parts, HEADS, HEADS * K * (C + 1))
        write_sums(part, sums, totals, means, (b, region, job), head * K + line, end, 0, K, C)


@triton.jit
def _pick(dots: tl.tensor, k: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(k == chosen[:, None], dots, 0.0), 1)


@triton.jit
def _place(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.where(tl.arange(0, LINES)[None, :] == chosen[:, None], values[:, None], 0.0)


def assign(kept: Any, given: Any, conv: str, matmul: str) -> None:
    planes = bare(kept.gates, kept.indices, kept.cosines, kept.norms)
    weights = fixed(given.key), given.key_bias, given.alpha.view(-1), given.beta.view(-1)
    Work(given.x, given.fold, given.heads, sums=True).sum(
        _assign_kernel,
        kept.sums if _gathers(given) else None,
        *planes,
        *(aligned(given.x), kept.means, kept.probes, *weights),
        **sizes_of(given, walks=True) | key_sizes_of(given, walks=True),
        SCALED=given.scale_alpha,
        CONV=conv,
        MATMUL=matmul,
    )
    if not _gathers(given):
        gather_points(kept.sums, given, kept.gates, kept.indices, kept.means, matmul)


@triton.jit(do_not_specialize=SIDES)
def _assign_backward_kernel(
    parts: tl.tuple,
    dscoring: tl.tuple,
    ddots: tl.tuple,
    factors: tl.tuple,
    gates: tl.tuple,
    indices: tl.tuple,
    cosines: tl.tuple,
    norms: tl.tuple,
    dscores: tl.tuple,
    x: tl.tuple,
    dsums: tl.tuple,
    alpha: tl.tuple,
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
    b, region, box, job, head = find(height, width, jobs, FOLD, HEADS)
    c, line, end = tl.arange(0, BLOCK_C), tl.arange(0, LINES), (head + 1) * K
    unit = area(box) if SCALED else 1.0
    scale = alpha_of(alpha, region) * unit
    sums, totals = tl.zeros((BLOCK_C, LINES), tl.float32), tl.zeros((PIXELS, LINES), tl.float32)
    dscale, dshift = tl.zeros((PIXELS,), tl.float32), tl.zeros((PIXELS,), tl.float32)
    n = job
    while n < patch_count(box):
        pixels = patch(b, box, n)
        tile, at = read_pixels(x, pixels, c, C), in_planes(pixels, height, width)
        gate, chosen = read_plane(gates, at, head, HEADS), read_plane(indices, at, head, HEADS)
        cosine = read_plane(cosines, at, head, HEADS)
        length = tl.where(pixels[3], read_plane(norms, at, head, HEADS), 1.0)
        dgate = tl.zeros((PIXELS,), tl.float32)
        if dscores is not None:
            dgate = read_plane(dscores, at, head, HEADS)
        for first in range(0, K, LINES):
            rows = rows_of(dsums, b, region, head * K + first + line, end, K)
            dots = match(tile, x, pixels, rows, C, MATMUL) + read_column(rows, C)[None, :]
            dgate += _pick(dots, (first + line)[None, :], chosen)
        dlogit = dgate * gate * (1 - gate)
        dscale, dshift = dscale + dlogit * cosine, dshift + dlogit
        ddot = dlogit * scale / length
        write_plane(ddots, at, head, HEADS, ddot)
        write_plane(factors, at, head, HEADS, length_factor(ddot * cosine, length))
        if parts is not None:
            dense = _place(ddot, chosen)
            sums, totals = gather(sums, tile, dense, MATMUL), totals + dense
        n += jobs
    write_scoring(dscoring, tl.sum(dscale) * unit, tl.sum(dshift), jobs * HEADS, FOLD)
    if parts is not None:
        part = own_part(parts, HEADS, HEADS * K * (C + 1))
        write_sums(part, sums, totals, None, (b, region, job), head * K + line, end, 0, K, C)


def assign_backward(grads: Any, given: Any, kept: Any, dscores: Tensor | None, matmul: str) -> None:
    work = Work(given.x, given.fold, given.heads, sums=True)
    dscoring = new_scoring(work, grads)
    planes = kept.gates, kept.indices, kept.cosines, kept.norms, dscores
    work.sum(
        _assign_backward_kernel,
        grads.probes if _gathers(given) else None,
        *bare(dscoring, grads.dots, grads.factors, *planes),
        *(aligned(given.x), grads.sums, given.alpha.view(-1)),
        **sizes_of(given, walks=True),
        SCALED=given.scale_alpha,
        MATMUL=matmul,
    )
    add_up_scoring(grads, dscoring)
    if not _gathers(given):
        gather_points(grads.probes, given, grads.dots, kept.indices, None, matmul)
