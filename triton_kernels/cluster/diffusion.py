"""Score diffusion. A program spreads its region's weights over one patch and tile of channels. In
the backward pass it takes 16 of the weights' rows through its patches, and makes both gradients."""

import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, aligned, read_pixels, write_pixels
from ..core.tiles import bare
from .products import (
    LINES,
    Rule,
    dense_scores,
    fine_dot,
    for_gradients,
    gather,
    match,
    read_rows,
    rows_of,
    tile_of,
    write_rows,
)
from .regions import (
    PIXELS,
    Work,
    find,
    in_planes,
    own_part,
    patch,
    patch_count,
    read_planes,
    write_planes,
)


@triton.jit
def spread(
    total: tl.tensor,
    weights: tl.tuple,
    scores: tl.tuple,
    indices: tl.tuple,
    at: tl.tuple,
    region: tl.tensor,
    c: tl.tensor,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    """Adds `Σ score · weight` to (pixels, c)."""
    for first in range(0, HEADS * K, LINES):
        i = first + tl.arange(0, LINES)
        matrix = read_rows(rows_of(weights, at[0], region, i, HEADS * K, K), c, C)
        total = fine_dot(dense_scores(scores, indices, at, i, HEADS, K), matrix, OPERANDS, total)
    return total


@triton.jit(do_not_specialize=SIDES)
def _diffuse_kernel(
    out: tl.tuple,
    weights: tl.tuple,
    scores: tl.tuple,
    indices: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    b, region, box, n, tile = find(height, width, jobs, FOLD, (C + BLOCK_C - 1) // BLOCK_C)
    pixels, c = patch(b, box, n), tile * BLOCK_C + tl.arange(0, BLOCK_C)
    total, at = tl.zeros((PIXELS, BLOCK_C), tl.float32), in_planes(pixels, height, width)
    total = spread(total, weights, scores, indices, at, region, c, HEADS, K, C, OPERANDS)
    write_pixels(out, pixels, c, C, total)


def _sizes(weights: Tensor, side: int, operands: str) -> dict[str, int | str]:
    """The weights may be a scan's result, which can leave float16's range as a gradient can."""
    _, _, heads, count, channels = weights.shape
    sizes = {"HEADS": heads, "K": count, "C": channels, "BLOCK_C": side}
    return {**sizes, "OPERANDS": for_gradients(operands)}


def _planes(*planes: Tensor | None) -> list[tuple[Tensor] | None]:
    return bare(*(None if t is None else t.contiguous() for t in planes))


def cluster_diffuse(
    out: Tensor, weights: Tensor, scores: Tensor, indices: Tensor | None, fold: int, rule: Rule
) -> None:
    side, tensors = tile_of(out.shape[3]), (aligned(out), weights, *_planes(scores, indices))
    work = Work(out, fold, triton.cdiv(out.shape[3], side), sums=False)
    work.launch(_diffuse_kernel, *tensors, **_sizes(weights, side, rule(out, "matmul")))


@triton.jit(do_not_specialize=SIDES)
def _diffuse_backward_kernel(
    parts: tl.tuple,
    dscores: tl.tuple,
    scores: tl.tuple,
    indices: tl.tuple,
    weights: tl.tuple,
    dy: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """The programs of the first tile of channels make the scores' gradient."""
    ROWS: tl.constexpr = HEADS * K
    WIDE: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    TILES: tl.constexpr = (ROWS + LINES - 1) // LINES * WIDE
    b, region, box, n, tile = find(height, width, jobs, FOLD, TILES)
    i, c = tile // WIDE * LINES + tl.arange(0, LINES), tile % WIDE * BLOCK_C + tl.arange(0, BLOCK_C)
    rows, sums = rows_of(weights, b, region, i, ROWS, K), tl.zeros((BLOCK_C, LINES), tl.float32)
    while n < patch_count(box):
        pixels = patch(b, box, n)
        values, at = read_pixels(dy, pixels, c, C), in_planes(pixels, height, width)
        sums = gather(sums, values, dense_scores(scores, indices, at, i, HEADS, K), OPERANDS)
        if tile % WIDE == 0:
            dots, real = match(values, dy, pixels, rows, C, OPERANDS), (i < ROWS)[None, :]
            if indices is None:
                write_planes(dscores, at, i, ROWS, real, dots)
            else:  # an index that is no centroid's gets a zero, from the first one's row
                chosen, k = read_planes(indices, at, i // K, HEADS, HEADS), (i % K)[None, :]
                is_valid = (chosen >= 0) & (chosen < K)
                is_own = real & (tl.where(is_valid, chosen, 0) == k)
                write_planes(dscores, at, i // K, HEADS, is_own, tl.where(is_valid, dots, 0.0))
        n += jobs
    write_rows((own_part(parts, TILES, ROWS * C) + i * C, i < ROWS, 1), c, C, tl.trans(sums))


def cluster_diffuse_backward(
    dweights: Tensor,
    dscores: Tensor,
    weights: Tensor,
    scores: Tensor,
    indices: Tensor | None,
    dy: Tensor,
    fold: int,
    rule: Rule,
) -> None:
    _, _, heads, count, channels = weights.shape
    side = tile_of(channels, walks=True)
    tiles = triton.cdiv(heads * count, LINES.value) * triton.cdiv(channels, side)
    tensors = *_planes(dscores, scores, indices), weights, aligned(dy)
    Work(dy, fold, tiles, sums=True).sum(
        _diffuse_backward_kernel, dweights, *tensors, **_sizes(weights, side, rule(dy, "matmul"))
    )
