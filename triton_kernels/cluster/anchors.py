"""The anchors' boxes, and the last stage of the backward pass, which writes x's gradient once.

A program of the pooling has one box and tile of channels. One of x's gradient has a patch and a
tile of channels, and one of the key's has a tile of its weight; both compute the keys again.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, aligned, pixel_block, read_pixels, write_pixels
from ..core.products import dot
from ..core.tiles import bare, fixed, launch, read_matrix
from . import points
from .diffusion import spread
from .products import (
    LINES,
    Rule,
    fine_dot,
    for_gradients,
    key_operand,
    key_sizes_of,
    keys_of,
    read_rows,
    rows_of,
    sizes_of,
    tile_of,
    write_rows,
)
from .regions import (
    PIXELS,
    Work,
    anchor_box,
    area,
    find,
    in_planes,
    own_part,
    patch,
    patch_count,
    read_plane,
    read_planes,
)

KEY_PROGRAMS = 528


@triton.jit(do_not_specialize=SIDES)
def _pool_kernel(
    parts: tl.tuple,
    x: tl.tuple,
    anchors: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    FOLD: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    WIDE: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    b, _, whole, job, tile = find(height, width, jobs, FOLD, K * WIDE)
    box = anchor_box(whole, tile // WIDE, anchors, K, COLUMNS)
    c = tile % WIDE * BLOCK_C + tl.arange(0, BLOCK_C)
    total, n = tl.zeros((PIXELS, BLOCK_C), tl.float32), job
    while n < patch_count(box):
        total += read_pixels(x, patch(b, box, n), c, C)
        n += jobs
    point = own_part(parts, K * WIDE, K * (C + 1)) + tile // WIDE * (C + 1)
    tl.store(point + c, tl.sum(total, 0) / area(box), c < C)
    tl.store(point + C, tl.where((job == 0) & (patch_count(box) > 0), 1.0, 0.0), tile % WIDE == 0)


def cluster_anchors(kept: Any, given: Any) -> None:
    x, count, side = given.x, given.rows * given.columns, tile_of(given.x.shape[3])
    share = 1 / count if given.anchors is None else 0
    work = Work(x, given.fold, count * triton.cdiv(x.shape[3], side), sums=True, share=share)
    sizes = {"K": count, "COLUMNS": given.columns, "C": x.shape[3], "BLOCK_C": side}
    work.sum(_pool_kernel, kept.means, aligned(x), given.anchors, **sizes)
    points.probes(kept, given)


@triton.jit(do_not_specialize=SIDES)
def _pixels_backward_kernel(
    dx: tl.tuple,
    gates: tl.tuple,
    indices: tl.tuple,
    ddots: tl.tuple,
    factors: tl.tuple,
    x: tl.tuple,
    dsums: tl.tuple,
    probes: tl.tuple,
    dmeans: tl.tuple,
    anchors: tl.tuple,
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
    COLUMNS: tl.constexpr,
    CONV: tl.constexpr,
    MATMUL: tl.constexpr,
) -> None:
    b, region, whole, n, tile = find(height, width, jobs, FOLD, (C + BLOCK_C - 1) // BLOCK_C)
    pixels, c = patch(b, whole, n), tile * BLOCK_C + tl.arange(0, BLOCK_C)
    total, at = tl.zeros((PIXELS, BLOCK_C), tl.float32), in_planes(pixels, height, width)
    total = spread(total, dsums, gates, indices, at, region, c, HEADS, K, C, MATMUL)
    total = spread(total, probes, ddots, indices, at, region, c, HEADS, K, C, MATMUL)
    for first in range(0, HEADS * K, LINES):
        i = first + tl.arange(0, LINES)
        box = anchor_box(whole, i % K, anchors, K, COLUMNS)
        down, right = pixels[1][:, None] - box[0][None, :], pixels[2][:, None] - box[1][None, :]
        inside = (down >= 0) & (down < box[2][None, :]) & (right >= 0) & (right < box[3][None, :])
        shares = read_rows(rows_of(dmeans, b, region, i, HEADS * K, K), c, C) / area(box)[:, None]
        total = fine_dot(tl.where(inside, 1.0, 0.0), shares, MATMUL, total)
    if key is None:
        total += read_pixels(x, pixels, c, C) * read_planes(factors, at, c // DEPTH, HEADS, HEADS)
    else:
        STEPS: tl.constexpr = (DEPTH + BLOCK_D - 1) // BLOCK_D
        values = read_pixels(x, pixels, tl.arange(0, BLOCK_C), C)
        for step in range(HEADS * STEPS):
            head = step // STEPS
            d = head * DEPTH + step % STEPS * BLOCK_D + tl.arange(0, BLOCK_D)
            end = (head + 1) * DEPTH
            weight = key_operand(key, d, end, tl.arange(0, BLOCK_C), C, CONV)
            keys = keys_of(values, weight, x, pixels, key, key_bias, d, end, C, CONV)
            dkeys = keys * read_plane(factors, at, head, HEADS)[:, None]
            total = dot(dkeys, read_matrix(key, (), d, end, c, C), CONV, total)
    write_pixels(dx, pixels, c, C, total)


@triton.jit(do_not_specialize=(*SIDES, "blocks"))
def _key_backward_kernel(
    parts: tl.tuple,
    factors: tl.tuple,
    x: tl.tuple,
    key: tl.tuple,
    key_bias: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    blocks: tl.tensor,
    HEADS: tl.constexpr,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    DEPTH: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CONV: tl.constexpr,
) -> None:
    """What the key gets through the pixels' lengths."""
    WIDE: tl.constexpr = (C + BLOCK_C - 1) // BLOCK_C
    STEPS: tl.constexpr = (DEPTH + BLOCK_D - 1) // BLOCK_D
    TILES: tl.constexpr = HEADS * STEPS * WIDE
    block, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    head, c = tile // (STEPS * WIDE), tile % WIDE * BLOCK_C + tl.arange(0, BLOCK_C)
    d = head * DEPTH + tile // WIDE % STEPS * BLOCK_D + tl.arange(0, BLOCK_D)
    end = (head + 1) * DEPTH
    held = key_operand(key, d, end, tl.arange(0, BLOCK_C), C, CONV)
    dweight, dbias = tl.zeros((BLOCK_D, BLOCK_C), tl.float32), tl.zeros((BLOCK_D,), tl.float32)
    while block < blocks:
        pixels = pixel_block(block, height, width, PIXELS)
        values = read_pixels(x, pixels, tl.arange(0, BLOCK_C), C)
        keys = keys_of(values, held, x, pixels, key, key_bias, d, end, C, CONV)
        dkeys = keys * read_plane(factors, in_planes(pixels, height, width), head, HEADS)[:, None]
        if WIDE > 1:
            values = read_pixels(x, pixels, c, C)
        dweight, dbias = dot(tl.trans(dkeys), values, CONV, dweight), dbias + tl.sum(dkeys, 0)
        block += jobs
    starts = own_part(parts, TILES, HEADS * DEPTH * (C + 1)) + d * (C + 1)
    write_rows((starts, d < end, 1), c, C, dweight)
    tl.store(starts + C, dbias, d < tl.where(tile % WIDE == 0, end, 0))


