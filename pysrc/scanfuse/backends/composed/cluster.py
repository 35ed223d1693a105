"""The cluster kernels, from three products over the pixels and PyTorch's algebra on the centroids.

A product's matrices are (batch, fold², heads·K, C). For the algebra, points are held by head, as
(heads, batch·fold²·K, C + 1).
"""

import torch
from torch import Tensor

from scanfuse.backends.composed import regions
from scanfuse.backends.composed.regions import Boxes
from scanfuse.backends.signatures import ClusterGradients, Clustering, Clusters, Kernels
from scanfuse.dispatch.torch_private import softmax_backward

NORM_FLOOR = 1e-12
MEAN_COSINE_FLOOR = 1e-3
_NO_KEY = None, None, None


def _split_last(points: Tensor) -> tuple[Tensor, Tensor]:
    return points.narrow(-1, 0, points.shape[-1] - 1), points.select(-1, -1)


def _joined(weight: Tensor | None, bias: Tensor | None, given: Clustering) -> Tensor:
    """(heads, d, C + 1)"""
    channels = given.x.shape[3]
    if weight is None:
        joined = torch.eye(channels, channels + 1, dtype=torch.float32, device=given.x.device)
    else:
        last = weight.new_zeros(weight.shape[0], 1) if bias is None else bias.unsqueeze(1)
        joined = torch.cat([weight, last], 1).float()
    return joined.view(given.heads, -1, channels + 1)


def _by_head(matrices: Tensor, heads: int) -> Tensor:
    batch, count, _, width = matrices.shape
    return matrices.view(batch * count, heads, -1).transpose(0, 1).reshape(heads, -1, width)


def _set_by_head(matrices: Tensor, points: Tensor) -> None:
    shape = points.shape[0], matrices.shape[0] * matrices.shape[1], -1
    matrices.view(shape[1], shape[0], -1).copy_(points.view(shape).transpose(0, 1))


def _by_centroid(planes: Tensor, heads: int) -> Tensor:
    """(batch, heads, K or 1, H, W)"""
    return planes.unflatten(1, (heads, -1))


def _indices(given: Clustering, kept: Clusters) -> Tensor | None:
    return None if given.soft else kept.indices


def _counts(given: Clustering) -> Tensor:
    return regions.divisors(given.x.device, given.x.shape[1:3], given.fold)


def _by_pixel(values: Tensor, given: Clustering) -> Tensor:
    return regions.by_pixel(values, given.x.shape[1:3], given.fold)


def _boxes(given: Clustering) -> Boxes:
    return Boxes(given.fold, given.rows, given.columns, given.anchors)


def _anchors(given: Clustering, kept: Clusters) -> Tensor:
    return kept.means.view(1, -1, kept.means.shape[3]).expand(given.heads, -1, -1)


def _directions(keys: Tensor) -> tuple[Tensor, Tensor]:
    """And the lengths."""
    lengths = torch.linalg.vector_norm(keys, dim=2, keepdim=True)
    return keys / lengths.clamp(min=NORM_FLOOR), lengths


def _centroids(given: Clustering, kept: Clusters) -> tuple[Tensor, Tensor]:
    """Their points before the value, and what divided them. An empty region's are zero."""
    sums = _by_head(kept.sums, given.heads)
    totals = sums.narrow(2, -1, 1).clamp(min=1)
    return sums / totals, totals


def _divisors(given: Clustering, kept: Clusters) -> Tensor:
    """Each cosine's sum over its region, kept away from zero."""
    means = kept.mean_cosines.unsqueeze(2)
    return means.abs().clamp_(min=MEAN_COSINE_FLOOR).copysign_(means).mul_(_counts(given))


def _alphas(given: Clustering) -> Tensor:
    """(1, fold² or 1, 1, 1)"""
    alphas = given.alpha.float().view(1, -1, 1, 1)
    return alphas * _counts(given) if given.scale_alpha else alphas


