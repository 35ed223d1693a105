"""C²SSM's cluster-centric scanning module."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.dispatch.checks import check_choice, check_map, check_pair, check_positive
from scanfuse.dispatch.precision import in_full_precision, like
from scanfuse.dispatch.recycling import recycling
from scanfuse.nn.parts import affine
from scanfuse.nn.scan_layer import ScanLayer, close_layer, open_layer, rates
from scanfuse.ops.cluster import regions
from scanfuse.ops.cluster.functions import ASSIGNMENTS, cluster_aggregate, diffuse_and_project
from scanfuse.ops.scan.scan_1d import selective_scan

ANCHORS = ("pooled", "sampled")


class ClusterScan(ScanLayer):
    """Maps (batch, dim, H, W) to the same, scanning a few centroids instead of the pixels.

    Args:
        heads: each clusters 2·dim / heads channels by itself.
        fold: the map is clustered in fold × fold regions.
        centroids: the grid of anchors in a region.
        assignment: "hard", as released, or "soft", as in the paper.
        anchors: "pooled", as released; or "sampled", as in the paper, at random in training and at
            `anchor_positions` in eval.
    """

    anchor_positions: Tensor | None

    def __init__(
        self,
        dim: int,
        heads: int = 1,
        fold: int = 1,
        centroids: tuple[int, int] = (2, 2),
        assignment: str = "hard",
        anchors: str = "pooled",
    ) -> None:
        for name, count in (("dim", dim), ("heads", heads), ("fold", fold)):
            check_positive(name, count)
        check_pair("centroids", centroids)
        check_choice("assignment", assignment, ASSIGNMENTS)
        check_choice("anchors", anchors, ANCHORS)
        inner = 2 * dim // heads
        super().__init__(dim, inner, directions=1, states=8, rank=math.ceil(dim / 16))
        self.heads, self.fold, self.assignment = heads, fold, assignment
        self.centroids = centroids[0], centroids[1]
        projected = self.x_proj_weight.shape[1]
        self.x_conv = nn.Conv1d(projected, projected, 7, padding=3, groups=projected)
        self.f = nn.Conv2d(inner, heads * inner, 1)
        self.proj = nn.Conv2d(heads * inner, inner, 1)
        self.v = nn.Conv2d(inner, heads * inner, 1)
        self.sim_alpha = nn.Parameter(torch.ones(1))
        self.sim_beta = nn.Parameter(torch.zeros(1))
        centres = torch.cartesian_prod(*((torch.arange(n) + 0.5) / n for n in centroids))
        self.register_buffer("anchor_positions", centres if anchors == "sampled" else None)

    def _weigh(self, centroids: Tensor) -> Tensor:
        """Scans along the centroids."""
        parameters = self.x_proj_weight[0], *affine(self.x_conv), self.dt_projs_weight[0]
        x_proj, taps, taps_bias, dt_proj = like(centroids, *parameters)
        u = centroids.flatten(0, 2).mT
        projected = (F.pad(x_proj @ u, (3, 3)).unfold(2, 7, 1) * taps).sum(3) + taps_bias[:, None]
        r, B, C = projected.split([self.dt_rank, self.d_state, self.d_state], dim=1)
        bias = self.dt_projs_bias[0]
        y = selective_scan(u, dt_proj @ r, rates(self.A_logs), B, C, self.Ds, None, bias, True)
        return y.mT.reshape(centroids.shape)

    def forward(
        self, x: Tensor, *, residual: Tensor | None = None, return_assignment: bool = False
    ) -> Any:
        check_map("x", x, self.d_model)
        alpha: Tensor = self.sim_alpha
        positions = self.anchor_positions
        if self.assignment == "soft":  # so that what is learnt on crops holds at any size
            alpha = alpha * regions.sizes(x.device, x.shape[2:], self.fold)
        if positions is not None and self.training:
            positions = torch.rand_like(positions)
        with recycling():
            centroids, assignment = cluster_aggregate(
                open_layer(self, x),
                alpha,
                self.sim_beta,
                key=affine(self.f),
                value=affine(self.v),
                heads=self.heads,
                fold=self.fold,
                centroids=self.centroids,
                assignment=self.assignment,
                anchors=positions,
            )
            y = diffuse_and_project(
                in_full_precision(self._weigh, centroids), assignment, self.proj.weight
            )
            y = close_layer(self, y, x, self.proj.bias, residual)
        return (y, assignment) if return_assignment else y
