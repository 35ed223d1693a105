"""A map's fold × fold regions, as small matrices that pool over them or spread values onto them.

Matrix products repeat bit for bit on every device, forward and backward, where indexing would not.
"""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.ops.checks import check_map, check_positive
from scanfuse.ops.layout import pixels
from scanfuse.ops.registry import register, register_gradient


def _edges(size: int, fold: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each region's start and length along an axis."""
    edges = torch.arange(fold + 1, device=device) * size // fold
    return edges[:-1], edges.diff()


def sizes(x: Tensor, fold: int) -> Tensor:
    """(fold²,): each region's pixel count."""
    heights, widths = (_edges(size, fold, x.device)[1] for size in x.shape[-2:])
    return torch.outer(heights, widths).flatten()


def _bins(x: Tensor, axis: int, fold: int, cells: int = 1) -> Tensor:
    """(fold·cells, size): 1 where a position is in a bin of its region's adaptive pool."""
    start, length = (t[:, None, None] for t in _edges(x.shape[axis], fold, x.device))
    cell = torch.arange(cells, device=x.device)[:, None]
    offset = torch.arange(x.shape[axis], device=x.device) - start
    inside = ((offset + 1) * cells > cell * length) & (offset * cells < (cell + 1) * length)
    return (inside & (length > 0)).flatten(0, 1).to(x.dtype)


def totals(planes: Tensor, fold: int) -> Tensor:
    """(..., H, W) to (..., fold²)."""
    return (_bins(planes, -2, fold) @ (planes @ _bins(planes, -1, fold).T)).flatten(-2)


def by_pixel(values: Tensor, planes: Tensor, fold: int) -> Tensor:
    """(..., fold² or 1) to a shape that broadcasts to the planes' (..., H, W)."""
    if values.shape[-1] == 1:
        return values[..., None]
    return _bins(planes, -2, fold).T @ values.unflatten(-1, (fold, fold)) @ _bins(planes, -1, fold)


def _shares(x: Tensor, axis: int, fold: int, cells: int) -> Tensor:
    bins = _bins(x, axis, fold, cells).float()
    return bins / bins.sum(1, keepdim=True).clamp(min=1)


@register("cluster", "(Tensor x, int fold, int cells, str backend) -> Tensor", lambda *_: 0)
def row_means(x: Tensor, fold: int, cells: int, _: Any, launch: bool) -> Tensor:
    """(batch, fold·cells, W, C) in float32: the mean of the rows in each bin of each region."""
    check_map("x", x)
    check_positive("fold", fold)
    check_positive("cells", cells)
    batch, channels, height, width = x.shape
    means = x.new_empty(batch, fold * cells, width, channels, dtype=torch.float32)
    for region, cell in itertools.product(range(fold), range(cells)) if launch else ():
        top, length = region * height // fold, (region + 1) * height // fold - region * height // fold
        rows = pixels(x)[:, top + cell * length // cells : top - (-(cell + 1) * length // cells)]
        torch.div(rows.sum(1, dtype=torch.float32), max(1, rows.shape[1]), out=means[:, region * cells + cell])
    return means


def _row_means_gradient(inputs: Any, _: Any, dmeans: Tensor) -> list[Tensor]:
    x, fold, cells, _ = inputs
    if fold * cells == 1:
        return [(dmeans / x.shape[2]).movedim(3, 1).expand_as(x)]
    spread = _shares(x, 2, fold, cells).T.expand(x.shape[0], -1, -1) @ dmeans.flatten(2)
    return [spread.unflatten(2, dmeans.shape[2:]).movedim(3, 1)]


register_gradient(row_means, _row_means_gradient)


def pooled_means(x: Tensor, fold: int, grid: tuple[int, int], backend: str) -> Tensor:
    """(batch, fold², K, C): each region's adaptive average pool."""
    columns = _shares(x, 3, fold, grid[1])
    means = columns @ row_means(x, fold, grid[0], backend)
    means = means.unflatten(2, (fold, grid[1])).unflatten(1, (fold, grid[0]))
    return means.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def _windows(size: int, fold: int, fractions: Tensor) -> tuple[Tensor, Tensor]:
    """(fold, K, 3): the places around each anchor along an axis, and which are in its region."""
    start, length = (t[:, None, None] for t in _edges(size, fold, fractions.device))
    centre = (fractions[:, None].float() * length).long().clamp(min=0).minimum(length - 1)
    near = centre + torch.arange(-1, 2, device=fractions.device)
    return (start + near).clamp(0, size - 1), (near >= 0) & (near < length)


def first_twins(x: Tensor, fold: int, grid: tuple[int, int], positions: Tensor | None) -> Tensor:
    """(fold², K, K): for each anchor, 1 at the first one that is the mean of the same pixels."""
    same = []
    for axis in range(2):
        if positions is None:
            cells = torch.arange(grid[0] * grid[1], device=x.device)
            cells = cells % grid[1] if axis else cells // grid[1]
            extents = _bins(x, 2 + axis, fold, grid[axis]).unflatten(0, (fold, -1))
            same.append((extents[:, :, None] == extents[:, None]).all(3)[:, cells][:, :, cells])
        else:
            places, inside = _windows(x.shape[2 + axis], fold, positions[:, axis])
            ends = torch.where(inside, places, places[..., 1:2])[..., ::2]
            same.append((ends[:, :, None] == ends[:, None]).all(3))
    twins = (same[0][:, None] & same[1]).flatten(0, 1)
    return (twins & (twins.cumsum(2) == 1)).to(x.dtype)


def sampled_means(x: Tensor, fold: int, positions: Tensor) -> Tensor:
    """(batch, fold², K, C): means of 3×3 windows, clipped to the region, at (K, 2) fractions of it."""
    batch, _, height, width = x.shape
    places, insides = zip(*[_windows(x.shape[2 + i], fold, positions[:, i]) for i in range(2)], strict=True)
    shares = [inside.to(x.dtype) / inside.sum(2, keepdim=True).clamp(min=1) for inside in insides]
    index = places[0][:, None, :, :, None] * width + places[1][:, :, None, :]
    share = shares[0][:, None, :, :, None] * shares[1][:, :, None, :]
    first = torch.arange(batch, device=x.device).view(-1, 1, 1, 1) * (height * width)
    windows = F.embedding(first + index.flatten(3).flatten(0, 1), pixels(x).flatten(0, 2))
    return (windows * share.flatten(3).flatten(0, 1)[..., None]).sum(3)
