"""The registered op under `cluster_aggregate`, and its gradient.

Keys and values are linear in x, so they are applied to the few centroids: the kernels pool and
gather x itself. The key survives per pixel only inside a kernel, for its length. A point is a row
of C values and a last one that counts its pixels, so a bias is one more column of its weight.

A kernel's matrices are (batch, fold², heads·K, C + 1). Between kernels they are held by head, as
(heads, batch·fold²·K, C + 1).
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels
from scanfuse.ops import regions
from scanfuse.ops.checks import ALL_DTYPES, check, check_map, check_matrix, check_positive
from scanfuse.ops.layout import matrix, new_map, pixel_count, pixels
from scanfuse.ops.registry import register, register_gradient
from scanfuse.reference.cluster import MEAN_COSINE_FLOOR, NORM_FLOOR

_INPUTS = (
    "Tensor x, Tensor alpha, Tensor beta, Tensor? key, Tensor? key_bias, Tensor? value,"
    " Tensor? value_bias, Tensor? anchors, int heads, int fold, int rows, int columns, bool soft"
)


class Inputs(NamedTuple):
    x: Tensor
    alpha: Tensor
    beta: Tensor
    key: Tensor | None
    key_bias: Tensor | None
    value: Tensor | None
    value_bias: Tensor | None
    anchors: Tensor | None
    heads: int
    fold: int
    rows: int  # of the grid of anchors
    columns: int
    soft: bool


class Kept(NamedTuple):
    """What the backward pass needs. Planes are (batch, heads or heads·K, H, W)."""

    gates: Tensor
    shares: Tensor  # the softmax, in soft mode
    indices: Tensor  # in hard mode
    cosines: Tensor
    norms: Tensor
    means: Tensor  # the anchors' points
    sums: Tensor  # the centroids' points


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
    planes = (heads * count, heads * count, 0) if given.soft else (heads, 0, heads)
    shapes = [(batch, n, *sides) for n in (*planes, planes[0], heads)]
    shapes += [(batch, given.fold**2, n, channels + 1) for n in (count, heads * count)]
    return [(shape, torch.int32 if i == 2 else torch.float32) for i, shape in enumerate(shapes)]


def _parts(points: Tensor) -> tuple[Tensor, Tensor]:
    return points.narrow(-1, 0, points.shape[-1] - 1), points.select(-1, -1)


class _Clustering:
    """The steps that both passes take."""

    def __init__(self, given: Inputs, kept: Kept, kernels: Kernels) -> None:
        self.given, self.kept, self.kernels, self.x = given, kept, kernels, pixels(given.x)
        self.layout = given.x.device, given.x.shape[2:], given.fold
        self.regions: regions.Regions = regions.regions(*self.layout)
        if given.anchors is None:
            self.boxes = regions.pooled_spans(*self.layout, given.rows, given.columns)
        else:
            self.boxes = regions.sampled_spans(*self.layout[1:], given.anchors)
        self.indices = None if given.soft else kept.indices
        self.key = self._joined(given.key, given.key_bias)
        self.value = self._joined(given.value, given.value_bias)
        self.alpha = given.alpha.float().view(1, -1, 1, 1)

    def _joined(self, weight: Any, bias: Any) -> Tensor:
        """(heads, d, C + 1)"""
        x = self.given.x
        if weight is None:
            joined = torch.eye(x.shape[1], x.shape[1] + 1, dtype=torch.float32, device=x.device)
        else:
            last = weight.new_zeros(weight.shape[0], 1) if bias is None else bias.unsqueeze(1)
            joined = torch.cat([matrix(weight), last], 1).float()
        return joined.view(self.given.heads, -1, x.shape[1] + 1)

    def by_head(self, matrices: Tensor) -> Tensor:
        heads, (batch, count, _, width) = self.given.heads, matrices.shape
        return matrices.view(batch * count, heads, -1).transpose(0, 1).reshape(heads, -1, width)

    def by_region(self, points: Tensor) -> Tensor:
        batch, count, *_ = shape = self.kept.sums.shape
        return points.view(self.given.heads, batch * count, -1).transpose(0, 1).reshape(shape)

    def anchors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Their points, their keys' directions, and those keys' lengths."""
        points = self.kept.means.view(1, -1, self.key.shape[2]).expand(self.given.heads, -1, -1)
        keys = torch.bmm(points, self.key.mT)
        lengths = torch.linalg.vector_norm(keys, dim=2, keepdim=True)
        return points, keys.div_(lengths.clamp(min=NORM_FLOOR)), lengths

    def centroids(self) -> tuple[Tensor, Tensor]:
        """Their points before the value, and what divided them. An empty region's are zero."""
        sums = self.by_head(self.kept.sums)
        totals = sums.narrow(2, -1, 1).clamp(min=1)
        return sums / totals, totals

    def region_means(self, planes: Tensor) -> Tensor:
        means = planes.new_empty(planes.shape[0], self.given.fold**2, 1, planes.shape[1])
        self.kernels.box_means(means, pixels(planes), *self.regions.whole)
        return means

    def soft_divisors(self) -> tuple[Tensor, Tensor]:
        """Each cosine's sum over its region, kept away from zero; and its mean."""
        means = self.region_means(self.kept.cosines)
        floored = means.abs().clamp_(min=MEAN_COSINE_FLOOR).copysign_(means + 0)  # −0 is positive
        return floored.mul_(self.regions.sizes.clamp(min=1)), means


