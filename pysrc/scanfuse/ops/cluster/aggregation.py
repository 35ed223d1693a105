"""The registered op under `cluster_aggregate`, and its gradient. `algebra` does the work."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.checks import ALL_DTYPES, check, check_map, check_matrix, check_positive
from scanfuse.dispatch.layout import new_map, pixel_count, pixels
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.ops.cluster.algebra import Clustering, Inputs, Kept, split_last

type Kind = tuple[tuple[int, ...], torch.dtype]


class Result(NamedTuple):
    centroids: Tensor
    kept: Kept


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


def check_inputs(given: Inputs) -> tuple[int, int]:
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


def _kept_types(given: Inputs) -> list[Kind]:
    (batch, channels, *sides), heads, count = given.x.shape, given.heads, given.rows * given.columns
    scores, soft = heads * count if given.soft else heads, given.soft

    def planes(number: int, dtype: torch.dtype = torch.float32) -> Kind:
        return (batch, number, *sides), dtype

    chosen = planes(scores if soft else 0), planes(0 if soft else heads, torch.int32)
    points = [((batch, given.fold**2, n * count, channels + 1), torch.float32) for n in (1, heads)]
    return [planes(scores), *chosen, planes(scores), planes(heads), *points]


def _centroids_shape(given: Inputs, depth: int) -> tuple[int, ...]:
    return given.x.shape[0], given.heads, given.fold**2, given.rows * given.columns, depth


def _multiply_adds(given: Inputs) -> int:
    rows, keys = (
        given.heads * given.rows * given.columns,
        0 if given.key is None else len(given.key),
    )
    return (
        pixel_count(given.x)
        * given.x.shape[1]
        * (keys + rows + (rows if given.soft else given.heads))
    )


@register(Kernels.cluster_match, _multiply_adds)
def cluster_aggregate(kernels: Kernels, given: Inputs) -> Iterator[Result]:
    centroids = given.x.new_empty(_centroids_shape(given, check_inputs(given)[1]))
    kept = Kept._make(
        [given.x.new_empty(shape, dtype=dtype) for shape, dtype in _kept_types(given)]
    )
    yield Result(centroids, kept)
    Clustering(given, kept, kernels).forward(centroids)


@cluster_aggregate.backward(Kernels.cluster_keys_backward)
def _cluster_aggregate_backward(
    kernels: Kernels, given: Inputs, kept: Kept, dcentroids: Tensor, dscores: Tensor | None
) -> Iterator[Gradients]:
    x, depths = given.x, check_inputs(given)
    for name, tensor, (shape, dtype) in zip(kept._fields, kept, _kept_types(given), strict=True):
        check(name, tensor, shape, like=x, dtypes=(dtype,))
    check("dcentroids", dcentroids, _centroids_shape(given, depths[1]), like=x)
    check("dscores", dscores, kept.gates.shape, like=x, dtypes=(torch.float32,), optional=True)
    parameters = given.alpha, given.beta, given.key, given.key_bias, given.value, given.value_bias
    dx, grads = (
        new_map(x, x.shape[1]),
        [t if t is None else t.new_empty(t.shape) for t in parameters],
    )
    yield dx, *grads
    total = dx if dx.dtype == torch.float32 else new_map(x, x.shape[1], torch.float32)
    clustering = Clustering(given, Kept._make([t.contiguous() for t in kept]), kernels)
    dalpha, dbeta, dkey, dvalue = clustering.backward(pixels(total), dcentroids, dscores)
    for grad, found in zip(
        grads, (dalpha, dbeta, *split_last(dkey), *split_last(dvalue)), strict=True
    ):
        if grad is not None:
            grad.view(found.shape).copy_(found)
    dx.copy_(total)


@cluster_aggregate.gradient()
def _gradient(
    route: Route, given: Inputs, kept: Kept, dcentroids: Tensor | None, dkept: Kept
) -> Gradients:
    if dcentroids is None:
        dcentroids = given.x.new_zeros(_centroids_shape(given, check_inputs(given)[1]))
    dscores = dkept.shares if given.soft else dkept.gates
    return _cluster_aggregate_backward(route, given, kept, dcentroids, dscores)
