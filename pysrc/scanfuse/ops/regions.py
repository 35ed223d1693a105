"""A map's fold × fold regions, as small matrices that pool over them or spread values onto them.

Matrix products repeat bit for bit on every device, forward and backward, where indexing would not.
"""

import functools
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


def by_pixel(values: Tensor, planes: Tensor, fold: int) -> Tensor:
    """(..., fold² or 1) to a shape that broadcasts to the planes' (..., H, W)."""
    if values.shape[-1] == 1:
        return values[..., None]
    return _bins(planes, -2, fold).T @ values.unflatten(-1, (fold, fold)) @ _bins(planes, -1, fold)


def _shares(x: Tensor, axis: int, fold: int, cells: int) -> Tensor:
    bins = _bins(x, axis, fold, cells).float()
    return bins / bins.sum(1, keepdim=True).clamp(min=1)


@functools.lru_cache(64)
def _spans(size: int, fold: int, cells: int) -> list[slice]:
    """The same bins as `_bins`."""
    edges = [region * size // fold for region in range(fold + 1)]
    return [
        slice(start + cell * (end - start) // cells, start - (-(cell + 1) * (end - start) // cells))
        for start, end in itertools.pairwise(edges)
        for cell in range(cells)
    ]


def _pool(x: Tensor, axis: int, spans: list[slice]) -> Tensor:
    means = x.new_empty(len(spans), *x.shape[:axis], *x.shape[axis + 1 :], dtype=torch.float32)
    for mean, span in zip(means, spans, strict=True):
        if span.stop > span.start:
            torch.mean(
                x.narrow(axis, span.start, span.stop - span.start),
                axis,
                dtype=torch.float32,
                out=mean,
            )
        else:
            mean.zero_()
    return means


@register(
    "cluster", "(Tensor x, int fold, int rows, int columns, str backend) -> Tensor", lambda *_: 0
)
def pooled_means(x: Tensor, fold: int, rows: int, columns: int, _: Any, launch: bool) -> Tensor:
    """(batch, fold², rows·columns, C) in float32: each region's adaptive average pool."""
    check_map("x", x)
    for name, count in (("fold", fold), ("rows", rows), ("columns", columns)):
        check_positive(name, count)
    batch, channels, height, width = x.shape
    means = x.new_empty(batch, fold * fold, rows * columns, channels, dtype=torch.float32)
    if launch:
        pooled = _pool(
            _pool(pixels(x), 1, _spans(height, fold, rows)), 2, _spans(width, fold, columns)
        )
        means.view(batch, fold, fold, rows, columns, channels).permute(2, 4, 1, 3, 0, 5).copy_(
            pooled.view(fold, columns, fold, rows, batch, channels)
        )
    return means


def _pooled_gradient(inputs: Any, _: Any, dmeans: Tensor) -> list[Tensor]:
    x, fold, rows, columns, _ = inputs
    if fold * rows * columns == 1:
        return [(dmeans / (x.shape[2] * x.shape[3])).movedim(3, 1).expand_as(x)]
    grid = dmeans.unflatten(2, (rows, columns)).unflatten(1, (fold, fold)).transpose(2, 3)
    strips = _shares(x, 3, fold, columns).T @ grid.flatten(3, 4).flatten(1, 2)
    spread = _shares(x, 2, fold, rows).T.expand(x.shape[0], -1, -1) @ strips.flatten(2)
    return [spread.unflatten(2, strips.shape[2:]).movedim(3, 1)]


register_gradient(pooled_means, _pooled_gradient)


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
    """(batch, fold², K, C): means of clipped 3×3 windows, at (K, 2) fractions of a region."""
    batch, _, height, width = x.shape
    places, insides = zip(
        *[_windows(x.shape[2 + i], fold, positions[:, i]) for i in range(2)], strict=True
    )
    shares = [inside.to(x.dtype) / inside.sum(2, keepdim=True).clamp(min=1) for inside in insides]
    index = places[0][:, None, :, :, None] * width + places[1][:, :, None, :]
    share = shares[0][:, None, :, :, None] * shares[1][:, :, None, :]
    first = torch.arange(batch, device=x.device).view(-1, 1, 1, 1) * (height * width)
    windows = F.embedding(first + index.flatten(3).flatten(0, 1), pixels(x).flatten(0, 2))
    return (windows * share.flatten(3).flatten(0, 1)[..., None]).sum(3)
