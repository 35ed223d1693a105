"""The registered ops under clustering: the products of a map, the centroids and their scores.

`gather`, `spread` and `dots` are the three partial derivatives of one sum,
`Σ score[p, k] · matrix[k] · x[p]`, so each one's gradients are the other two. `match` is `dots`
divided by the length of the pixel's key. Shapes are those of the kernels.
"""

import math
from typing import Any

import torch
from torch import Tensor

from scanfuse.ops.checks import check, check_map, check_positive
from scanfuse.ops.conv import pointwise, weight_gradients
from scanfuse.ops.layout import new_map, pixel_count, pixels
from scanfuse.ops.registry import register, register_gradient
from scanfuse.reference.cluster import NORM_FLOOR

_FLOAT = (torch.float32,)


def _check_matrices(name: str, matrices: Any, like: Tensor, channels: int | str, fold: int) -> int:
    check_positive("fold", fold)
    check(name, matrices, (like.shape[0], fold * fold, "heads·K", channels), like=like)
    check_positive(f"the number of centroids in {name}", matrices.shape[2])
    check_positive(f"the number of channels in {name}", matrices.shape[3])
    return matrices.shape[2]


def _check_heads(heads: int, count: int, what: str) -> None:
    check_positive("heads", heads)
    if count % heads:
        raise ValueError(f"heads must divide the {count} {what}, got {heads}")


def _check_indices(indices: Any, like: Tensor, rows: int) -> int:
    """Returns the number of planes of scores."""
    if indices is None:
        return rows
    shape = like.shape[0], "heads", like.shape[2], like.shape[3]
    check("indices", indices, shape, like=like, dtypes=(torch.int32,))
    _check_heads(indices.shape[1], rows, "centroids")
    return indices.shape[1]


def _check_scores(scores: Any, indices: Any, like: Tensor, rows: int) -> None:
    shape = like.shape[0], _check_indices(indices, like, rows), like.shape[2], like.shape[3]
    check("scores", scores, shape, like=like, dtypes=_FLOAT)


def _new_planes(x: Tensor, count: int, dtype: torch.dtype = torch.float32) -> Tensor:
    return x.new_empty(x.shape[0], count, x.shape[2], x.shape[3], dtype=dtype)