def _key_backward(grads: Any, given: Any, conv: str) -> None:
    (batch, height, width, channels), sizes = given.x.shape, key_sizes_of(given)
    side, blocks = tile_of(channels), batch * triton.cdiv(height * width, PIXELS.value)
    tiles = (
        given.heads * triton.cdiv(sizes["DEPTH"], sizes["BLOCK_D"]) * triton.cdiv(channels, side)
    )
    jobs = max(1, min(blocks // 4, KEY_PROGRAMS // tiles))
    parts = grads.key.new_empty(jobs, *grads.key.shape)
    tensors = *bare(parts, grads.factors), aligned(given.x), fixed(given.key), given.key_bias
    counts = height, width, jobs, blocks, given.heads, channels, side
    launch(_key_backward_kernel, jobs * tiles, *tensors, *counts, **sizes, CONV=conv)
    torch.sum(parts, 0, out=grads.key)


def cluster_anchors_backward(dx: Tensor, grads: Any, given: Any, kept: Any, rule: Rule) -> None:
    conv, matmul = (for_gradients(rule(given.x, product)) for product in ("conv", "matmul"))
    if grads.key is not None:
        _key_backward(grads, given, conv)
    dmeans, sizes = points.probes_backward(grads, given, kept), sizes_of(given)
    planes = kept.gates, None if given.soft else kept.indices, grads.dots, grads.factors
    Work(dx, given.fold, triton.cdiv(sizes["C"], sizes["BLOCK_C"]), sums=False).launch(
        _pixels_backward_kernel,
        *(aligned(dx), *bare(*planes), aligned(given.x), grads.sums, kept.probes, dmeans),
        *(given.anchors, fixed(given.key), given.key_bias),
        **sizes | key_sizes_of(given),
        COLUMNS=given.columns,
        CONV=conv,
        MATMUL=matmul,
    )
