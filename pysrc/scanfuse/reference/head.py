"""MambaSR's head: magnification, Galerkin attention and the output, on all its pixels at once."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.conv import conv1x1

Affine = tuple[Tensor, Tensor]  # a weight and its bias

AREA_EPS = 1e-9
STD_EPS = 1e-5


class Attention(NamedTuple):
    qkv: Affine  # outputs ordered as (head, q|k|v, channel)
    first: Affine
    second: Affine
    k_norm: Affine  # (heads, 1, channels per head)
    v_norm: Affine


class Head(NamedTuple):
    lift: Affine
    layers: tuple[Attention, ...]
    hidden: Affine
    output: Affine


def neighbours(i: Tensor, n: Any, m: Any, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The two cells of n around output i of m, and its offsets from them: (..., 2) each.

    In integers, so that it is exact at any size: output i sits at (2i + 1)·n / 2m.
    """
    twice = (2 * i + 1) * n
    both = [(twice + side * m + n * m // 10**6) // (2 * m) for side in (-1, 1)]
    cells = [j.clamp(0, n - 1) for j in both]
    offsets = [(twice - (2 * j + 1) * m).to(dtype) / m for j in cells]
    return torch.stack(cells, -1), torch.stack(offsets, -1)


def corner_weights(dy: Tensor, dx: Tensor) -> Tensor:
    """(..., 4): the opposite corner's share of the area."""
    floor = dy.new_full((2, 2), AREA_EPS)  # ONNX's optimiser takes so small a scalar for zero
    areas = torch.addcmul(floor, dy.abs()[..., :, None], dx.abs()[..., None, :]).flatten(-2)
    return areas.flip(-1) / areas.sum(-1, keepdim=True)


def cell_size(features: Tensor, size: Tensor) -> Tensor:
    """The last two inputs of the lift, for output sizes (..., 2)."""
    height, width = size.to(features.dtype).unbind(-1)
    pixel = torch.stack([2 * features.shape[2] / height, 2 * features.shape[3] / width], -1)
    return pixel * (height / features.shape[2] / 4).clamp(min=1)[..., None]


def magnify(features: Tensor, y: Tensor, x: Tensor, size: Tensor) -> Tensor:
    batch, _, h, w = features.shape
    rows, dy = neighbours(y, h, size[:, 0, None, None], features.dtype)
    columns, dx = neighbours(x, w, size[:, 1, None, None], features.dtype)
    item = torch.arange(batch, device=features.device)[:, None, None, None, None]
    cells = ((item * h + rows[..., :, None]) * w + columns[..., None, :]).flatten(-2)
    corners = F.embedding(cells, features.movedim(1, -1).flatten(0, 2))
    weighted = (corners * corner_weights(dy, dx)[..., None]).flatten(-2)
    offsets = torch.stack(torch.broadcast_tensors(dy[..., :, None], dx[..., None, :]), -1)
    extent = cell_size(features, size)[:, None, None].expand(*weighted.shape[:3], 2)
    return torch.cat([offsets.flatten(-3).expand(batch, -1, -1, -1), weighted, extent], -1).movedim(
        -1, 1
    )


def _standardise(t: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return (t - t.mean(-1, keepdim=True)) / (t.std(-1, keepdim=True) + STD_EPS) * weight + bias


def _attend(x: Tensor, layer: Attention) -> Tensor:
    heads, _, depth = layer.k_norm[0].shape
    projected = conv1x1(x, *layer.qkv).flatten(2).unflatten(1, (heads, 3 * depth))
    q, k, v = projected.mT.chunk(3, dim=-1)
    kernel = _standardise(k, *layer.k_norm).mT @ _standardise(v, *layer.v_norm) / q.shape[2]
    a = (q @ kernel).transpose(1, 2).flatten(2).mT.unflatten(2, x.shape[2:])
    return x + conv1x1(F.gelu(conv1x1(x + a, *layer.first)), *layer.second)


def head(features: Tensor, y: Tensor, x: Tensor, size: Tensor, weights: Head) -> Tensor:
    """The pixels (y, x), broadcast to (batch, rows, columns), of outputs of (batch, 2) sizes."""
    values = conv1x1(magnify(features, y, x, size), *weights.lift)
    for layer in weights.layers:
        values = _attend(values, layer)
    return conv1x1(F.gelu(conv1x1(values, *weights.hidden)), *weights.output)
