"""Cluster aggregation and score diffusion.

Keys and values are linear in x, so the fused path applies them to the few centroids: it pools and
aggregates x itself. The key survives per pixel only inside a kernel, for its length.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse import backends
from scanfuse.ops import regions
from scanfuse.ops.checks import (
    ALL_DTYPES,
    as_affine,
    as_matrix,
    check,
    check_choice,
    check_map,
    check_pair,
    check_positive,
)
from scanfuse.ops.cluster_products import (
    cluster_dots,
    cluster_gather,
    cluster_match,
    cluster_spread,
)
from scanfuse.ops.precision import in_full_precision
from scanfuse.ops.soft_scores import soft_scores
from scanfuse.reference import cluster as reference
from scanfuse.reference.conv import conv1x1

ASSIGNMENTS = ("hard", "soft")


class Assignment(NamedTuple):
    """How much of each centroid of its region each pixel takes.

    Hard: `scores` (batch, heads, H, W) for the centroid in `indices`, int32 of the same shape.
    Soft: `scores` (batch, heads, K, H, W), which sum to 1 over K, and no indices.
    """

    scores: Tensor
    indices: Tensor | None = None


def _head_matrices(weight: Tensor | None, x: Tensor, heads: int) -> Tensor:
    """(heads, d, C)"""
    if weight is None:
        weight = torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    return weight.unflatten(0, (heads, -1))


def _project(points: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
    """(heads, batch, regions, K, C) to (heads, batch, regions, K, d)."""
    rows = points.flatten(1, 3).expand(len(matrices), -1, -1)
    if bias is None:
        return torch.bmm(rows, matrices.mT).unflatten(1, points.shape[1:4])
    return torch.baddbmm(bias.view(len(matrices), 1, -1), rows, matrices.mT).unflatten(
        1, points.shape[1:4]
    )


def _for_kernels(probes: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """(heads, batch, regions, K, C or 1) to (batch, regions, heads·K, C or nothing)."""
    rows = probes.movedim(0, 2).flatten(2, 3)
    return rows, None if bias is None else bias.movedim(0, 2).flatten(2)


def _gather(
    x: Tensor, scores: Tensor, indices: Any, heads: int, count: int, *settings: Any
) -> tuple[Tensor, Tensor]:
    """(heads, batch, regions, count, C or 1)"""
    sums, totals = cluster_gather(x, scores, indices, heads * count, *settings)
    return sums.unflatten(2, (heads, count)).movedim(2, 0), totals.unflatten(
        2, (heads, count, 1)
    ).movedim(2, 0)


def _soft(
    x: Tensor,
    alpha: Tensor,
    beta: Tensor,
    probes: Tensor,
    bias: Any,
    key: Any,
    fold: int,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """A cosine's sum over a region is one product with the sum of x / |key|. Its quotient then
    folds into the probes."""
    heads, count = probes.shape[0], probes.shape[3]
    any_probe = _for_kernels(probes[:, :, :, :1].detach(), None)
    inverse = cluster_match(x, *any_probe, *key, None, heads, fold, backend)[2].reciprocal()
    units, weights = _gather(x, inverse, None, heads, 1, fold, backend)
    total = (probes * units).sum(4, keepdim=True) + (0 if bias is None else bias * weights)
    floor = reference.MEAN_COSINE_FLOOR * regions.sizes(x, fold).clamp(min=1)[:, None, None]
    scale = alpha[:, None, None] / torch.where(
        total >= 0, total.maximum(floor), total.minimum(-floor)
    )
    dots = cluster_dots(
        x,
        *_for_kernels(probes * scale, None if bias is None else bias * scale),
        None,
        fold,
        backend,
    )
    gates, shares = soft_scores(
        dots.flatten(2).unflatten(1, (heads, count)), inverse.flatten(2)[:, :, None], beta, backend
    )
    return gates.view_as(dots), shares.unflatten(3, x.shape[2:])


def _fused_aggregate(x: Tensor, alpha: Tensor, beta: Tensor, *arguments: Any) -> Any:
    key, key_bias, value, value_bias, anchors, heads, fold, grid, soft, backend = arguments
    x, alpha, beta = (
        x.contiguous(memory_format=torch.channels_last),
        alpha.flatten(),
        beta.flatten(),
    )
    cramped = (
        torch.compiler.is_compiling() or x.shape[2] < fold * grid[0] or x.shape[3] < fold * grid[1]
    )
    if anchors is None:
        means = regions.pooled_means(x, fold, grid[0], grid[1], backend)[None]
    else:
        means = regions.sampled_means(x, fold, anchors)[None]

    keys = _head_matrices(key, x, heads)
    directions = F.normalize(_project(means, keys, key_bias), dim=-1, eps=reference.NORM_FLOOR)
    probes = _project(directions, keys.mT, None)
    bias = None if key_bias is None else _project(directions, key_bias.view(heads, 1, -1), None)
    if soft:
        (gates, scores), indices = (
            _soft(x, alpha, beta, probes, bias, (key, key_bias), fold, backend),
            None,
        )
    else:
        if (
            cramped or anchors is not None
        ):  # a product may round equal rows apart, and break their tie
            twins = regions.first_twins(x, fold, grid, anchors)
            probes, bias = twins @ probes, None if bias is None else twins @ bias
        settings = key, key_bias, alpha.detach().sign(), heads, fold, backend
        cosines, indices, _ = cluster_match(x, *_for_kernels(probes, bias), *settings)
        gates = scores = torch.sigmoid(
            torch.addcmul(beta, regions.by_pixel(alpha, cosines, fold), cosines)
        )

    sums, totals = _gather(x, gates, indices, heads, grid[0] * grid[1], fold, backend)
    centroids = _project((means + sums) / (1 + totals), _head_matrices(value, x, heads), value_bias)
    if cramped:
        centroids = centroids * (regions.sizes(x, fold) > 0)[:, None, None]
    return centroids.transpose(0, 1), scores, indices


def _check_projection(name: str, pair: Any, x: Tensor, heads: int) -> tuple[Any, Any]:
    weight, bias = as_affine(name, pair)
    channels = x.shape[1]
    if weight is not None:
        weight = as_matrix(f"{name}'s weight", weight, "heads·d", channels, x)
        channels = weight.shape[0]
        check(f"{name}'s bias", bias, (channels,), like=x, optional=True)
    if channels % heads:
        raise ValueError(f"heads must divide the {channels} channels of the {name}, got {heads}")
    return weight, bias


def _as_tensor(value: Any, x: Tensor) -> Any:
    if not isinstance(value, int | float):
        return value
    return x.new_full((), value, dtype=torch.promote_types(x.dtype, torch.float32))


def cluster_aggregate(
    x: Tensor,
    alpha: Tensor | float,
    beta: Tensor | float,
    *,
    key: tuple[Tensor, Tensor | None] | None = None,
    value: tuple[Tensor, Tensor | None] | None = None,
    heads: int = 1,
    fold: int = 1,
    centroids: tuple[int, int] = (2, 2),
    assignment: str = "hard",
    anchors: Tensor | None = None,
    backend: str | None = None,
) -> tuple[Tensor, Assignment]:
    """Sums up each of a map's fold × fold regions in K centroids per head.

    A pixel's score for centroid k is `sigmoid(alpha · cos(key, anchor's key) + beta)`, and the
    centroid is `(anchor's value + Σ score · value) / (1 + Σ score)`. In hard mode a pixel keeps
    only its largest score. In soft mode each cosine is first divided by its sum over the region.

    Args:
        x: (batch, C, H, W).
        alpha: one number, or one per region, (fold²,).
        beta: one number.
        key: the (weight, bias) of a 1×1 convolution from C to heads·d. None splits x itself.
        value: the same, with a d of its own.
        centroids: the grid of anchors in a region; K is its product.
        assignment: "hard" or "soft".
        anchors: (K, 2) positions, as (row, column) fractions of a region. An anchor is then the
            mean of the 3×3 pixels there. If None, anchors are the region's adaptive average pool.
        backend: "reference", "cpu", "triton" or "cuda"; the best for the device if None.

    Returns:
        The centroids (batch, heads, fold², K, d) in x's dtype, zero for a region with no pixels;
        and the assignment, whose scores are float32.
    """
    check_map("x", x)
    check_positive("heads", heads)
    check_positive("fold", fold)
    check_pair("centroids", centroids)
    check_choice("assignment", assignment, ASSIGNMENTS)
    alpha, beta = _as_tensor(alpha, x), _as_tensor(beta, x)
    check("alpha", alpha, (), (1,), (fold * fold,), like=x)
    check("beta", beta, (), (1,), like=x)
    shape = centroids[0] * centroids[1], 2
    check("anchors", anchors, shape, like=x, dtypes=ALL_DTYPES, optional=True)
    keys, values = (_check_projection(*p, x, heads) for p in (("key", key), ("value", value)))
    arguments = (
        x,
        alpha,
        beta,
        *keys,
        *values,
        anchors,
        heads,
        fold,
        centroids,
        assignment == "soft",
    )
    backend = backends.choose("cluster", x, backend)
    if backend == backends.REFERENCE:
        result, scores, indices = in_full_precision(reference.cluster_aggregate, *arguments)
    else:
        result, scores, indices = in_full_precision(_fused_aggregate, *arguments, backend)
    return result.to(x.dtype), Assignment(scores, indices)


def cluster_diffuse(
    weights: Tensor, assignment: Assignment, *, backend: str | None = None
) -> Tensor:
    """Gives each pixel `Σ score · weight` over the heads and its region's centroids.

    Args:
        weights: (batch, heads, fold², K, C). As heads are summed, a projection that would follow
            them can be applied to the weights instead.
        assignment: from `cluster_aggregate`. An index outside [0, K) gives its pixel nothing.
        backend: "reference", "cpu", "triton" or "cuda"; the best for the device if None.

    Returns:
        (batch, C, H, W), in the weights' dtype.
    """
    check("weights", weights, ("batch", "heads", "fold²", "K", "C"))
    if not isinstance(assignment, tuple) or len(assignment) != 2:
        raise TypeError(f"assignment must be an Assignment, got {type(assignment).__name__}")
    (batch, heads, count, centroids, channels), (scores, indices) = weights.shape, assignment
    fold = 1
    while fold * fold < count:
        fold += 1
    if fold * fold != count or heads * centroids * channels == 0:
        raise ValueError(
            "weights must have a square number of regions, and some heads, centroids and channels,"
            f" got {tuple(weights.shape)}"
        )
    shape = (batch, heads, centroids, "H", "W") if indices is None else (batch, heads, "H", "W")
    check("assignment's scores", scores, shape, like=weights, dtypes=ALL_DTYPES)
    integers = torch.int32, torch.int64
    check(
        "assignment's indices", indices, scores.shape, like=weights, dtypes=integers, optional=True
    )
    backend = backends.choose("cluster", weights, backend)
    if backend == backends.REFERENCE:
        result = in_full_precision(reference.cluster_diffuse, weights, scores, indices, fold)
        return result.to(weights.dtype)
    if indices is not None and indices.dtype == torch.int64:
        indices = indices.clamp(-1, centroids).int()
    planes = scores.flatten(1, 2) if indices is None else scores
    matrices = weights.transpose(1, 2).flatten(2, 3)
    return cluster_spread(matrices, planes.float(), indices, fold, backend)


def diffuse_and_project(weights: Tensor, assignment: Assignment, projection: Tensor) -> Tensor:
    """Diffuses each head by itself, and takes the joined heads through a 1×1 convolution."""
    batch, heads, *_, depth = weights.shape
    if not backends.wants_reference(weights):
        by_head = projection.flatten(1).unflatten(1, (heads, depth))
        fold = functools.partial(torch.einsum, "berkd,ced->berkc")
        return cluster_diffuse(in_full_precision(fold, weights, by_head), assignment)
    apart: Any = [t if t is None else t.flatten(0, 1)[:, None] for t in (weights, *assignment)]
    joined = cluster_diffuse(apart[0], Assignment(*apart[1:])).unflatten(0, (batch, heads))
    return in_full_precision(conv1x1, joined.flatten(1, 2), projection)
