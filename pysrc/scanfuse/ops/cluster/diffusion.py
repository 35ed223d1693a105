"""The registered op under `cluster_diffuse`, and its gradient. Scores are planes: (batch, heads·K,
H, W), or with indices (batch, heads, H, W)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.checks import check, check_map
from scanfuse.dispatch.layout import new_map, pixels
from scanfuse.dispatch.registry import Gradients, Route, register


def check_weights(weights: Tensor) -> int:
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


def _check(weights: Tensor, scores: Tensor, indices: Tensor | None) -> int:
    fold, (batch, heads, _, centroids, _) = check_weights(weights), weights.shape
    check_map("scores", scores)
    shape = batch, heads * centroids if indices is None else heads, *scores.shape[2:]
    check("scores", scores, shape, like=weights, dtypes=(torch.float32,))
    check("indices", indices, shape, like=weights, dtypes=(torch.int32,), optional=True)
    return fold


@register(Kernels.cluster_diffuse, lambda weights, scores: scores.numel() * weights.shape[4])
def cluster_diffuse(
    kernels: Kernels, weights: Tensor, scores: Tensor, indices: Tensor | None, dtype: torch.dtype
) -> Iterator[Tensor]:
    fold = _check(weights, scores, indices)
    y = new_map(scores, weights.shape[4], dtype)
    check("dtype", y, y.shape, like=weights)
    yield y
    kernels.cluster_diffuse(pixels(y), weights.transpose(1, 2), scores, indices, fold)


@cluster_diffuse.backward(Kernels.cluster_diffuse_backward)
def _cluster_diffuse_backward(
    kernels: Kernels, weights: Tensor, scores: Tensor, indices: Tensor | None, dy: Tensor
) -> Iterator[Gradients]:
    fold = _check(weights, scores, indices)
    batch, heads, count, centroids, channels = weights.shape
    check("dy", dy, (batch, channels, *scores.shape[2:]), like=weights)
    sums = scores.new_empty(batch, count, heads, centroids, channels)
    dscores = scores.new_empty(scores.shape)
    yield sums.transpose(1, 2), dscores
    inputs = weights.transpose(1, 2), scores, indices, pixels(dy), fold
    kernels.cluster_diffuse_backward(sums, dscores, *inputs)


@cluster_diffuse.gradient()
def _gradient(
    route: Route, weights: Tensor, scores: Tensor, indices: Tensor | None, dy: Tensor
) -> Gradients:
    return _cluster_diffuse_backward(route, weights, scores, indices, dy)
