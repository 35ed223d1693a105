"""Clusters with all regions at once: each pixel meets all M = fold²·K centroids of its head, and a
mask keeps those of its own region. No shape then depends on a region's size, which may be zero."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.cluster import MEAN_COSINE_FLOOR, NORM_FLOOR, by_head

type Spans = tuple[Tensor, Tensor]  # (M,) starts and ends along one axis


def _regions(like: Tensor, fold: int, count: int) -> list[Spans]:
    region = torch.arange(fold * fold * count, device=like.device) // count
    places = region // fold, region % fold
    return [
        (i * side // fold, (i + 1) * side // fold)
        for i, side in zip(places, like.shape[-2:], strict=True)
    ]


def _windows(whole: list[Spans], grid: tuple[int, int], positions: Tensor | None) -> list[Spans]:
    """Where the anchors are averaged: an adaptive pool's bins, or clipped 3×3 windows."""
    k = torch.arange(whole[0][0].shape[0], device=whole[0][0].device) % (grid[0] * grid[1])
    found = []
    for axis, (start, end) in enumerate(whole):
        size, bins, place = end - start, grid[axis], (k // grid[1], k % grid[1])[axis]
        if positions is None:
            low, high = place * size // bins, ((place + 1) * size + bins - 1) // bins
        else:
            centre = (
                (positions[k, axis].float() * size).floor().long().minimum(size - 1).clamp(min=0)
            )
            low, high = (centre - 1).clamp(min=0), (centre + 2).minimum(size)
        found.append((start + low, start + high))
    return found


def _mask(spans: list[Spans], like: Tensor) -> Tensor:
    """(M, H·W) of zeros and ones."""
    rows, columns = (
        ((steps := torch.arange(side, device=like.device)) >= start[:, None])
        .logical_and(steps < end[:, None])
        .to(like.dtype)
        for (start, end), side in zip(spans, like.shape[-2:], strict=True)
    )
    return (rows[:, :, None] * columns[:, None]).flatten(1)


def cluster_aggregate(
    x: Tensor,
    alpha: Tensor,
    beta: Tensor,
    key_weight: Tensor | None,
    key_bias: Tensor | None,
    value_weight: Tensor | None,
    value_bias: Tensor | None,
    anchors: Tensor | None,
    heads: int,
    fold: int,
    grid: tuple[int, int],
    soft: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    keys = by_head(x, key_weight, key_bias, heads).flatten(3)
    values = by_head(x, value_weight, value_bias, heads).flatten(3).mT
    split, count = (fold * fold, grid[0] * grid[1]), grid[0] * grid[1]
    spans = _regions(x, fold, count)
    own, windows = _mask(spans, x), _mask(_windows(spans, grid, anchors), x)
    means = windows / windows.sum(1, keepdim=True).clamp(min=1)
    directions = F.normalize(means @ keys.mT, dim=3, eps=NORM_FLOOR)
    cosines = directions @ F.normalize(keys, dim=2, eps=NORM_FLOOR) * own  # (batch, heads, M, P)
    if soft:
        total = cosines.sum(3, keepdim=True)
        floor = MEAN_COSINE_FLOOR * own.sum(1, keepdim=True).clamp(min=1)
        cosines = cosines / torch.where(total >= 0, total.maximum(floor), total.minimum(-floor))
    own = own.unflatten(0, split)
    logits = alpha.reshape(-1, 1, 1) * cosines.unflatten(2, split) + beta.flatten()
    logits = (logits * own).sum(2)  # (batch, heads, K, P)
    s, indices = torch.sigmoid(logits), None
    if soft:
        scores = logits.softmax(2)
    else:
        indices = logits.argmax(2)
        s = s * _is_chosen(indices, count)
        scores, indices = s.sum(2), indices.int().unflatten(-1, x.shape[2:])
    s = (s[:, :, None] * own).flatten(2, 3)
    centroids = (means + s) @ values / (1 + s.sum(3, keepdim=True))
    return centroids.unflatten(2, split), scores.unflatten(-1, x.shape[2:]), indices


def _is_chosen(indices: Tensor, count: int) -> Tensor:
    """(batch, heads, K, P)"""
    return indices[:, :, None] == torch.arange(count, device=indices.device)[:, None]


def cluster_diffuse(weights: Tensor, scores: Tensor, indices: Tensor | None, fold: int) -> Tensor:
    own, shares = _mask(_regions(scores, fold, 1), scores), scores.flatten(-2)
    if indices is not None:
        shares = shares[:, :, None] * _is_chosen(indices.flatten(2), weights.shape[3])
    shares = (shares[:, :, None] * own[:, None]).flatten(1, 3)
    return (weights.flatten(1, 3).mT @ shares).unflatten(2, scores.shape[-2:])
