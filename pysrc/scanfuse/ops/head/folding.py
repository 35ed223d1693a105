"""MambaSR's head, exact at any size in little memory.

Attention spans the whole output, so the output pixels are passed over three times: for each
layer's kᵀv, and then for the image. Between GELUs everything is linear, attention too once kᵀv is
known. So each value is held as the matrix that makes it from a pixel's inputs (see `inputs`),
and layers are applied to that matrix.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.precision import as_reference, without_autocast
from scanfuse.dispatch.registry import Route
from scanfuse.dispatch.torch_private import tree_map
from scanfuse.ops.conv.pointwise import pointwise
from scanfuse.ops.head.inputs import EXTRA_INPUTS, aligned, head_inputs
from scanfuse.ops.head.passes import Extent, Stages, head_moments, head_output
from scanfuse.ops.head.stages import choose_route, stage_gelu, stage_moments
from scanfuse.reference import head as reference
from scanfuse.reference.head import Affine, Attention, Head

MEMORY_BUDGET = 512 << 20
DEEPEST = 64  # a GPU kernel has the k and v of a whole head in its registers


def _pad(tensor: Tensor, axis: int = -1) -> Tensor:
    padding = aligned(tensor.shape[axis]) - tensor.shape[axis]
    return F.pad(tensor, (0, 0) * (-1 - axis) + (0, padding)) if padding else tensor


def _lift(weight: Tensor, *rest: Tensor) -> Tensor:
    """(inputs, width), with the rows for the features and the offsets, and then the rest."""
    rows = weight.flatten(1).T
    offsets = rows[:8].unflatten(0, (2, 2, 2))  # by row side, column side, and dy or dx
    return torch.cat([rows[8:-2], offsets[:, :, 0].sum(1), offsets[:, :, 1].sum(0), *rest])


def _attention(moments: Tensor, layer: Attention, count: int) -> Tensor:
    """kᵀv / P, from the moments of k and v before their weights and biases."""
    (k_weight, k_bias), (v_weight, v_bias) = layer.k_norm, layer.v_norm
    products, k, v = (moments / count).split([moments.shape[3], 1, 1], 2)
    with_k = torch.addcmul(products * v_weight, k.mT, v_bias)
    return torch.addcmul(k_weight.mT * with_k, k_bias.mT, torch.addcmul(v_bias, v, v_weight))


def _joined(convolution: Affine) -> Tensor:
    """(outputs, inputs + 1), with the bias as a last column."""
    return torch.cat([convolution[0].flatten(1), convolution[1][:, None]], 1)


def _parted(joined: Tensor) -> Affine:
    """A stage and its bias."""
    return joined[..., :-1].mT, joined[..., -1]


def _split(layer: Attention) -> tuple[Tensor, Affine]:
    """What makes q, (heads, depth, inputs + 1); and the stage of the centred k and v."""
    heads, _, depth = layer.k_norm[0].shape
    q, kv = _joined(layer.qkv).unflatten(0, (heads, 3, depth)).split([1, 2], 1)
    return q[:, 0], _parted(_pad(kv - kv.mean(2, keepdim=True), -2).flatten(0, 2)[None])


def _through(q: Tensor, moments: Tensor, layer: Attention, count: int) -> Affine:
    """Attention, its residual and the next 1×1, as one stage per item."""
    attended = (_attention(moments, layer, count).mT @ q).flatten(1, 2)
    first = layer.first[0].flatten(1).expand(attended.shape[0], -1, -1)
    return _parted(torch.baddbmm(_joined(layer.first), first, attended))


def _as_stage(convolution: Affine) -> Affine:
    return convolution[0].flatten(1).T[None], convolution[1][None]


def _constant(features: Tensor, extent: Extent, weight: Tensor, bias: Tensor) -> Tensor:
    """The lift's bias, with what the sides of an output pixel add to it."""
    (height, width), (down, across) = features.shape[2:], weight.flatten(1).T[-2:]
    stretch: Any = torch.sym_max(extent.height, 4 * height) / (2 * height)
    bias = torch.add(bias, down, alpha=stretch * height / extent.height)
    return torch.add(bias, across, alpha=stretch * width / extent.width)[None]


