"""A map's fold × fold regions, and the boxes in them whose means are the anchors.

Along an axis, a region's K boxes are spans: (fold, K, 2) starts and ends.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Spans = tuple[Tensor, Tensor]  # of the rows, and of the columns


class Boxes(NamedTuple):
    """In each region, the bins of an adaptive average pool, or 3×3 windows at `positions`."""

    fold: int
    rows: int = 1
    columns: int = 1
    positions: Tensor | None = None  # (K, 2) fractions of a region

    def spans(self, x: Tensor) -> Spans:
        """x is (batch, H, W, channels)."""
        if self.positions is None:
            return _pooled_spans(x.device, x.shape[1:3], *self[:3])
        return _sampled_spans(x.shape[1:3], self.fold, self.positions)

    def twins(self, x: Tensor) -> Tensor | None:
        """(fold², K): for each box, the first of its region's that has the same pixels. None where
        each is sure to be its own."""
        if self.positions is not None:
            return _first_twins(self.spans(x))
        is_crowded = x.shape[1] < self.fold * self.rows or x.shape[2] < self.fold * self.columns
        return _pooled_twins(x.device, x.shape[1:3], *self[:3]) if is_crowded else None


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
def _pooled_spans(
    device: torch.device, sides: Sequence[int], fold: int, rows: int, columns: int
) -> Spans:
    """The bins of an adaptive average pool, by rows."""
    k = torch.arange(rows * columns, device=device)

    def spans(side: int, cell: Tensor, cells: int) -> Tensor:
        start, length = _edges(side, fold, device)
        ends = cell * length // cells, ((cell + 1) * length + cells - 1) // cells
        return start[..., None] + torch.stack(ends, 2)

    return spans(sides[0], k // columns, rows), spans(sides[1], k % columns, columns)


def _sampled_spans(sides: Sequence[int], fold: int, positions: Tensor) -> Spans:
    """Clipped 3×3 windows, at (K, 2) fractions of a region."""

    def spans(side: int, fractions: Tensor) -> Tensor:
        start, length = _edges(side, fold, positions.device)
        centre = (fractions.float().clamp(0, 1) * length).long().clamp(min=0).minimum(length - 1)
        ends = (centre - 1).clamp(min=0), (centre + 2).minimum(length)
        return start[..., None] + torch.stack(ends, 2)

    return spans(sides[0], positions[:, 0]), spans(sides[1], positions[:, 1])


@_cached_on_cpu
def divisors(device: torch.device, sides: Sequence[int], fold: int) -> Tensor:
    """(fold², 1, 1): each region's pixel count, or 1 for an empty one."""
    return sizes(device, sides, fold).clamp_(min=1)[:, None, None]


@_cached_on_cpu
def _owners(device: torch.device, side: int, fold: int) -> Tensor:
    """Each position's region along an axis."""
    return torch.arange(fold - 1, (side + 1) * fold - 1, fold, device=device) // side


def by_pixel(values: Tensor, sides: Sequence[int], fold: int) -> Tensor:
    """(batch or 1, fold² or 1, 1, planes) to what broadcasts to (batch, planes, H, W)."""
    values = values.permute(0, 3, 1, 2)
    if values.shape[2] == 1:
        return values
    rows, columns = (_owners(values.device, side, fold) for side in sides)
    return values.view(*values.shape[:2], fold, fold).index_select(3, columns).index_select(2, rows)


def _first_twins(spans: Spans) -> Tensor:
    rows, columns = ((axis[:, :, None] == axis[:, None]).all(3) for axis in spans)
    return (rows[:, None] & columns).flatten(0, 1).byte().argmax(2)


@_cached_on_cpu
def _pooled_twins(
    device: torch.device, sides: Sequence[int], fold: int, rows: int, columns: int
) -> Tensor:
    return _first_twins(_pooled_spans(device, sides, fold, rows, columns))
