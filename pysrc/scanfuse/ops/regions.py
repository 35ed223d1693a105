"""A map's fold × fold regions, as small matrices that pool over them or spread values onto them.

Matrix products repeat bit for bit on every device, forward and backward, where indexing would not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.ops.layout import pixels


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


def pooled_means(x: Tensor, fold: int, grid: tuple[int, int]) -> Tensor:
    """(batch, fold², K, C): each region's adaptive average pool."""
    rows, columns = (_bins(x, 2 + i, fold, grid[i]) for i in range(2))
    rows, columns = (bins / bins.sum(1, keepdim=True).clamp(min=1) for bins in (rows, columns))
    strips = torch.bmm(rows.expand(x.shape[0], -1, -1), pixels(x).flatten(2))
    means = columns @ strips.unflatten(2, (x.shape[3], x.shape[1]))
    means = means.unflatten(2, (fold, grid[1])).unflatten(1, (fold, grid[0]))
    return means.transpose(2, 3).flatten(3, 4).flatten(1, 2)


def sampled_means(x: Tensor, fold: int, positions: Tensor) -> Tensor:
    """(batch, fold², K, C): means of 3×3 windows, clipped to the region, at (K, 2) fractions of it."""
    batch, _, height, width = x.shape
    places, shares = [], []
    for axis, size in enumerate((height, width)):
        start, length = (t[:, None, None] for t in _edges(size, fold, x.device))
        centre = (positions[:, axis, None].float() * length).long().clamp(min=0).minimum(length - 1)
        near = centre + torch.arange(-1, 2, device=x.device)  # (fold, K, 3)
        inside = ((near >= 0) & (near < length)).to(x.dtype)
        places.append((start + near).clamp(0, size - 1))
        shares.append(inside / inside.sum(2, keepdim=True).clamp(min=1))
    index = places[0][:, None, :, :, None] * width + places[1][:, :, None, :]
    share = shares[0][:, None, :, :, None] * shares[1][:, :, None, :]
    first = torch.arange(batch, device=x.device).view(-1, 1, 1, 1) * (height * width)
    windows = F.embedding(first + index.flatten(3).flatten(0, 1), pixels(x).flatten(0, 2))
    return (windows * share.flatten(3).flatten(0, 1)[..., None]).sum(3)