def _match(step: _Clustering) -> None:
    """Fills the planes."""
    given, kept, heads = step.given, step.kept, step.given.heads
    probes = step.by_region(torch.bmm(step.anchors()[1], step.key))
    crowded = any(
        side < given.fold * n for side, n in zip(step.layout[1], given[10:12], strict=True)
    )
    if not given.soft and (crowded or given.anchors is not None):
        # A product may round equal rows apart, and break their tie.
        if given.anchors is None:
            twins = regions.pooled_twins(*step.layout, given.rows, given.columns)
        else:
            twins = regions.first_twins(step.boxes)
        rows = probes.unflatten(2, (heads, -1))
        probes = rows.gather(3, twins[:, None, :, None].expand_as(rows)).flatten(2, 3)
    signs = None if given.soft else step.alpha.view(-1).sign()
    key = matrix(given.key), given.key_bias
    outputs = kept.cosines, step.indices, kept.norms
    step.kernels.cluster_match(*outputs, step.x, *_parts(probes), *key, signs, given.fold)

    scales = step.alpha / step.soft_divisors()[0] if given.soft else step.alpha
    logits = torch.mul(kept.cosines, step.regions.by_pixel(scales), out=kept.gates)
    if given.soft:
        shape = logits.shape[0], heads, given.rows * given.columns, -1
        torch.softmax(logits.view(shape), 2, out=kept.shares.view(shape))
    logits.add_(given.beta).sigmoid_()


def _multiply_adds(x: Any, *rest: Any) -> int:
    given = Inputs(x, *rest[: _INPUT_COUNT - 1])
    rows, keys = given.heads * given.rows * given.columns, rest[2][0] if rest[2] else 0
    return pixel_count(x) * x[1] * (keys + rows + (rows if given.soft else given.heads))