class ComposedClusters(Kernels):
    """A back end gives the first four methods; and either the next two, or `box_means` and its
    gradient."""

    def cluster_match(
        self,
        scores: Tensor,
        indices: Tensor | None,
        norms: Tensor | None,
        x: Tensor,
        probes: Tensor,
        probe_bias: Tensor | None,
        key_weight: Tensor | None,
        key_bias: Tensor | None,
        signs: Tensor | None,
        fold: int,
        /,
    ) -> None:
        """Scores `probe · x + bias`. With `norms`, fills that with the length of each head's key,
        and divides by it. With `signs` (fold²,), fills `indices` with the first largest
        `sign · score`; without, reads them."""

    def cluster_gather(
        self,
        sums: Tensor,
        totals: Tensor,
        x: Tensor,
        scores: Tensor,
        indices: Tensor | None,
        fold: int,
        /,
    ) -> None:
        """Per region and centroid, `Σ score · x` and `Σ score`, in float32."""

    def cluster_spread(
        self,
        out: Tensor,
        weights: Tensor,
        scores: Tensor,
        indices: Tensor | None,
        fold: int,
        add: bool,
        /,
    ) -> None:
        """Sets each pixel to `Σ score · weight` over heads and centroids, or adds that to it."""

    def cluster_keys_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        factors: Tensor,
        /,
    ) -> None:
        """For keys whose gradient is each head's key times its factor, (batch, H, W, heads). It
        adds to dx, which is contiguous float32."""

    def pool(self, means: Tensor, x: Tensor, boxes: Boxes, /) -> None:
        """Fills (batch, fold², K, C). An empty box gives zeros."""
        self.box_means(means, x, *boxes.spans(x))

    def pool_backward(self, dx: Tensor, dmeans: Tensor, boxes: Boxes, /) -> None:
        """Adds to dx."""
        self.box_means_backward(dx, dmeans, *boxes.spans(dx))

    def cluster_anchors(self, kept: Clusters, given: Clustering) -> None:
        (means, counts), boxes = _split_last(kept.means), _boxes(given)
        self.pool(means, x := given.x, boxes)
        if min(x.shape[1:3]) < given.fold:
            counts.copy_(regions.sizes(x.device, x.shape[1:3], given.fold).sign()[:, None])
        else:
            counts.fill_(1)
        key = _joined(given.key, given.key_bias, given)
        torch.bmm(_anchors(given, kept), key.mT, out=kept.keys)
        _set_by_head(kept.probes, torch.bmm(_directions(kept.keys)[0], key))
        if not given.soft and (twins := boxes.twins(x)) is not None:
            # A product may round equal rows apart, and break their tie.
            rows = kept.probes.unflatten(2, (given.heads, -1))
            rows.copy_(rows.gather(3, twins[:, None, :, None].expand_as(rows)))

    def cluster_assign(self, kept: Clusters, given: Clustering) -> None:
        x, indices, scales = given.x, _indices(given, kept), _alphas(given)
        signs = None if given.soft else scales.view(-1).sign()
        inputs = x, *_split_last(kept.probes), given.key, given.key_bias, signs, given.fold
        self.cluster_match(kept.cosines, indices, kept.norms, *inputs)
        if given.soft:
            self._region_means(kept.mean_cosines.unsqueeze(2), kept.cosines, given)
            scales = scales / _divisors(given, kept)
        logits = torch.mul(kept.cosines, _by_pixel(scales, given), out=kept.gates)
        if given.soft:
            shares = _by_centroid(kept.shares, given.heads)
            torch.softmax(_by_centroid(logits, given.heads), 2, out=shares)
        logits.add_(given.beta).sigmoid_()
        self.cluster_gather(*_split_last(kept.sums), x, kept.gates, indices, given.fold)
        kept.sums.unflatten(2, (given.heads, -1)).add_(kept.means.unsqueeze(2))

    def cluster_centroids(self, centroids: Tensor, given: Clustering, kept: Clusters) -> None:
        value, by_head = _joined(given.value, given.value_bias, given), centroids.transpose(0, 1)
        by_head.copy_(torch.bmm(_centroids(given, kept)[0], value.mT).view(by_head.shape))

    def cluster_centroids_backward(
        self, grads: ClusterGradients, given: Clustering, kept: Clusters, dcentroids: Tensor
    ) -> None:
        centroids, totals = _centroids(given, kept)
        incoming = dcentroids.float().transpose(0, 1).reshape(*centroids.shape[:2], -1)
        if grads.value is not None:
            torch.bmm(incoming.mT, centroids, out=grads.value)
        dsums = torch.bmm(incoming, _joined(given.value, given.value_bias, given)).div_(totals)
        dsums.select(2, -1).sub_((dsums * centroids).sum(2))
        _set_by_head(grads.sums, dsums)

    def cluster_assign_backward(
        self, grads: ClusterGradients, given: Clustering, kept: Clusters, dscores: Tensor | None
    ) -> None:
        x, heads, indices = given.x, given.heads, _indices(given, kept)
        rows = _split_last(grads.sums)
        self.cluster_match(grads.dots, indices, None, x, *rows, *_NO_KEY, given.fold)
        self._scores_backward(grads, given, kept, dscores)
        ddots = _by_centroid(grads.dots, heads).div_(kept.norms.unsqueeze(2))
        torch.sum(ddots * _by_centroid(kept.cosines, heads), 2, out=grads.factors)
        grads.factors.div_(kept.norms).neg_().masked_fill_(kept.norms <= NORM_FLOOR, 0)
        self.cluster_gather(*_split_last(grads.probes), x, grads.dots, indices, given.fold)

    def cluster_anchors_backward(
        self, dx: Tensor, grads: ClusterGradients, given: Clustering, kept: Clusters
    ) -> None:
        x, heads, fold, indices = given.x, given.heads, given.fold, _indices(given, kept)
        total = dx if dx.dtype == torch.float32 else dx.new_empty(dx.shape, dtype=torch.float32)
        self.cluster_spread(total, _split_last(grads.sums)[0], kept.gates, indices, fold, False)
        self.cluster_spread(total, _split_last(kept.probes)[0], grads.dots, indices, fold, True)

        key = _joined(given.key, given.key_bias, given)
        (directions, lengths) = _directions(kept.keys)
        dprobes, factors = _by_head(grads.probes, heads), grads.factors.permute(0, 2, 3, 1)
        dkeys = torch.bmm(dprobes, key.mT)
        along = (dkeys * directions).sum(2, keepdim=True).masked_fill_(lengths < NORM_FLOOR, 0)
        dkeys.addcmul_(directions, along, value=-1).div_(lengths.clamp_(min=NORM_FLOOR))
        if given.key is None or grads.key is None:
            by_head = heads, -1
            total.unflatten(3, by_head).addcmul_(x.unflatten(3, by_head), factors.unsqueeze(4))
        else:
            dkey = _split_last(grads.key.flatten(0, 1))
            self.cluster_keys_backward(total, *dkey, x, given.key, given.key_bias, factors)
            grads.key.baddbmm_(directions.mT, dprobes).baddbmm_(dkeys.mT, _anchors(given, kept))
        dmeans = _by_head(grads.sums, heads).baddbmm(dkeys, key).sum(0).view(kept.means.shape)
        self.pool_backward(total, _split_last(dmeans)[0], _boxes(given))
        dx.copy_(total)

    def cluster_diffuse(
        self, out: Tensor, weights: Tensor, scores: Tensor, indices: Tensor | None, fold: int
    ) -> None:
        self.cluster_spread(out, weights.flatten(2, 3), scores, indices, fold, False)

    def cluster_diffuse_backward(
        self,
        dweights: Tensor,
        dscores: Tensor,
        weights: Tensor,
        scores: Tensor,
        indices: Tensor | None,
        dy: Tensor,
        fold: int,
    ) -> None:
        sums = dweights.flatten(2, 3)
        self.cluster_gather(sums, sums.new_empty(sums.shape[:3]), dy, scores, indices, fold)
        self.cluster_match(dscores, indices, None, dy, weights.flatten(2, 3), None, *_NO_KEY, fold)

    def _region_means(self, means: Tensor, planes: Tensor, given: Clustering) -> None:
        """Fills (batch, fold², 1, planes)."""
        self.pool(means, planes.permute(0, 2, 3, 1), Boxes(given.fold))

    def _scores_backward(
        self, grads: ClusterGradients, given: Clustering, kept: Clusters, dscores: Tensor | None
    ) -> None:
        """Turns the gates' gradient, in `grads.dots`, into the cosines', alpha's and beta's."""
        dlogits, heads, counts, scales = grads.dots, given.heads, _counts(given), _alphas(given)
        if dscores is not None and not given.soft:
            dlogits += dscores
        torch.ops.aten.sigmoid_backward.grad_input(dlogits, kept.gates, grad_input=dlogits)
        grads.beta.copy_(dlogits.sum())
        if dscores is not None and given.soft:
            planes = _by_centroid(dscores, heads), _by_centroid(kept.shares, heads)
            _by_centroid(dlogits, heads).add_(softmax_backward(*planes, 2))
        dalphas = dlogits.new_empty(dlogits.shape[0], given.fold**2, 1, dlogits.shape[1])
        self._region_means(dalphas, dlogits * kept.cosines, given)
        dalphas.mul_(counts)
        if given.soft:
            divisors = _divisors(given, kept)
            scales, is_floored = scales / divisors, kept.mean_cosines.abs() < MEAN_COSINE_FLOOR
            through_sum = (dalphas.div_(divisors) * scales).masked_fill_(is_floored.unsqueeze(2), 0)
            dlogits.mul_(_by_pixel(scales, given)).sub_(_by_pixel(through_sum, given))
        else:
            dlogits.mul_(_by_pixel(scales, given))
        if given.scale_alpha:
            dalphas.mul_(counts)
        dalpha = grads.alpha.view(1, -1, 1, 1)
        dalpha.copy_(dalphas.sum_to_size(dalpha.shape))
