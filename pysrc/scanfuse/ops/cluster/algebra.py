"""The algebra of cluster aggregation, forward and backward, over the kernels.

Keys and values are linear in x, so they are applied to the few centroids: the kernels pool and
gather x itself. The key survives per pixel only inside a kernel, for its length. A point is a row
of C values and a last one that counts its pixels, so a bias is one more column of its weight.

A kernel's matrices are (batch, fold², heads·K, C + 1). Between kernels they are held by head, as
(heads, batch·fold²·K, C + 1).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.layout import matrix, pixels
from scanfuse.dispatch.torch_private import softmax_backward
from scanfuse.ops.cluster import regions
from scanfuse.reference.cluster import MEAN_COSINE_FLOOR, NORM_FLOOR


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
    """What the forward pass fills, all contiguous. Planes are (batch, heads or heads·K, H, W)."""

    gates: Tensor
    shares: Tensor  # the softmax, in soft mode
    indices: Tensor  # in hard mode
    cosines: Tensor
    norms: Tensor
    means: Tensor  # the anchors' points
    sums: Tensor  # the centroids' points


def split_last(points: Tensor) -> tuple[Tensor, Tensor]:
    return points.narrow(-1, 0, points.shape[-1] - 1), points.select(-1, -1)


def _joined(weight: Tensor | None, bias: Tensor | None, x: Tensor, heads: int) -> Tensor:
    """(heads, d, C + 1)"""
    if weight is None:
        joined = torch.eye(x.shape[1], x.shape[1] + 1, dtype=torch.float32, device=x.device)
    else:
        last = weight.new_zeros(weight.shape[0], 1) if bias is None else bias.unsqueeze(1)
        joined = torch.cat([matrix(weight), last], 1).float()
    return joined.view(heads, -1, x.shape[1] + 1)


class Clustering:
    def __init__(self, given: Inputs, kept: Kept, kernels: Kernels) -> None:
        self.given, self.kept, self.kernels, self.x = given, kept, kernels, pixels(given.x)
        device, sides = given.x.device, given.x.shape[2:]
        self.pool = device, sides, given.fold, given.rows, given.columns
        self.regions: regions.Regions = regions.regions(device, sides, given.fold)
        if given.anchors is None:
            self.boxes = regions.pooled_spans(*self.pool)
        else:
            self.boxes = regions.sampled_spans(sides, given.fold, given.anchors)
        self.indices = None if given.soft else kept.indices
        self.key = _joined(given.key, given.key_bias, given.x, given.heads)
        self.value = _joined(given.value, given.value_bias, given.x, given.heads)
        self.alpha = given.alpha.float().view(1, -1, 1, 1)

    def forward(self, centroids: Tensor) -> None:
        given, kept, (means, counts) = self.given, self.kept, split_last(self.kept.means)
        self.kernels.box_means(means, self.x, *self.boxes)
        counts.copy_(self.regions.occupied)
        self._match()
        self._score()
        self._gather(kept.sums, kept.gates)
        kept.sums.unflatten(2, (given.heads, -1)).add_(kept.means.unsqueeze(2))
        by_head = centroids.transpose(0, 1)
        by_head.copy_(torch.bmm(self._centroids()[0], self.value.mT).view(by_head.shape))

    def backward(
        self, dx: Tensor, dcentroids: Tensor, dscores: Tensor | None
    ) -> tuple[Tensor, ...]:
        """Fills dx. Returns the gradients of alpha, beta, and the joined key and value."""
        kept, fold, (centroids, totals) = self.kept, self.given.fold, self._centroids()
        incoming = dcentroids.float().transpose(0, 1).reshape(*centroids.shape[:2], -1)
        dvalue = torch.bmm(incoming.mT, centroids)
        dsums = torch.bmm(incoming, self.value).div_(totals)
        dsums.select(2, -1).sub_((dsums * centroids).sum(2))
        (rows, bias), dgates = split_last(self._by_region(dsums)), torch.empty_like(kept.gates)
        self.kernels.cluster_spread(dx, rows, kept.gates, self.indices, fold, False)
        no_key = None, None, None
        self.kernels.cluster_match(dgates, self.indices, None, self.x, rows, bias, *no_key, fold)

        dcosines, dalpha, dbeta = self._score_backward(dgates, dscores)
        dpoints, dkey = self._match_backward(dx, dcosines)
        dmeans = dpoints.add_(dsums).sum(0).view(kept.means.shape)
        self.kernels.box_means_backward(dx, split_last(dmeans)[0], *self.boxes)
        return dalpha, dbeta, dkey, dvalue

    def _by_head(self, matrices: Tensor) -> Tensor:
        heads, (batch, count, _, width) = self.given.heads, matrices.shape
        return matrices.view(batch * count, heads, -1).transpose(0, 1).reshape(heads, -1, width)

    def _by_region(self, points: Tensor) -> Tensor:
        batch, count, *_ = shape = self.kept.sums.shape
        return points.view(self.given.heads, batch * count, -1).transpose(0, 1).reshape(shape)

    def _by_centroid(self, planes: Tensor) -> Tensor:
        """(batch, heads, K or 1, H, W)"""
        return planes.unflatten(1, (self.given.heads, -1))

    def _gather(self, sums: Tensor, scores: Tensor) -> None:
        rows, totals = split_last(sums)
        self.kernels.cluster_gather(rows, totals, self.x, scores, self.indices, self.given.fold)

    def _region_means(self, planes: Tensor) -> Tensor:
        means = planes.new_empty(planes.shape[0], self.given.fold**2, 1, planes.shape[1])
        self.kernels.box_means(means, pixels(planes), *self.regions.whole)
        return means

    def _anchors(self) -> tuple[Tensor, Tensor, Tensor]:
        """Their points, their keys' directions, and those keys' lengths."""
        points = self.kept.means.view(1, -1, self.key.shape[2]).expand(self.given.heads, -1, -1)
        keys = torch.bmm(points, self.key.mT)
        lengths = torch.linalg.vector_norm(keys, dim=2, keepdim=True)
        return points, keys.div_(lengths.clamp(min=NORM_FLOOR)), lengths

    def _centroids(self) -> tuple[Tensor, Tensor]:
        """Their points before the value, and what divided them. An empty region's are zero."""
        sums = self._by_head(self.kept.sums)
        totals = sums.narrow(2, -1, 1).clamp(min=1)
        return sums / totals, totals

    def _twins(self) -> Tensor | None:
        """None where no two anchors can have the same pixels."""
        if self.given.anchors is not None:
            return regions.first_twins(self.boxes)
        _, (height, width), fold, rows, columns = self.pool
        is_crowded = height < fold * rows or width < fold * columns
        return regions.pooled_twins(*self.pool) if is_crowded else None

    def _match(self) -> None:
        given, kept = self.given, self.kept
        probes = self._by_region(torch.bmm(self._anchors()[1], self.key))
        if not given.soft and (twins := self._twins()) is not None:
            # A product may round equal rows apart, and break their tie.
            rows = probes.unflatten(2, (given.heads, -1))
            probes = rows.gather(3, twins[:, None, :, None].expand_as(rows)).flatten(2, 3)
        signs = None if given.soft else self.alpha.view(-1).sign()
        outputs, key = (kept.cosines, self.indices, kept.norms), (matrix(given.key), given.key_bias)
        self.kernels.cluster_match(*outputs, self.x, *split_last(probes), *key, signs, given.fold)

    def _match_backward(self, dx: Tensor, dcosines: Tensor) -> tuple[Tensor, Tensor]:
        """Adds to dx what it gets as the pixels. Returns the anchors' gradient and the key's."""
        given, kept, (points, directions, lengths) = self.given, self.kept, self._anchors()
        ddots = self._by_centroid(dcosines).div_(kept.norms.unsqueeze(2))
        factors = (ddots * self._by_centroid(kept.cosines)).sum(2).div_(kept.norms).neg_()
        factors = pixels(factors.masked_fill_(kept.norms <= NORM_FLOOR, 0))
        probes = split_last(self._by_region(torch.bmm(directions, self.key)))[0]
        self.kernels.cluster_spread(dx, probes, ddots.flatten(1, 2), self.indices, given.fold, True)
        self._gather(dprobes := torch.empty_like(kept.sums), ddots.flatten(1, 2))

        dprobes = self._by_head(dprobes)
        dkeys = torch.bmm(dprobes, self.key.mT)
        along = (dkeys * directions).sum(2, keepdim=True).masked_fill_(lengths < NORM_FLOOR, 0)
        dkeys.addcmul_(directions, along, value=-1).div_(lengths.clamp_(min=NORM_FLOOR))
        dkey = torch.zeros_like(self.key)
        if given.key is None:
            by_head = given.heads, -1
            dx.unflatten(3, by_head).addcmul_(self.x.unflatten(3, by_head), factors.unsqueeze(4))
        else:
            grads, key = split_last(dkey.flatten(0, 1)), (matrix(given.key), given.key_bias)
            self.kernels.cluster_keys_backward(dx, *grads, self.x, *key, factors)
            dkey.baddbmm_(directions.mT, dprobes).baddbmm_(dkeys.mT, points)
        return torch.bmm(dkeys, self.key), dkey

    def _soft_divisors(self) -> tuple[Tensor, Tensor]:
        """Each cosine's sum over its region, kept away from zero; and its mean."""
        means = self._region_means(self.kept.cosines)
        floored = means.abs().clamp_(min=MEAN_COSINE_FLOOR).copysign_(means)
        return floored.mul_(self.regions.counts), means

    def _score(self) -> None:
        kept, soft = self.kept, self.given.soft
        scales = self.alpha / self._soft_divisors()[0] if soft else self.alpha
        logits = torch.mul(kept.cosines, self.regions.by_pixel(scales), out=kept.gates)
        if soft:
            torch.softmax(self._by_centroid(logits), 2, out=self._by_centroid(kept.shares))
        logits.add_(self.given.beta).sigmoid_()

    def _score_backward(self, dgates: Tensor, dscores: Tensor | None) -> tuple[Tensor, ...]:
        """The gradients of the cosines, which take the gates' place, and of alpha and beta."""
        kept, soft, by_pixel = self.kept, self.given.soft, self.regions.by_pixel
        if dscores is not None and not soft:
            dgates += dscores
        dlogits = torch.ops.aten.sigmoid_backward.grad_input(dgates, kept.gates, grad_input=dgates)
        dbeta = dlogits.sum()
        if dscores is not None and soft:
            planes = self._by_centroid(dscores), self._by_centroid(kept.shares)
            self._by_centroid(dlogits).add_(softmax_backward(*planes, 2))
        dscales = self._region_means(dlogits * kept.cosines).mul_(self.regions.counts)
        if not soft:
            return dlogits.mul_(by_pixel(self.alpha)), dscales.sum_to_size(self.alpha.shape), dbeta
        divisors, means = self._soft_divisors()
        scales, dalphas = self.alpha / divisors, dscales.div_(divisors)
        through_sum = (dalphas * scales).masked_fill_(means.abs_() < MEAN_COSINE_FLOOR, 0)
        dcosines = dlogits.mul_(by_pixel(scales)).sub_(by_pixel(through_sum))
        return dcosines, dalphas.sum_to_size(self.alpha.shape), dbeta
