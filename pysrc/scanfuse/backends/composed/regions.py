"""A map's fold × fold regions, and the boxes in them whose means are the anchors.

Along an axis, a region's K boxes are spans: (fold, K, 2) starts and ends.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Spans = tuple[Tensor, Tensor]  # of the rows, and of the columns


class Regions(NamedTuple):
    whole: Spans  # each as one box
    counts: Tensor  # (fold², 1, 1): each one's pixels, or 1 for an empty one
    occupied: Tensor  # (fold², 1): 0 for an empty one, else 1
    owners: tuple[Tensor, Tensor]  # (H,) and (W,): each position's region along its axis

    def by_pixel(self, values: Tensor) -> Tensor:
        """(batch or 1, fold² or 1, 1, planes) to what broadcasts to (batch, planes, H, W)."""
        values = values.permute(0, 3, 1, 2)
        if values.shape[2] == 1:
            return values
        fold = self.whole[0].shape[0]
        grid = values.view(*values.shape[:2], fold, fold)
        return grid.index_select(3, self.owners[1]).index_select(2, self.owners[0])


def _cached_on_cpu[R](make: Callable[..., R]) -> Callable[..., R]:
    """On a GPU, a captured graph could outlive the cache's tensors."""
    cached = functools.lru_cache(64)(make)
    return lambda device, *sizes: (cached if device.type == "cpu" else make)(device, *sizes)


def _edges(size: int, fold: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """(fold, 1): each region's start and length along an axis."""
    edges = (torch.arange(fold + 1, device=device) * size // fold)[:, None]
    return edges[:-1], edges.diff(dim=0)


def sizes(device: torch.device, sides: Sequence[int], fold: int) -> Tensor:
    """(fold²,): each region's pixel count."""
    heights, widths = (_edges(side, fold, device)[1] for side in sides)
    return (heights * widths.T).flatten().float()


@_cached_on_cpu
def pooled_spans(
    device: torch.device, sides: Sequence[int], fold: int, rows: int, columns: int
) -> Spans:
    """The bins of an adaptive average pool, by rows."""
    k = torch.arange(rows * columns, device=device)

    def spans(side: int, cell: Tensor, cells: int) -> Tensor:
        start, length = _edges(side, fold, device)
        ends = cell * length // cells, ((cell + 1) * length + cells - 1) // cells
        return start[..., None] + torch.stack(ends, 2)

    return spans(sides[0], k // columns, rows), spans(sides[1], k % columns, columns)


def sampled_spans(sides: Sequence[int], fold: int, positions: Tensor) -> Spans:
    """Clipped 3×3 windows, at (K, 2) fractions of a region."""

    def spans(side: int, fractions: Tensor) -> Tensor:
        start, length = _edges(side, fold, positions.device)
        centre = (fractions.float().clamp(0, 1) * length).long().clamp(min=0).minimum(length - 1)
        ends = (centre - 1).clamp(min=0), (centre + 2).minimum(length)
        return start[..., None] + torch.stack(ends, 2)

    return spans(sides[0], positions[:, 0]), spans(sides[1], positions[:, 1])


@_cached_on_cpu
def regions(device: torch.device, sides: Sequence[int], fold: int) -> Regions:
    rows, columns = (((torch.arange(side, device=device) + 1) * fold - 1) // side for side in sides)
    whole, counts = pooled_spans(device, sides, fold, 1, 1), sizes(device, sides, fold)[:, None]
    return Regions(whole, counts.clamp(min=1)[:, None], counts.sign(), (rows, columns))


def first_twins(spans: Spans) -> Tensor:
    """(fold², K): for each box, the first of its region's that has the same pixels."""
    rows, columns = ((axis[:, :, None] == axis[:, None]).all(3) for axis in spans)
    return (rows[:, None] & columns).flatten(0, 1).byte().argmax(2)


@_cached_on_cpu
def pooled_twins(
    device: torch.device, sides: Sequence[int], fold: int, rows: int, columns: int
) -> Tensor:
    return first_twins(pooled_spans(device, sides, fold, rows, columns))
