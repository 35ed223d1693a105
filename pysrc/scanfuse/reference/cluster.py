"""Cluster aggregation and score diffusion, one region at a time."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.conv import conv1x1
from scanfuse.reference.onnx import has_onnx_form
from scanfuse.reference.scan import selective_scan

NORM_FLOOR = 1e-12
MEAN_COSINE_FLOOR = 1e-3


def _regions(height: int, width: int, fold: int) -> Iterator[tuple[slice, slice]]:
    for i in range(fold):
        for j in range(fold):
            rows = slice(i * height // fold, (i + 1) * height // fold)
            yield rows, slice(j * width // fold, (j + 1) * width // fold)


def _join(pieces: list[Tensor], fold: int) -> Tensor:
    """Lays the regions' (..., h, w) maps side by side."""
    return torch.cat([torch.cat(pieces[i * fold : (i + 1) * fold], -1) for i in range(fold)], -2)


def by_head(x: Tensor, weight: Tensor | None, bias: Tensor | None, heads: int) -> Tensor:
    if weight is not None:
        x = conv1x1(x, weight, bias)
    return x.unflatten(1, (heads, x.shape[1] // heads))


def _anchors(maps: Tensor, grid: tuple[int, int], positions: Tensor | None) -> Tensor:
    """(B, heads, d, h, w) to (B, heads, K, d)."""
    if positions is None:
        pooled = F.adaptive_avg_pool2d(maps.flatten(1, 2), grid)
        return pooled.flatten(2).unflatten(1, maps.shape[1:3]).mT
    near = []
    for axis, size in enumerate(maps.shape[-2:]):
        centre = (positions[:, axis].float() * size).floor().clamp(0, size - 1)
        near.append((torch.arange(size, device=maps.device) - centre[:, None]).abs() <= 1)
    windows = (near[0][:, :, None] & near[1][:, None, :]).flatten(1).to(maps.dtype)
    return (windows / windows.sum(1, keepdim=True)) @ maps.flatten(3).mT


@has_onnx_form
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
    chosen: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Centroids, scores and indices. `chosen` imposes the indices, to compare across near-ties."""
    keys = by_head(x, key_weight, key_bias, heads)
    values = by_head(x, value_weight, value_bias, heads)
    batch, count = x.shape[0], grid[0] * grid[1]
    alphas = alpha.flatten().expand(fold * fold)
    centroids, scores, indices = [], [], []
    for region, (rows, columns) in enumerate(_regions(x.shape[2], x.shape[3], fold)):
        f, v = keys[..., rows, columns], values[..., rows, columns]
        size = f.shape[-2:]
        if size[0] * size[1] == 0:
            centroids.append(v.new_zeros(batch, heads, count, v.shape[2]))
            scores.append(v.new_zeros(batch, heads, *([count] if soft else []), *size))
            indices.append(v.new_zeros(batch, heads, *size, dtype=torch.int32))
            continue
        directions = F.normalize(_anchors(f, grid, anchors), dim=3, eps=NORM_FLOOR)
        cosines = directions @ F.normalize(f.flatten(3), dim=2, eps=NORM_FLOOR)  # (B, heads, K, P)
        if soft:
            total, floor = cosines.sum(3, keepdim=True), MEAN_COSINE_FLOOR * size[0] * size[1]
            total = torch.where(total >= 0, total.clamp(min=floor), total.clamp(max=-floor))
            logits = alphas[region] * cosines / total + beta.flatten()
            s = torch.sigmoid(logits)
            scores.append(logits.softmax(2).unflatten(3, size))
        else:
            s = torch.sigmoid(alphas[region] * cosines + beta.flatten())
            if chosen is None:
                index = s.argmax(2, keepdim=True)
            else:
                index = chosen[..., rows, columns].flatten(2)[:, :, None].long()
            scores.append(s.gather(2, index)[:, :, 0].unflatten(2, size))
            indices.append(index[:, :, 0].unflatten(2, size).int())
            s = s * torch.zeros_like(s).scatter(2, index, 1.0)
        sums = _anchors(v, grid, anchors) + s @ v.flatten(3).mT
        centroids.append(sums / (1 + s.sum(3, keepdim=True)))
    return torch.stack(centroids, 2), _join(scores, fold), None if soft else _join(indices, fold)


@has_onnx_form
def cluster_diffuse(weights: Tensor, scores: Tensor, indices: Tensor | None, fold: int) -> Tensor:
    if indices is not None:
        clusters = torch.arange(weights.shape[3], device=weights.device)[:, None, None]
        scores = scores[:, :, None] * (indices[:, :, None] == clusters)
    pieces = [
        torch.einsum("bekc,bekhw->bchw", weights[:, :, region], scores[..., rows, columns])
        for region, (rows, columns) in enumerate(_regions(scores.shape[3], scores.shape[4], fold))
    ]
    return _join(pieces, fold)


def centroid_scan(
    u: Tensor,
    x_proj: Tensor,
    taps: Tensor,
    taps_bias: Tensor,
    dt_proj: Tensor,
    dt_bias: Tensor,
    A_logs: Tensor,
    D: Tensor,
) -> Tensor:
    """u is (sequences, K, d)."""
    steps = F.conv1d(F.linear(u, x_proj[0]).mT, taps, taps_bias, padding=3, groups=taps.shape[0])
    r, B, C = steps.split([dt_proj.shape[2], A_logs.shape[1], A_logs.shape[1]], 1)
    delta = F.linear(r.mT, dt_proj[0], dt_bias[0]).mT
    return selective_scan(u.mT, delta, -A_logs.exp(), B, C, D, delta_softplus=True)[0].mT
