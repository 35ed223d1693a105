"""The products that the CUDA back end composes its cluster kernels from."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.backends.composed.cluster import ComposedClusters
from scanfuse.backends.composed.steps import ComposedSteps
from scanfuse.backends.gpu.products import GpuProducts, add_up, as_rows, cdiv

PIXELS_PER_PART = 1024


def _shares(spans: Tensor, size: int) -> Tensor:
    """(fold, K, size): each position's weight in each span's mean."""
    start, end = spans.split(1, 2)
    position = torch.arange(size, device=spans.device)
    return ((position >= start) & (position < end)).float() / (end - start).clamp(min=1)


class GpuCluster(GpuProducts, ComposedClusters, ComposedSteps):
    def cluster_gather_parts(
        self, parts: Tensor, x: Tensor, scores: Tensor, indices: Tensor | None, fold: int, /
    ) -> None:
        """Fills (batch, fold², parts, heads·K, C + 1). The last column sums the scores."""

    def box_means(self, means: Tensor, x: Tensor, rows: Tensor, columns: Tensor) -> None:
        strips = _shares(rows, x.shape[1]).flatten(0, 1)[None] @ x.flatten(2).float()
        strips = strips.view(x.shape[0], *rows.shape[:2], *x.shape[2:])
        boxes = torch.einsum("bikxc,jkx->bijkc", strips, _shares(columns, x.shape[2]))
        means.copy_(boxes.flatten(1, 2))

    def box_means_backward(self, dx: Tensor, dmeans: Tensor, rows: Tensor, columns: Tensor) -> None:
        boxes = dmeans.unflatten(1, (rows.shape[0], -1))
        strips = torch.einsum("bijkc,jkx->bikxc", boxes, _shares(columns, dx.shape[2]))
        shares = _shares(rows, dx.shape[1]).flatten(0, 1).T.expand(dx.shape[0], -1, -1)
        dx.flatten(2).baddbmm_(shares, strips.flatten(3).flatten(1, 2))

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
        x = x.float()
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
        batch, regions, rows, channels = sums.shape
        count = cdiv(cdiv(x.shape[1], fold) * cdiv(x.shape[2], fold), PIXELS_PER_PART)
        parts = sums.new_empty(batch, regions, count, rows, channels + 1)
        self.cluster_gather_parts(parts, x, scores, indices, fold)
        add_up(parts, 2, sums, totals)