@register("cluster", f"({_INPUTS}, str backend) -> (Tensor centroids, {_KEPT})", _multiply_adds)
def cluster_aggregate(*arguments: Any) -> tuple[Tensor, ...]:
    given, (kernels, launch) = Inputs._make(arguments[:-2]), arguments[-2:]
    x, depth, count = given.x, check_inputs(given)[1], given.rows * given.columns
    centroids = x.new_empty(x.shape[0], given.heads, given.fold**2, count, depth)
    kept = Kept._make([x.new_empty(shape, dtype=dtype) for shape, dtype in _kept_types(given)])
    if launch and x.shape[0] > 0:
        step, (means, counts) = _Clustering(given, kept, kernels), _parts(kept.means)
        kernels.box_means(means, step.x, *step.boxes)
        counts.copy_(step.regions.sizes.view(-1, 1).sign())
        _match(step)
        kernels.cluster_gather(*_parts(kept.sums), step.x, kept.gates, step.indices, given.fold)
        kept.sums.unflatten(2, (given.heads, count)).add_(kept.means.unsqueeze(2))
        by_head = centroids.transpose(0, 1)
        by_head.copy_(torch.bmm(step.centroids()[0], step.value.mT).view(by_head.shape))
    return centroids, *kept


def _scores_backward(step: _Clustering, dgates: Tensor, dscores: Any) -> tuple[Tensor, ...]:
    """The gradients of the cosines, which take the place of the gates', and of alpha and beta."""
    given, kept, by_pixel = step.given, step.kept, step.regions.by_pixel
    if dscores is not None and not given.soft:
        dgates += dscores
    dlogits = torch.ops.aten.sigmoid_backward.grad_input(dgates, kept.gates, grad_input=dgates)
    dbeta = dlogits.sum()
    if dscores is not None and given.soft:
        shape = dgates.shape[0], given.heads, given.rows * given.columns, -1
        incoming, shares = dscores.reshape(shape), kept.shares.view(shape)
        dlogits.view(shape).add_(torch._softmax_backward_data(incoming, shares, 2, torch.float32))
    dscales = step.region_means(dlogits * kept.cosines).mul_(step.regions.sizes)
    if not given.soft:
        return dlogits.mul_(by_pixel(step.alpha)), dscales.sum_to_size(step.alpha.shape), dbeta
    divisors, means = step.soft_divisors()
    scales, dalphas = step.alpha / divisors, dscales.div_(divisors)
    through_sum = (dalphas * scales).masked_fill_(means.abs_() < MEAN_COSINE_FLOOR, 0)
    dcosines = dlogits.mul_(by_pixel(scales)).sub_(by_pixel(through_sum))
    return dcosines, dalphas.sum_to_size(step.alpha.shape), dbeta


def _match_backward(step: _Clustering, dx: Tensor, dcosines: Tensor) -> tuple[Tensor, Tensor]:
    """Adds to dx what it gets as the pixels. Returns the anchors' gradient and the key's."""
    given, kept, kernels = step.given, step.kept, step.kernels
    shape, norms = (dx.shape[0], given.heads, -1, *dx.shape[1:3]), kept.norms
    ddots = dcosines.view(shape).div_(norms.unsqueeze(2))
    factors = (ddots * kept.cosines.view(shape)).sum(2).div_(norms).neg_()
    factors = pixels(factors.masked_fill_(norms <= NORM_FLOOR, 0))
    points, directions, lengths = step.anchors()
    probes, dprobes = step.by_region(torch.bmm(directions, step.key)), torch.empty_like(kept.sums)
    scores = dcosines, step.indices, given.fold
    kernels.cluster_spread(dx, _parts(probes)[0], *scores, True)
    kernels.cluster_gather(*_parts(dprobes), step.x, *scores)

    dprobes = step.by_head(dprobes)
    dkeys = torch.bmm(dprobes, step.key.mT)
    along = (dkeys * directions).sum(2, keepdim=True).masked_fill_(lengths < NORM_FLOOR, 0)
    dkeys.addcmul_(directions, along, value=-1).div_(lengths.clamp_(min=NORM_FLOOR))
    dkey = torch.empty_like(step.key)
    if given.key is None:
        heads = given.heads, -1
        dx.unflatten(3, heads).addcmul_(step.x.unflatten(3, heads), factors.unsqueeze(4))
    else:
        key = matrix(given.key), given.key_bias
        kernels.cluster_keys_backward(dx, *_parts(dkey.flatten(0, 1)), step.x, *key, factors)
        dkey.baddbmm_(directions.mT, dprobes).baddbmm_(dkeys.mT, points)
    return torch.bmm(dkeys, step.key), dkey


