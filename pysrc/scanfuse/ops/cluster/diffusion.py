"""The registered op under `cluster_diffuse`, and its gradient. Scores are planes: (batch, heads·K,
H, W), or with indices (batch, heads, H, W)."""

import math
from typing import Any

import torch
from torch import Tensor

from scanfuse.dispatch.checks import check, check_map
from scanfuse.dispatch.layout import new_map, pixels
from scanfuse.dispatch.registry import register, register_gradient

_INPUTS = "Tensor weights, Tensor scores, Tensor? indices"


def check_weights(weights: Any) -> int:
    """Returns the fold."""
    check("weights", weights, ("batch", "heads", "fold²", "K", "C"))
    _, heads, count, centroids, channels = weights.shape
    fold = 1
    while fold * fold < count:
        fold += 1
    if fold * fold != count or heads * centroids * channels == 0:
        raise ValueError(
            "weights must have a square number of regions, and some heads, centroids and channels,"
            f" got {tuple(weights.shape)}"
        )
    return fold


def _check(weights: Any, scores: Any, indices: Any) -> int:
    fold, (batch, heads, _, centroids, _) = check_weights(weights), weights.shape
    check_map("scores", scores)
    shape = batch, heads * centroids if indices is None else heads, *scores.shape[2:]
    check("scores", scores, shape, like=weights, dtypes=(torch.float32,))
    check("indices", indices, shape, like=weights, dtypes=(torch.int32,), optional=True)
    return fold


def _matrices(weights: Tensor) -> Tensor:
    return weights.transpose(1, 2).flatten(2, 3)


def _multiply_adds(weights: Any, scores: Any, *_: Any) -> int:
    return math.prod(scores) * weights[4]


@register("cluster", f"({_INPUTS}, str backend) -> Tensor", _multiply_adds)
def cluster_diffuse(
    weights: Tensor, scores: Tensor, indices: Any, kernels: Any, launch: bool
) -> Tensor:
    fold = _check(weights, scores, indices)
    y = new_map(scores, weights.shape[4], weights.dtype)
    if launch and y.shape[0] > 0:
        kernels.cluster_spread(pixels(y), _matrices(weights), scores, indices, fold, False)
    return y


@register(
    "cluster",
    f"({_INPUTS}, Tensor dy, str backend) -> (Tensor, Tensor)",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _cluster_diffuse_backward(*arguments: Any) -> tuple[Tensor, Tensor]:
    weights, scores, indices, dy, kernels, launch = arguments
    fold = _check(weights, scores, indices)
    batch, heads, count, centroids, channels = weights.shape
    check("dy", dy, (batch, channels, *scores.shape[2:]), like=weights)
    sums = scores.new_empty(batch, count, heads, centroids, channels)
    dscores = scores.new_empty(scores.shape)
    if launch and batch > 0:
        dy, totals = pixels(dy), scores.new_empty(batch, count, heads * centroids)
        kernels.cluster_gather(sums.flatten(2, 3), totals, dy, scores, indices, fold)
        kernels.cluster_match(dscores, indices, None, dy, _matrices(weights), *[None] * 4, fold)
    return sums.transpose(1, 2), dscores


register_gradient(
    cluster_diffuse, lambda inputs, _, dy: _cluster_diffuse_backward(*inputs[:3], dy, inputs[3])
)
