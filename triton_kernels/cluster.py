"""The three products of a map, the centroids and their scores: matching, gathering and spreading.

A program takes a block of a region's pixels. Its scores become a dense (pixels, centroids) tile in
registers, in hard mode too, so each product is a tl.dot.
"""

import triton
import triton.language as tl
from torch import Tensor

from .core.maps import SIDES, project, read_pixels, write_pixels
from .core.tiles import dot_side, launch, origin, product, read_matrix, read_vector, write

PIXELS = tl.constexpr(64)
NORM_FLOOR = tl.constexpr(1e-12)


def _blocks(x: Tensor, fold: int) -> int:
    """Of the largest region."""
    return triton.cdiv(triton.cdiv(x.shape[1], fold) * triton.cdiv(x.shape[2], fold), PIXELS.value)


@triton.jit
def _region_block(
    b: tl.tensor,
    region: tl.tensor,
    block: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    FOLD: tl.constexpr,
) -> tl.tuple:
    i, j = (region // FOLD).to(tl.int64), (region % FOLD).to(tl.int64)
    top, left = (i * height // FOLD).to(tl.int32), (j * width // FOLD).to(tl.int32)
    rows = ((i + 1) * height // FOLD).to(tl.int32) - top
    columns = ((j + 1) * width // FOLD).to(tl.int32) - left
    p, pitch = block * PIXELS + tl.arange(0, PIXELS), tl.maximum(columns, 1)
    return b, top + p // pitch, left + p % pitch, p < rows * columns


@triton.jit
def _find(per_block: tl.tensor, jobs: tl.tensor, FOLD: tl.constexpr) -> tl.tuple:
    """This program's (batch item, region, which of the region's jobs, which part of that job)."""
    job = tl.program_id(0) // per_block
    region = job // jobs
    return region // (FOLD * FOLD), region % (FOLD * FOLD), job % jobs, tl.program_id(0) % per_block


@triton.jit
def _dense_scores(
    scores: tl.tuple,
    indices: tl.tuple,
    pixels: tl.tuple,
    rows: tl.tensor,
    ROWS: tl.constexpr,
    K: tl.constexpr,
) -> tl.tensor:
    """(pixels, rows). Without indices K is 1."""
    dense = read_pixels(scores, pixels, rows // K, ROWS // K)
    if indices is not None:
        dense = tl.where(
            read_pixels(indices, pixels, rows // K, ROWS // K) == (rows % K)[None, :], dense, 0.0
        )
    return dense


@triton.jit
def _key_length(
    x: tl.tuple,
    pixels: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    head: tl.tensor,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    squares, end = tl.zeros((PIXELS, 1), tl.float32), (head + 1) * DEPTH
    for first in range(0, DEPTH, 32):
        d = head * DEPTH + first + tl.arange(0, 32)
        if weight is None:
            key = read_pixels(x, pixels, d, end)
        else:
            key = project(x, pixels, weight, (), d, end, C) + read_vector(bias, d, end)
        squares += tl.sum(key * key, 1, keep_dims=True)
    return tl.maximum(tl.sqrt_rn(squares), NORM_FLOOR, tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=SIDES)
def _match_kernel(
    scores: tl.tuple,
    indices: tl.tuple,
    norms: tl.tuple,
    x: tl.tuple,
    probes: tl.tuple,
    probe_bias: tl.tuple,
    key_weight: tl.tuple,
    key_bias: tl.tuple,
    signs: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    b, region, block, head = _find(HEADS, jobs, FOLD)
    pixels, plane = _region_block(b, region, block, height, width, FOLD), head + tl.arange(0, 1)
    length = tl.full((PIXELS, 1), 1.0, tl.float32)
    if norms is not None:
        length = _key_length(x, pixels, key_weight, key_bias, head, C, DEPTH)
        write_pixels(norms, pixels, plane, HEADS, length)
    value, best = tl.zeros((PIXELS, 1), tl.float32), tl.full((PIXELS, 1), -float("inf"), tl.float32)
    chosen = tl.zeros((PIXELS, 1), tl.int32)
    if indices is not None and signs is None:
        chosen = read_pixels(indices, pixels, plane, HEADS).to(tl.int32)
    for first in range(0, K, 16):
        k, end = first + tl.arange(0, 16), (head + 1) * K
        dots = project(x, pixels, probes, (b, region), head * K + k, end, C)
        if probe_bias is not None:
            dots += read_vector((origin(probe_bias, (b, region)), probe_bias[3]), head * K + k, end)
        dots /= length
        if indices is None:
            write_pixels(scores, pixels, head * K + k, end, dots)
        else:
            if signs is not None:
                ranked = tl.where(
                    (k < K)[None, :] & (dots == dots),
                    dots * tl.load(origin(signs, (region,))),
                    -float("inf"),
                )
                most = tl.max(ranked, 1, keep_dims=True)
                earliest = tl.min(tl.where(ranked == most, k[None, :], K), 1, keep_dims=True)
                chosen, best = tl.where(most > best, earliest, chosen), tl.maximum(most, best)
            here = tl.sum(
                tl.where((k[None, :] == chosen) & (k < K)[None, :], dots, 0.0), 1, keep_dims=True
            )
            value = tl.where(chosen >= first, here, value)
    if indices is not None:
        write_pixels(scores, pixels, plane, HEADS, value)
        if signs is not None:
            write_pixels(indices, pixels, plane, HEADS, chosen)


def _as_map(planes: Tensor | None) -> Tensor | None:
    return None if planes is None else planes.permute(0, 2, 3, 1)


def cluster_match(
    scores: Tensor,
    indices: Tensor | None,
    norms: Tensor | None,
    x: Tensor,
    probes: Tensor,
    probe_bias: Tensor | None,
    key_weight: Tensor | None,
    key_bias: Tensor | None,
    signs: Tensor | None,
    fold: int,
) -> None:
    batch, height, width, channels = x.shape
    heads = norms.shape[1] if norms is not None else 1 if indices is None else indices.shape[1]
    depth = (channels if key_weight is None else key_weight.shape[0]) // heads
    blocks, outputs = _blocks(x, fold), map(_as_map, (scores, indices, norms))
    inputs = x, probes, probe_bias, key_weight, key_bias, signs
    sizes = height, width, blocks, fold, heads, probes.shape[2] // heads, channels, depth
    launch(_match_kernel, batch * fold * fold * blocks * heads, *outputs, *inputs, *sizes)


@triton.jit(do_not_specialize=SIDES)
def _gather_kernel(
    parts: tl.tuple,
    x: tl.tuple,
    scores: tl.tuple,
    indices: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """Each row of a part is a sum, and then its total score."""
    ACROSS: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    b, region, part, tile = _find((ROWS + 15) // 16 * ACROSS, jobs, FOLD)
    rows = tile // ACROSS * 16 + tl.arange(0, 16)
    c = tile % ACROSS * BLOCK_C + tl.arange(0, BLOCK_C)
    sums, totals = tl.zeros((BLOCK_C, 16), tl.float32), tl.zeros((PIXELS, 16), tl.float32)
    block = part
    while block < tl.cdiv(tl.cdiv(height, FOLD) * tl.cdiv(width, FOLD), PIXELS):
        pixels = _region_block(b, region, block, height, width, FOLD)
        dense = _dense_scores(scores, indices, pixels, rows, ROWS, K)
        sums += product(tl.trans(read_pixels(x, pixels, c, C)), dense)
        totals += dense
        block += jobs
    real = (rows < ROWS)[:, None]
    write(parts, (b, region, part), rows, c, real & (c < C)[None, :], tl.trans(sums))
    if tile % ACROSS == 0:
        write(parts, (b, region, part), rows, C + tl.arange(0, 1), real, tl.sum(totals, 0)[:, None])


def cluster_gather_parts(
    parts: Tensor, x: Tensor, scores: Tensor, indices: Tensor | None, fold: int
) -> None:
    count, rows, channels = parts.shape[2], parts.shape[3], x.shape[3]
    block_c = dot_side(channels, 64)
    programs = parts.shape[:3].numel() * triton.cdiv(rows, 16) * triton.cdiv(channels, block_c)
    sizes = *x.shape[1:3], count, fold, rows, rows // scores.shape[1], channels, block_c
    launch(_gather_kernel, programs, parts, x, _as_map(scores), _as_map(indices), *sizes)


@triton.jit(do_not_specialize=SIDES)
def _spread_kernel(
    out: tl.tuple,
    weights: tl.tuple,
    scores: tl.tuple,
    indices: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    ROWS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    b, region, block, tile = _find((C + BLOCK_C - 1) // BLOCK_C, jobs, FOLD)
    pixels = _region_block(b, region, block, height, width, FOLD)
    c = tile * BLOCK_C + tl.arange(0, BLOCK_C)
    total = tl.zeros((PIXELS, BLOCK_C), tl.float32)
    for first in range(0, ROWS, 16):
        rows = first + tl.arange(0, 16)
        dense = _dense_scores(scores, indices, pixels, rows, ROWS, K)
        total += product(dense, read_matrix(weights, (b, region), rows, ROWS, c, C))
    if ADD:
        total += read_pixels(out, pixels, c, C)
    write_pixels(out, pixels, c, C, total)


def cluster_spread(
    out: Tensor, weights: Tensor, scores: Tensor, indices: Tensor | None, fold: int, add: bool
) -> None:
    batch, regions, rows, channels = weights.shape
    blocks, block_c = _blocks(out, fold), dot_side(channels, 64)
    programs = batch * regions * blocks * triton.cdiv(channels, block_c)
    sizes = *out.shape[1:3], blocks, fold, rows, rows // scores.shape[1], channels, block_c
    launch(_spread_kernel, programs, out, weights, _as_map(scores), _as_map(indices), *sizes, add)
