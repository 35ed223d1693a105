"""How programs share the fold × fold regions of a map, whose bounds they compute themselves.

A region is cut into patches of 4 × 16 pixels, which its `jobs` take in turn. A job is a few
neighbouring programs, one for each tile of the heads, centroids or channels, so that they find the
same pixels in the cache. A box is (top, left, rows, columns).

Planes (batch, planes, H, W) and parts of sums are contiguous. They reach a kernel bare, as their
strides would vary with the image's size.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.tiles import bare, launch

DOWN, ACROSS, PIXELS = tl.constexpr(4), tl.constexpr(16), tl.constexpr(64)
PROGRAMS = 1584  # of a sum: whole waves on 132 SMs, whether each holds 2, 3, 4 or 6
FEWEST_PATCHES = 4  # that are worth a part of their own


class Work:
    """One launch. If it sums, a job takes many patches, and else one. `share` is how much of a
    region each of its programs covers."""

    def __init__(self, x: Tensor, fold: int, tiles: int, sums: bool, share: float = 1.0) -> None:
        batch, height, width, _ = x.shape
        self.sides, self.fold, self.regions = (height, width), fold, batch * fold * fold
        self.jobs = triton.cdiv(height, fold * DOWN.value) * triton.cdiv(width, fold * ACROSS.value)
        if sums:
            most = PROGRAMS // (self.regions * tiles)
            self.jobs = max(1, min(int(self.jobs * share) // FEWEST_PATCHES, most))
        self.programs = self.regions * self.jobs * tiles

    def launch(self, kernel: Any, *tensors: Any, **constants: Any) -> None:
        launch(kernel, self.programs, *tensors, *self.sides, self.jobs, self.fold, **constants)

    def sum(self, kernel: Any, total: Tensor | None, *tensors: Any, **constants: Any) -> None:
        """The kernel's first argument is each job's part of `total`, (batch, fold², ...)."""
        if total is None or self.jobs == 1:
            return self.launch(kernel, *bare(total), *tensors, **constants)
        parts = total.new_empty(*total.shape[:2], self.jobs, *total.shape[2:])
        self.launch(kernel, *bare(parts), *tensors, **constants)
        torch.sum(parts, 2, out=total)


@triton.jit
def _extent(i: tl.tensor, side: tl.tensor, FOLD: tl.constexpr) -> tl.tuple:
    start = (i.to(tl.int64) * side // FOLD).to(tl.int32)
    return start, ((i.to(tl.int64) + 1) * side // FOLD).to(tl.int32) - start


@triton.jit
def find(
    height: tl.tensor, width: tl.tensor, jobs: tl.tensor, FOLD: tl.constexpr, TILES: tl.constexpr
) -> tl.tuple:
    """This program's batch item, region, that region's box, job in the region, and tile."""
    job = tl.program_id(0) // TILES
    b, region = job // jobs // (FOLD * FOLD), job // jobs % (FOLD * FOLD)
    top, rows = _extent(region // FOLD, height, FOLD)
    left, columns = _extent(region % FOLD, width, FOLD)
    return b, region, (top, left, rows, columns), job % jobs, tl.program_id(0) % TILES


@triton.jit
def own_part(parts: tl.tuple, TILES: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return parts[0] + (tl.program_id(0) // TILES).to(tl.int64) * SIZE


@triton.jit
def area(box: tl.tuple) -> tl.tensor:
    """At least 1."""
    return tl.maximum(box[2].to(tl.float32) * box[3].to(tl.float32), 1.0)


@triton.jit
def patch_count(box: tl.tuple) -> tl.tensor:
    return (box[2] + (DOWN - 1)) // DOWN * ((box[3] + (ACROSS - 1)) // ACROSS)


@triton.jit
def patch(b: tl.tensor, box: tl.tuple, n: tl.tensor) -> tl.tuple:
    """The pixels of a box's n-th patch, and none past its last."""
    p, per_row = tl.arange(0, PIXELS), tl.maximum((box[3] + (ACROSS - 1)) // ACROSS, 1)
    y, x = n // per_row * DOWN + p // ACROSS, n % per_row * ACROSS + p % ACROSS
    return b, box[0] + y, box[1] + x, (y < box[2]) & (x < box[3])


@triton.jit
def _anchor_span(
    length: tl.tensor, cell: tl.tensor, CELLS: tl.constexpr, fraction: tl.tensor
) -> tl.tuple:
    if fraction is None:
        first = (cell.to(tl.int64) * length // CELLS).to(tl.int32)
        end = (((cell.to(tl.int64) + 1) * length + (CELLS - 1)) // CELLS).to(tl.int32)
    else:
        place = tl.where(fraction > 0, tl.minimum(fraction, 1.0), 0.0) * length.to(tl.float32)
        centre = tl.minimum(place.to(tl.int32), length - 1)
        first, end = tl.maximum(centre - 1, 0), tl.minimum(centre + 2, length)
    return first, end - first


@triton.jit
def anchor_box(
    box: tl.tuple, k: tl.tensor, anchors: tl.tuple, K: tl.constexpr, COLUMNS: tl.constexpr
) -> tl.tuple:
    """A bin of the adaptive average pool, or the clipped 3×3 window at `anchors[k]`."""
    if anchors is None:
        top, rows = _anchor_span(box[2], k // COLUMNS, K // COLUMNS, None)
        left, columns = _anchor_span(box[3], k % COLUMNS, COLUMNS, None)
    else:
        position = anchors[0] + k.to(tl.int64) * anchors[1]
        top, rows = _anchor_span(box[2], k, 1, tl.load(position).to(tl.float32))
        left, columns = _anchor_span(box[3], k, 1, tl.load(position + anchors[2]).to(tl.float32))
    return box[0] + top, box[1] + left, rows, columns


@triton.jit
def in_planes(pixels: tl.tuple, height: tl.tensor, width: tl.tensor) -> tl.tuple:
    """The pixels as the functions below take them."""
    offsets = pixels[1].to(tl.int64) * width + pixels[2]
    return pixels[0].to(tl.int64), height.to(tl.int64) * width, offsets, pixels[3]


@triton.jit
def read_plane(planes: tl.tuple, at: tl.tuple, i: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    return tl.load(planes[0] + (at[0] * COUNT + i) * at[1] + at[2], at[3], other=0)


@triton.jit
def write_plane(
    planes: tl.tuple, at: tl.tuple, i: tl.tensor, COUNT: tl.constexpr, values: tl.tensor
) -> None:
    tl.store(planes[0] + (at[0] * COUNT + i) * at[1] + at[2], values, at[3])


@triton.jit
def read_planes(
    planes: tl.tuple, at: tl.tuple, i: tl.tensor, COUNT: tl.constexpr, end: tl.tensor
) -> tl.tensor:
    """(pixels, i), of the planes before `end`."""
    pointers = (planes[0] + (at[0] * COUNT + i) * at[1])[None, :] + at[2][:, None]
    return tl.load(pointers, at[3][:, None] & (i < end)[None, :], other=0)


@triton.jit
def write_planes(
    planes: tl.tuple,
    at: tl.tuple,
    i: tl.tensor,
    COUNT: tl.constexpr,
    mask: tl.tensor,
    values: tl.tensor,
) -> None:
    pointers = (planes[0] + (at[0] * COUNT + i) * at[1])[None, :] + at[2][:, None]
    tl.store(pointers, values, at[3][:, None] & mask)
