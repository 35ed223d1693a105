"""MambaSR's head, exact at any size in little memory.

Attention spans the whole output, so the output pixels are passed over three times: for each
layer's kᵀv, and then for the image. Between GELUs everything is linear, attention too once kᵀv is
known. So each value is held as the matrix that makes it from a pixel's inputs (see `passes`),
and layers are applied to that matrix.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse import backends
from scanfuse.dispatch.precision import in_full_precision
from scanfuse.dispatch.registry import Route
from scanfuse.dispatch.torch_private import tree_map
from scanfuse.ops.conv.pointwise import pointwise
from scanfuse.ops.head.passes import (
    EXTRA_INPUTS,
    Extent,
    Stages,
    aligned,
    band_moments,
    head_moments,
    head_output,
)
from scanfuse.reference import head as reference
from scanfuse.reference.head import Attention, Head

MEMORY_BUDGET = 256 << 20


def _pad(tensor: Tensor, axis: int = -1) -> Tensor:
    padding = aligned(tensor.shape[axis]) - tensor.shape[axis]
    return F.pad(tensor, (0, 0) * (-1 - axis) + (0, padding)) if padding else tensor


def _lift(features: Tensor, size: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    rows = weight.flatten(1).T
    offsets = rows[:8].unflatten(0, (2, 2, 2))  # by row side, column side, and dy or dx
    constant = bias + reference.cell_size(features, size) @ rows[-2:]
    return torch.cat([rows[8:-2], offsets[:, :, 0].sum(1), offsets[:, :, 1].sum(0), constant])[None]


def _attention(moments: Tensor, layer: Attention, count: int) -> Tensor:
    """kᵀv / P, from the moments of k and v before their weights and biases."""
    (k_weight, k_bias), (v_weight, v_bias) = layer.k_norm, layer.v_norm
    products, k, v = (moments / count).split([moments.shape[3], 1, 1], 2)
    return k_weight.mT * (products * v_weight + k.mT * v_bias) + k_bias.mT * (v * v_weight + v_bias)


def _split(layer: Attention) -> tuple[Tensor, Tensor]:
    """The matrices that make q, (inputs + 1, heads, depth), and the centred k and v, (inputs + 1,
    outputs). Their last rows are the biases."""
    heads, _, depth = layer.k_norm[0].shape
    qkv = torch.cat([layer.qkv[0].flatten(1).T, layer.qkv[1][None]]).unflatten(1, (heads, 3, depth))
    return qkv[:, :, 0], _pad(qkv[:, :, 1:] - qkv[:, :, 1:].mean(-1, keepdim=True)).flatten(1)


def _through(q: Tensor, moments: Tensor, layer: Attention, count: int) -> tuple[Tensor, Tensor]:
    """Attention, its residual and the next 1×1, as one matrix and bias per item."""
    first, attention = layer.first[0].flatten(1).T, _attention(moments, layer, count)
    through = torch.einsum("ihd,bhde->bihe", q, attention).flatten(2) @ first
    return first + through[:, :-1], layer.first[1] + through[:, -1:]


def _stream(features: Tensor, size: Tensor, weights: Head, extent: Extent, route: Route) -> Tensor:
    x = _lift(features, size, *weights.lift)
    constant = 4 * features.shape[1] + EXTRA_INPUTS - 1

    def with_bias(matrix: Tensor, bias: Tensor) -> Tensor:
        row = torch.arange(matrix.shape[1], device=x.device)[:, None] == constant
        return torch.addcmul(matrix, row.to(bias.dtype), bias)

    stages: list[Tensor] = []
    for layer in weights.layers:
        q, kv = _split(layer)
        hidden, last = stages[0] if stages else None, with_bias(x @ kv[:-1], kv[-1])
        moments = head_moments(route, features, hidden, last, q.shape[1], q.shape[2], extent)
        matrix, bias = _through(q, moments, layer, extent.height * extent.width)
        stages.append(_pad(with_bias(x @ matrix, bias)))
        added = _pad(layer.second[0].flatten(1).T, -2)
        x = with_bias(torch.cat([x, added[None]], 1), layer.second[1])
    last = _pad(with_bias(x @ weights.hidden[0].flatten(1).T, weights.hidden[1]))
    output = _pad(weights.output[0].flatten(1).T, -2)
    return head_output(
        route, features, Stages(stages[0], stages[1], last), output, weights.output[1], extent
    )


def _at(features: Tensor, rows: Tensor, columns: Tensor, sizes: Tensor, weights: Head) -> Tensor:
    """With about one query per cell there is nothing to share between them, so only the
    attention is folded."""
    x = pointwise(reference.magnify(features, rows, columns, sizes), *weights.lift)
    for layer in weights.layers:
        q, kv = _split(layer)
        values = torch.baddbmm(kv[-1:].T, kv[:-1].T.expand(x.shape[0], -1, -1), x.flatten(2)).mT
        moments = band_moments(values, q.shape[1], q.shape[2])
        matrix, bias = _through(q, moments, layer, values.shape[1])
        hidden = F.gelu(pointwise(x, matrix.mT) + bias.mT[..., None])
        x = pointwise(hidden, *layer.second, residual=x)
    return pointwise(F.gelu(pointwise(x, *weights.hidden)), *weights.output)


def _widened(weights: Head, features: Tensor) -> Head:
    return tree_map(lambda t: t.to(torch.promote_types(features.dtype, torch.float32)), weights)


def _size_tensor(size: tuple[int, int], features: Tensor) -> Tensor:
    return torch.cat([features.new_full((1, 1), side, dtype=torch.int64) for side in size], 1)


def head(
    features: Tensor, size: tuple[int, int], weights: Head, budget: int = MEMORY_BUDGET
) -> Tensor:
    """The (batch, 3, *size) output, in float32. `budget` is in bytes, per band."""
    sides, weights = _size_tensor(size, features), _widened(weights, features)
    if backends.wants_reference(features):
        y, x = (torch.arange(side, device=features.device) for side in size)
        return in_full_precision(reference.head, features, y[:, None], x, sides, weights)
    route = head_output.choose(features)
    return in_full_precision(_stream, features, sides, weights, Extent(*size, budget), route)


def head_at(features: Tensor, queries: Tensor, sizes: Tensor, weights: Head) -> Tensor:
    """(batch, 3, Q) for (batch, Q, 2) pixels of outputs of (batch, 2) sizes."""
    run = reference.head if backends.wants_reference(features) else _at
    y, x = queries[:, None].unbind(-1)
    return in_full_precision(run, features, y, x, sizes, _widened(weights, features))[:, :, 0]
