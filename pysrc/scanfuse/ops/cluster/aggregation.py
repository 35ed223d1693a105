"""The registered op under `cluster_aggregate`, and its gradient."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from scanfuse.backends.signatures import ClusterGradients, Clustering, Clusters, Kernels
from scanfuse.dispatch.checks import ALL_DTYPES, check, check_map, check_matrix, check_positive
from scanfuse.dispatch.layout import matrix, new_map, pixel_count, pixels
from scanfuse.dispatch.registry import Gradients, Route, register

type Kind = tuple[tuple[int, ...], torch.dtype]


class Result(NamedTuple):
    centroids: Tensor
    kept: Clusters


def _check_projection(
    name: str, weight: Tensor | None, bias: Tensor | None, x: Tensor, heads: int
) -> int:
    channels = x.shape[1]
    if weight is not None or bias is not None:
        channels = check_matrix(f"{name}'s weight", weight, "heads·d", channels, x)
        check(f"{name}'s bias", bias, (channels,), like=x, optional=True)
    if channels % heads:
        raise ValueError(f"heads must divide the {channels} channels of the {name}, got {heads}")
    return channels // heads


def check_inputs(given: Clustering) -> tuple[int, int]:
    """Returns the depths of a head's key and value."""
    x, heads = given.x, given.heads
    check_map("x", x)
    check_positive("rows", given.rows)
    check_positive("columns", given.columns)
    check_positive("heads", heads)
    check_positive("fold", given.fold)
    check("alpha", given.alpha, (1,), (), (given.fold**2,), like=x)
    check("beta", given.beta, (1,), (), like=x)
    shape = given.rows * given.columns, 2
    check("anchors", given.anchors, shape, like=x, dtypes=ALL_DTYPES, optional=True)
    keys = _check_projection("key", given.key, given.key_bias, x, heads)
    return keys, _check_projection("value", given.value, given.value_bias, x, heads)


def _kept_types(given: Clustering, depth: int) -> list[Kind]:
    (batch, channels, *sides), heads, count = given.x.shape, given.heads, given.rows * given.columns
    scores, soft, regions = heads * count if given.soft else heads, given.soft, given.fold**2

    def planes(number: int, dtype: torch.dtype = torch.float32) -> Kind:
        return (batch, number, *sides), dtype

    chosen = planes(scores if soft else 0), planes(0 if soft else heads, torch.int32)
    means, rows = ((batch, regions, n * count, channels + 1) for n in (1, heads))
    keys, mean_cosines = (heads, batch * regions * count, depth), (batch, regions, scores * soft)
    small = [(shape, torch.float32) for shape in (means, keys, rows, mean_cosines, rows)]
    return [planes(scores), *chosen, planes(scores), planes(heads), *small]


def _kernel_view(given: Clustering) -> Clustering:
    return given._replace(x=pixels(given.x), key=matrix(given.key), value=matrix(given.value))


def _centroids_shape(given: Clustering, depth: int) -> tuple[int, ...]:
    return given.x.shape[0], given.heads, given.fold**2, given.rows * given.columns, depth


def _multiply_adds(given: Clustering) -> int:
    rows = given.heads * given.rows * given.columns
    keys = 0 if given.key is None else len(given.key)
    return (
        pixel_count(given.x)
        * given.x.shape[1]
        * (keys + rows + (rows if given.soft else given.heads))
    )


@register(Kernels.cluster_assign, _multiply_adds)
def cluster_aggregate(kernels: Kernels, given: Clustering) -> Iterator[Result]:
    x, (keys, values) = given.x, check_inputs(given)
    centroids = x.new_empty(_centroids_shape(given, values))
    kept = Clusters._make([x.new_empty(s, dtype=dtype) for s, dtype in _kept_types(given, keys)])
    yield Result(centroids, kept)
    given = _kernel_view(given)
    kernels.cluster_anchors(kept, given)
    kernels.cluster_assign(kept, given)
    kernels.cluster_centroids(centroids, given, kept)


@cluster_aggregate.backward(Kernels.cluster_assign_backward)
def _cluster_aggregate_backward(
    kernels: Kernels, given: Clustering, kept: Clusters, dcentroids: Tensor, dscores: Tensor | None
) -> Iterator[Gradients]:
    x, (keys, values) = given.x, check_inputs(given)
    kinds = _kept_types(given, keys)
    for name, tensor, (shape, dtype) in zip(kept._fields, kept, kinds, strict=True):
        check(name, tensor, shape, like=x, dtypes=(dtype,))
    check("dcentroids", dcentroids, _centroids_shape(given, values), like=x)
    check("dscores", dscores, kept.gates.shape, like=x, dtypes=(torch.float32,), optional=True)
    projections = given.key, given.key_bias, given.value, given.value_bias
    dx, dscoring = new_map(x, x.shape[1]), [t.new_empty(t.shape) for t in (given.alpha, given.beta)]
    dprojections = [t if t is None else t.new_empty(t.shape) for t in projections]
    yield dx, *dscoring, *dprojections
    given, kept = _kernel_view(given), Clusters._make([t.contiguous() for t in kept])
    joined = [
        None if weight is None else kept.sums.new_empty(given.heads, depth, x.shape[1] + 1)
        for weight, depth in ((given.key, keys), (given.value, values))
    ]
    inner = [t.new_empty(t.shape) for t in (kept.sums, kept.gates, kept.norms, kept.probes)]
    grads = ClusterGradients._make([*dscoring, *joined, *inner])
    kernels.cluster_centroids_backward(grads, given, kept, dcentroids)
    kernels.cluster_assign_backward(grads, given, kept, dscores)
    kernels.cluster_anchors_backward(pixels(dx), grads, given, kept)
    _part(grads.key, *dprojections[:2])
    _part(grads.value, *dprojections[2:])


def _part(joined: Tensor | None, weight: Tensor | None, bias: Tensor | None) -> None:
    if joined is not None:
        for target, found in zip((weight, bias), joined.tensor_split([-1], 2), strict=True):
            if target is not None:
                target.view(found.shape).copy_(found)


@cluster_aggregate.gradient()
def _gradient(
    route: Route, given: Clustering, kept: Clusters, dcentroids: Tensor | None, dkept: Clusters
) -> Gradients:
    if dcentroids is None:
        dcentroids = given.x.new_zeros(_centroids_shape(given, check_inputs(given)[1]))
    dscores = dkept.shares if given.soft else dkept.gates
    return _cluster_aggregate_backward(route, given, kept, dcentroids, dscores)