def _stream(features: Tensor, route: Route, weights: Head, extent: Extent) -> Tensor:
    x = _lift(weights.lift[0], _constant(features, extent, *weights.lift))[None]

    def with_bias(matrix: Tensor, bias: Tensor) -> Tensor:
        matrix.select(1, 4 * features.shape[1] + EXTRA_INPUTS - 1).add_(bias)
        return matrix

    def folded(stage: Tensor, bias: Tensor) -> Tensor:
        return _pad(with_bias(x @ stage, bias))

    stages: list[Tensor] = []
    for layer in weights.layers:
        (q, kv), hidden = _split(layer), stages[0] if stages else None
        heads, depth, _ = q.shape
        moments = head_moments(route, features, hidden, folded(*kv), heads, depth, extent)
        stages.append(folded(*_through(q, moments, layer, extent.height * extent.width)))
        added, bias = _as_stage(layer.second)
        x = with_bias(torch.cat([x, _pad(added, -2)], 1), bias)
    stages.append(folded(*_as_stage(weights.hidden)))
    output = _pad(weights.output[0].flatten(1).T, -2)
    return head_output(route, features, Stages(*stages), output, weights.output[1], extent)


def _at(features: Tensor, route: Route, weights: Head, *places: Tensor) -> Tensor:
    """With about one query per cell there is nothing to share between them, so only the
    attention is folded."""
    x, (weight, bias) = head_inputs(route, features, *places), weights.lift
    lift = _lift(weight, bias[None], weight.flatten(1).T[-2:])
    x = pointwise(x, F.pad(lift.T, (0, x.shape[1] - lift.shape[0])))
    for layer in weights.layers:
        q, kv = _split(layer)
        moments = stage_moments(route, x, *kv, *q.shape[:2])
        hidden = stage_gelu(route, x, *_through(q, moments, layer, x.shape[3]))
        x = pointwise(hidden, *layer.second, residual=x)
    return pointwise(stage_gelu(route, x, *_as_stage(weights.hidden)), *weights.output).float()


def _widened(weights: Head, features: Tensor) -> Head:
    return tree_map(lambda t: t.to(torch.promote_types(features.dtype, torch.float32)), weights)


def _run(
    form: Callable[..., Tensor], features: Tensor, route: Route, weights: Head, *rest: Any
) -> Tensor:
    """The algebra is in float32. So are the maps, except in a GPU's kernels."""
    is_gpu = backends.has_kernel(route.backend, Kernels.stage_gelu.__name__)
    if is_gpu and weights.layers[0].k_norm[0].shape[2] > DEEPEST:
        route, is_gpu = route._replace(backend=backends.REFERENCE), False
    if features.dtype == torch.bfloat16 and not is_gpu:
        route = route._replace(autocast=route.autocast or features.dtype)
    with without_autocast(features):
        return form(features if is_gpu else features.float(), route, weights, *rest)


def head(
    features: Tensor, size: tuple[int, int], weights: Head, budget: int = MEMORY_BUDGET
) -> Tensor:
    """The (batch, 3, *size) output, in float32. `budget` is in bytes, per band."""
    weights = _widened(weights, features)
    if not backends.wants_reference(features):
        return _run(_stream, features, head_output.choose(features), weights, Extent(*size, budget))
    y, x = (torch.arange(side, device=features.device) for side in size)
    sides = torch.cat([y.new_full((1, 1), side) for side in size], 1)
    return as_reference(reference.head, features, y[:, None], x, sides, weights)


def head_at(features: Tensor, queries: Tensor, sizes: Tensor, weights: Head) -> Tensor:
    """(batch, 3, Q) for (batch, Q, 2) pixels of outputs of (batch, 2) sizes."""
    (y, x), weights = queries[:, None].unbind(-1), _widened(weights, features)
    if backends.wants_reference(features):
        return as_reference(reference.head, features, y, x, sizes, weights)[:, :, 0]
    return _run(_at, features, choose_route(features), weights, y, x, sizes)[:, :, 0]
