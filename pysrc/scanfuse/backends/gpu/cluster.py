"""The products that the CUDA back end composes its cluster kernels from."""

import torch.nn.functional as F
from torch import Tensor

from scanfuse.backends.composed.cluster import ComposedClusters
from scanfuse.backends.composed.regions import Boxes
from scanfuse.backends.composed.steps import ComposedSteps
from scanfuse.backends.gpu.products import GpuProducts, add_up, as_rows, cdiv

PIXELS_PER_PART = 1024


def _new_parts(sums: Tensor, x: Tensor, fold: int) -> Tensor:
    batch, regions, rows, channels = sums.shape
    count = cdiv(cdiv(x.shape[1], fold) * cdiv(x.shape[2], fold), PIXELS_PER_PART)
    return sums.new_empty(batch, regions, count, rows, channels + 1)


def _for_kernels(boxes: Boxes) -> Boxes:
    return boxes if boxes.positions is None else boxes._replace(positions=boxes.positions.float())


class GpuCluster(GpuProducts, ComposedClusters, ComposedSteps):
    def cluster_gather_parts(
        self, parts: Tensor, x: Tensor, scores: Tensor, indices: Tensor | None, fold: int, /
    ) -> None:
        """Fills (batch, fold², parts, heads·K, C + 1). The last column sums the scores."""

    def box_gather_parts(self, parts: Tensor, x: Tensor, boxes: Boxes, /) -> None:
        """The same, where a pixel's score is its share of each box."""

    def box_spread(self, out: Tensor, weights: Tensor, boxes: Boxes, /) -> None:
        """Adds to each pixel its share of each box's weights."""

    def pool(self, means: Tensor, x: Tensor, boxes: Boxes) -> None:
        self.box_gather_parts(parts := _new_parts(means, x, boxes.fold), x, _for_kernels(boxes))
        add_up(parts, 2, means, None)

    def pool_backward(self, dx: Tensor, dmeans: Tensor, boxes: Boxes) -> None:
        self.box_spread(dx, dmeans, _for_kernels(boxes))

    def cluster_keys_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        factors: Tensor,
    ) -> None:
        x = x.contiguous().float()
        dkeys = F.linear(x, weight.float(), None if bias is None else bias.float())
        dkeys.unflatten(3, (factors.shape[3], -1)).mul_(factors[..., None])
        self.matmul(dx, dkeys, weight, True)
        self.outer_sum(dweight, dkeys, x)
        dbias.copy_(as_rows(dkeys).sum(0))

    def cluster_gather(
        self,
        sums: Tensor,
        totals: Tensor,
        x: Tensor,
        scores: Tensor,
        indices: Tensor | None,
        fold: int,
    ) -> None:
        self.cluster_gather_parts(parts := _new_parts(sums, x, fold), x, scores, indices, fold)
        add_up(parts, 2, sums, totals)
