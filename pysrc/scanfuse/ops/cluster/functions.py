"""Cluster aggregation and score diffusion."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.composed import regions
from scanfuse.backends.signatures import Clustering
from scanfuse.dispatch.checks import (
    ALL_DTYPES,
    are_tensors,
    as_affine,
    check,
    check_choice,
    check_pair,
    check_positive,
)
from scanfuse.dispatch.precision import as_reference, in_full_precision, is_autocast
from scanfuse.ops.cluster import aggregation, diffusion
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


def _as_tensor(value: Tensor | float, x: Tensor) -> Any:
    if not isinstance(value, int | float) or not isinstance(x, Tensor):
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
    scale_alpha: bool = False,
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
        scale_alpha: multiply alpha by each region's pixel count. Soft scores then keep their
            contrast at any size.
        backend: "reference", "cpu", "triton" or "cuda"; the best for the device if None.

    Returns:
        The centroids (batch, heads, fold², K, d) in x's dtype, zero for a region with no pixels;
        and the assignment, whose scores are float32.
    """
    check_positive("heads", heads)
    check_positive("fold", fold)
    check_pair("centroids", centroids)
    check_choice("assignment", assignment, ASSIGNMENTS)
    projections, soft = (*as_affine("key", key), *as_affine("value", value)), assignment == "soft"
    tensors = x, _as_tensor(alpha, x), _as_tensor(beta, x), *projections, anchors
    given = Clustering(*tensors, heads, fold, *centroids, soft, bool(scale_alpha))
    if not are_tensors(*tensors):
        aggregation.check_inputs(given)
    route = aggregation.cluster_aggregate.choose(x, backend)
    if route.is_reference:
        aggregation.check_inputs(given)
        if scale_alpha:
            given = given._replace(alpha=given.alpha * regions.sizes(x.device, x.shape[2:], fold))
        arguments: Any = *given[: len(tensors)], heads, fold, centroids, soft
        result, *chosen = as_reference(reference.cluster_aggregate, *arguments)
        return result.to(x.dtype), Assignment(*chosen)
    result, kept = aggregation.cluster_aggregate(route, given)
    if soft:
        return result, Assignment(kept.shares.unflatten(1, (heads, centroids[0] * centroids[1])))
    return result, Assignment(kept.gates, kept.indices)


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
    fold = diffusion.check_weights(weights)
    return _diffuse(weights, assignment, fold, weights.dtype, backend)


def _diffuse(
    weights: Tensor, assignment: Assignment, fold: int, dtype: torch.dtype, backend: str | None
) -> Tensor:
    if not isinstance(assignment, tuple) or len(assignment) != 2:
        raise TypeError(f"assignment must be an Assignment, got {type(assignment).__name__}")
    (batch, heads, _, centroids, _), (scores, indices) = weights.shape, assignment
    shape = (batch, heads, centroids, "H", "W") if indices is None else (batch, heads, "H", "W")
    check("assignment's scores", scores, shape, like=weights, dtypes=ALL_DTYPES)
    integers = torch.int32, torch.int64
    check(
        "assignment's indices", indices, scores.shape, like=weights, dtypes=integers, optional=True
    )
    route = diffusion.cluster_diffuse.choose(weights, backend)
    if route.is_reference:
        result = as_reference(reference.cluster_diffuse, weights, scores, indices, fold)
        return result.to(dtype)
    if indices is not None and indices.dtype == torch.int64:
        indices = indices.clamp(-1, centroids).int()
    planes = scores.flatten(1, 2) if indices is None else scores
    return diffusion.cluster_diffuse(route, weights, planes.float(), indices, dtype)


def _project_heads(weights: Tensor, projection: Tensor) -> Tensor:
    batch, heads, count, centroids, depth = weights.shape
    points = weights.transpose(0, 1).reshape(heads, batch * count * centroids, depth)
    projected = torch.bmm(points, projection.reshape(-1, heads, depth).permute(1, 2, 0))
    return projected.unflatten(1, (batch, count, centroids)).transpose(0, 1)


def diffuse_and_project(
    weights: Tensor, assignment: Assignment, projection: Tensor, dtype: torch.dtype
) -> Tensor:
    """Diffuses each head by itself, and takes the joined heads through a 1×1 convolution.

    The map has `dtype`; but under autocast not float16, whose range a scan's result can exceed.
    """
    if not backends.wants_reference(weights):
        dtype = torch.float32 if dtype == torch.float16 and is_autocast(weights) else dtype
        projected = in_full_precision(_project_heads, weights, projection)
        return _diffuse(projected, assignment, diffusion.check_weights(projected), dtype, None)
    apart: Any = [t if t is None else t.flatten(0, 1)[:, None] for t in (weights, *assignment)]
    joined = cluster_diffuse(apart[0], Assignment(*apart[1:])).unflatten(0, weights.shape[:2])
    return as_reference(conv1x1, joined.flatten(1, 2), projection)