@register(
    "cluster",
    "(Tensor x, Tensor scores, Tensor? indices, int rows, int fold,"
    " str backend) -> (Tensor, Tensor)",
    lambda x, scores, *_: math.prod(scores) * x[1],
)
def cluster_gather(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, scores, indices, rows, fold, kernels, launch = arguments
    check_map("x", x)
    check_positive("rows", rows)
    check_positive("fold", fold)
    _check_scores(scores, indices, x, rows)
    totals = scores.new_empty(x.shape[0], fold * fold, rows)
    sums = scores.new_empty(*totals.shape, x.shape[1])
    if launch and x.shape[0] > 0:
        kernels.cluster_gather(sums, totals, pixels(x), scores, indices, fold)
    return sums, totals


@register(
    "cluster",
    "(Tensor weights, Tensor scores, Tensor? indices, int fold, str backend) -> Tensor",
    lambda weights, scores, *_: math.prod(scores) * weights[3],
)
def cluster_spread(*arguments: Any) -> Tensor:
    weights, scores, indices, fold, kernels, launch = arguments
    check_map("scores", scores)
    _check_scores(scores, indices, scores, _check_matrices("weights", weights, scores, "C", fold))
    out = new_map(scores, weights.shape[3], weights.dtype)
    if launch and out.shape[0] > 0:
        kernels.cluster_spread(pixels(out), weights, scores, indices, fold)
    return out


def _check_probes(x: Any, probes: Any, bias: Any, fold: int) -> int:
    check_map("x", x)
    rows = _check_matrices("probes", probes, x, x.shape[1], fold)
    check("probe_bias", bias, probes.shape[:3], like=x, dtypes=_FLOAT, optional=True)
    return rows


@register(
    "cluster",
    "(Tensor x, Tensor probes, Tensor? probe_bias, Tensor? indices, int fold,"
    " str backend) -> Tensor",
    lambda x, probes, _, indices, *__: (
        math.prod(x) * (probes[2] if indices is None else indices[1])
    ),
)
def cluster_dots(*arguments: Any) -> Tensor:
    x, probes, bias, indices, fold, kernels, launch = arguments
    dots = _new_planes(x, _check_indices(indices, x, _check_probes(x, probes, bias, fold)))
    if launch and x.shape[0] > 0:
        kernels.cluster_match(dots, indices, None, pixels(x), probes, bias, None, None, None, fold)
    return dots


@register(
    "cluster",
    "(Tensor x, Tensor probes, Tensor? probe_bias, Tensor? key_weight, Tensor? key_bias,"
    " Tensor? signs, int heads, int fold, str backend) -> (Tensor, Tensor, Tensor)",
    lambda x, probes, _, key, *__: pixel_count(x) * x[1] * (probes[2] + (key[0] if key else 0)),
)
def cluster_match(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Cosines, indices and norms. Without `signs`, every cosine and no indices."""
    x, probes, bias, key_weight, key_bias, signs, heads, fold, kernels, launch = arguments
    rows = _check_probes(x, probes, bias, fold)
    check("key_weight", key_weight, ("heads·d", x.shape[1]), like=x, optional=key_bias is None)
    keys = x.shape[1] if key_weight is None else key_weight.shape[0]
    check_positive("the first axis of key_weight", keys)
    check("key_bias", key_bias, (keys,), like=x, optional=True)
    check("signs", signs, (fold * fold,), (1,), like=x, dtypes=_FLOAT, optional=True)
    _check_heads(heads, rows, "centroids")
    _check_heads(heads, keys, "channels of the key")
    hard = signs is not None
    cosines, norms = _new_planes(x, heads if hard else rows), _new_planes(x, heads)
    indices = _new_planes(x, heads if hard else 0, torch.int32)
    if launch and x.shape[0] > 0:
        outputs = cosines, indices if hard else None, norms
        kernels.cluster_match(*outputs, pixels(x), probes, bias, key_weight, key_bias, signs, fold)
    return cosines, indices, norms


def _gather_gradient(inputs: Any, _: Any, dsums: Any, dtotals: Any) -> list[Tensor | None]:
    x, scores, indices, _, fold, backend = inputs
    if dsums is None:
        dsums = dtotals.new_zeros(*dtotals.shape, x.shape[1])
    return [
        cluster_spread(dsums, scores, indices, fold, backend),
        cluster_dots(x, dsums, dtotals, indices, fold, backend),
    ]


def _spread_gradient(inputs: Any, _: Any, dy: Any) -> list[Tensor | None]:
    weights, scores, indices, fold, backend = inputs
    return [
        cluster_gather(dy, scores, indices, weights.shape[2], fold, backend)[0],
        cluster_dots(dy, weights, None, indices, fold, backend),
    ]


def _dots_gradient(inputs: Any, _: Any, ddots: Any) -> list[Any]:
    x, probes, bias, indices, fold, backend = inputs
    dprobes, dbias = cluster_gather(x, ddots, indices, probes.shape[2], fold, backend)
    dx = cluster_spread(probes, ddots, indices, fold, backend)
    return [dx, dprobes, None if bias is None else dbias]


def _match_gradient(inputs: Any, kept: Any, dcosines: Any, _: Any, dnorms: Any) -> list[Any]:
    x, probes, bias, key_weight, key_bias, signs, heads, fold, backend = inputs
    cosines, indices, norms = kept

    def by_head(planes: Tensor) -> Tensor:
        return planes.unflatten(1, (heads, planes.shape[1] // heads))

    dx, dprobes, dlength = None, [None, None], dnorms
    if dcosines is not None:
        ddots = by_head(dcosines) / norms[:, :, None]
        dots_inputs = x, probes, bias, None if signs is None else indices, fold, backend
        dx, *dprobes = _dots_gradient(dots_inputs, None, ddots.flatten(1, 2))
        dlength = (0 if dnorms is None else dnorms) - (ddots * by_head(cosines)).sum(2)
    along = torch.where(norms > NORM_FLOOR, dlength / norms, 0).movedim(1, -1)[..., None]
    key = x if key_weight is None else pointwise(x, key_weight, key_bias, prefer=backend)
    dkey = pixels(key).unflatten(3, (heads, key.shape[1] // heads)) * along
    dkey = dkey.flatten(3).movedim(-1, 1)
    if key_weight is None:
        return [dkey if dx is None else dx + dkey, *dprobes]
    dx = pointwise(dkey, key_weight.T, residual=dx, prefer=backend)
    return [dx, *dprobes, *weight_gradients(dkey, x, key_weight, key_bias, backend)]


register_gradient(cluster_gather, _gather_gradient)
register_gradient(cluster_spread, _spread_gradient)
register_gradient(cluster_dots, _dots_gradient)
register_gradient(cluster_match, _match_gradient, keep=lambda _, output: output)