@register(
    "cluster",
    f"({_INPUTS}, {_KEPT}, Tensor dcentroids, Tensor? dscores, str backend) -> Tensor[]",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _cluster_aggregate_backward(*arguments: Any) -> list[Tensor]:
    """The gradients of x, alpha, beta, and the joined key and value."""
    given, kept = Inputs._make(arguments[:_INPUT_COUNT]), Kept._make(arguments[_INPUT_COUNT:-4])
    x, (dcentroids, dscores, kernels, launch) = given.x, arguments[-4:]
    depths, heads = check_inputs(given), given.heads
    for name, tensor, (shape, dtype) in zip(kept._fields, kept, _kept_types(given), strict=True):
        check(name, tensor, shape, like=x, dtypes=(dtype,))
    check("dcentroids", dcentroids, (x.shape[0], heads, *kept.means.shape[1:3], depths[1]), like=x)
    check("dscores", dscores, kept.gates.shape, like=x, dtypes=(torch.float32,), optional=True)
    dx = new_map(x, x.shape[1], torch.float32)
    shapes = given.alpha.shape, given.beta.shape, *[(heads * d, x.shape[1] + 1) for d in depths]
    if not launch or x.shape[0] == 0:
        return [dx.to(x.dtype), *[dx.new_zeros(shape) for shape in shapes]]

    step, result = (
        _Clustering(given, Kept._make([t.contiguous() for t in kept]), kernels),
        pixels(dx),
    )
    incoming = dcentroids.float().transpose(0, 1).reshape(heads, -1, depths[1])
    centroids, totals = step.centroids()
    dvalue, dsums = torch.bmm(incoming.mT, centroids), torch.bmm(incoming, step.value).div_(totals)
    dsums.select(2, -1).sub_((dsums * centroids).sum(2))
    matrices, dgates = _parts(step.by_region(dsums)), torch.empty_like(step.kept.gates)
    kernels.cluster_spread(result, matrices[0], kept.gates, step.indices, given.fold, False)
    kernels.cluster_match(
        dgates, step.indices, None, step.x, *matrices, None, None, None, given.fold
    )

    dcosines, dalpha, dbeta = _scores_backward(step, dgates, dscores)
    dpoints, dkey = _match_backward(step, result, dcosines)
    dmeans = dpoints.add_(dsums).sum(0).view(kept.means.shape)
    kernels.box_means_backward(result, _parts(dmeans)[0], *step.boxes)
    grads = zip(
        (dalpha, dbeta, dkey if given.key is not None else dkey.zero_(), dvalue),
        shapes,
        strict=True,
    )
    return [dx.to(x.dtype), *[grad.view(shape) for grad, shape in grads]]


def _gradient(inputs: Any, kept: Any, dcentroids: Any, dgates: Any, dshares: Any, *_: Any) -> Any:
    given = Inputs._make(inputs[:-1])
    if dcentroids is None:
        batch, count, anchors, _ = Kept._make(kept).means.shape
        dcentroids = given.x.new_zeros(batch, given.heads, count, anchors, check_inputs(given)[1])
    incoming = dcentroids, dshares if given.soft else dgates
    *grads, dkey, dvalue = _cluster_aggregate_backward(*given, *kept, *incoming, inputs[-1])
    for joined, weight, bias in ((dkey, *inputs[3:5]), (dvalue, *inputs[5:7])):
        dweight, dbias = _parts(joined)
        grads += [
            None if weight is None else dweight.view_as(weight),
            None if bias is None else dbias,
        ]
    return grads


register_gradient(cluster_aggregate, _gradient, keep=lambda _, output: output[1:])
