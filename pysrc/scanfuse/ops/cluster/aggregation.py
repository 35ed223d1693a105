"""The registered op under `cluster_aggregate`, and its gradient. The algebra is in clustering."""

from typing import Any

import torch
from torch import Tensor

from scanfuse.dispatch.checks import ALL_DTYPES, check, check_map, check_matrix, check_positive
from scanfuse.dispatch.layout import new_map, pixel_count, pixels
from scanfuse.dispatch.registry import register, register_gradient
from scanfuse.ops.cluster.algebra import Clustering, Inputs, Kept, split_last

_INPUTS = (
    "Tensor x, Tensor alpha, Tensor beta, Tensor? key, Tensor? key_bias, Tensor? value,"
    " Tensor? value_bias, Tensor? anchors, int heads, int fold, int rows, int columns, bool soft"
)
_INPUT_COUNT = len(Inputs._fields)
_KEPT = ", ".join(f"Tensor {name}" for name in Kept._fields)


def _check_projection(name: str, weight: Any, bias: Any, x: Tensor, heads: int) -> int:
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


def _kept_types(given: Inputs) -> list[tuple[tuple[int, ...], torch.dtype]]:
    (batch, channels, *sides), heads, count = given.x.shape, given.heads, given.rows * given.columns
    scores, soft = heads * count if given.soft else heads, given.soft

    def planes(number: int, dtype: torch.dtype = torch.float32) -> Any:
        return (batch, number, *sides), dtype

    chosen = planes(scores if soft else 0), planes(0 if soft else heads, torch.int32)
    points = [((batch, given.fold**2, n * count, channels + 1), torch.float32) for n in (1, heads)]
    return [planes(scores), *chosen, planes(scores), planes(heads), *points]


def _centroids_shape(given: Inputs, depth: int) -> tuple[int, ...]:
    return given.x.shape[0], given.heads, given.fold**2, given.rows * given.columns, depth


def _multiply_adds(*shapes: Any) -> int:
    given, (x, _, _, key) = Inputs._make(shapes[:_INPUT_COUNT]), shapes[:4]
    rows = given.heads * given.rows * given.columns
    per_channel = (key[0] if key else 0) + rows + (rows if given.soft else given.heads)
    return pixel_count(x) * x[1] * per_channel


@register("cluster", f"({_INPUTS}, str backend) -> (Tensor centroids, {_KEPT})", _multiply_adds)
def cluster_aggregate(*arguments: Any) -> tuple[Tensor, ...]:
    given, (kernels, launch) = Inputs._make(arguments[:-2]), arguments[-2:]
    centroids = given.x.new_empty(_centroids_shape(given, check_inputs(given)[1]))
    kept = Kept._make(
        [given.x.new_empty(shape, dtype=dtype) for shape, dtype in _kept_types(given)]
    )
    if launch and given.x.shape[0] > 0:
        Clustering(given, kept, kernels).forward(centroids)
    return centroids, *kept


@register(
    "cluster",
    f"({_INPUTS}, {_KEPT}, Tensor dcentroids, Tensor? dscores, str backend) -> Tensor[]",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _cluster_aggregate_backward(*arguments: Any) -> list[Tensor]:
    """The gradients of x, alpha and beta; and of the key and the value, each with its bias."""
    given, kept = Inputs._make(arguments[:_INPUT_COUNT]), Kept._make(arguments[_INPUT_COUNT:-4])
    x, depths, (dcentroids, dscores, kernels, launch) = given.x, check_inputs(given), arguments[-4:]
    for name, tensor, (shape, dtype) in zip(kept._fields, kept, _kept_types(given), strict=True):
        check(name, tensor, shape, like=x, dtypes=(dtype,))
    check("dcentroids", dcentroids, _centroids_shape(given, depths[1]), like=x)
    check("dscores", dscores, kept.gates.shape, like=x, dtypes=(torch.float32,), optional=True)
    dx = new_map(x, x.shape[1], torch.float32)
    shapes = (
        given.alpha.shape,
        given.beta.shape,
        *[(given.heads * d, x.shape[1] + 1) for d in depths],
    )
    if not launch or x.shape[0] == 0:
        return [dx.to(x.dtype), *[dx.new_zeros(shape) for shape in shapes]]
    clustering = Clustering(given, Kept._make([t.contiguous() for t in kept]), kernels)
    grads = clustering.backward(pixels(dx), dcentroids, dscores)
    return [dx.to(x.dtype), *[grad.view(shape) for grad, shape in zip(grads, shapes, strict=True)]]


def _gradient(inputs: Any, kept: Any, dcentroids: Any, dgates: Any, dshares: Any, *_: Any) -> Any:
    given = Inputs._make(inputs[:-1])
    if dcentroids is None:
        dcentroids = given.x.new_zeros(_centroids_shape(given, check_inputs(given)[1]))
    incoming = dcentroids, dshares if given.soft else dgates
    *grads, dkey, dvalue = _cluster_aggregate_backward(*given, *kept, *incoming, inputs[-1])
    for grad, tensor in zip((*split_last(dkey), *split_last(dvalue)), inputs[3:7], strict=True):
        grads.append(None if tensor is None else grad.view_as(tensor))
    return grads


register_gradient(cluster_aggregate, _gradient, keep=lambda _, output: output[1:])
