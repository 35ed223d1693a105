"""C²SSM's cluster-centric scanning module."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse.dispatch.checks import check_choice, check_map, check_pair, check_positive
from scanfuse.dispatch.precision import like
from scanfuse.dispatch.recycling import recycling
from scanfuse.nn.scan_layer import SHELL, FusedShell, ScanLayer, rates
from scanfuse.nn.shortcut import Affine, Shortcut
from scanfuse.ops.cluster.functions import (
    ASSIGNMENTS,
    Assignment,
    cluster_aggregate,
    cluster_diffuse,
    diffuse_and_project,
)
from scanfuse.ops.cluster.scan import Weights, centroid_scan
from scanfuse.ops.scan.scan_1d import selective_scan

ANCHORS = ("pooled", "sampled")


def _diffuse_each_head(weights: Tensor, assignment: Assignment) -> Tensor:
    """(batch, heads·d, H, W)"""
    heads, (scores, indices) = [], assignment
    for i, own in enumerate(weights.split(1, 1)):
        chosen = None if indices is None else indices[:, i, None]
        heads.append(cluster_diffuse(own, Assignment(scores[:, i, None], chosen)))
    return torch.cat(heads, 1)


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
        sides = [(torch.arange(n, dtype=torch.float32) + 0.5) / n for n in centroids]
        centres = torch.cartesian_prod(*sides) if anchors == "sampled" else None
        self.register_buffer("anchor_positions", centres)
        self._shortcut = Shortcut(self, *SHELL, "f", "v", "x_conv", "proj")

    def _aggregate(self, u: Tensor, key: Affine, value: Affine) -> tuple[Tensor, Assignment]:
        positions = self.anchor_positions
        if positions is not None and self.training:
            positions = torch.rand_like(positions)
        return cluster_aggregate(
            u,
            self.sim_alpha,
            self.sim_beta,
            key=key,
            value=value,
            heads=self.heads,
            fold=self.fold,
            centroids=self.centroids,
            assignment=self.assignment,
            anchors=positions,
            scale_alpha=self.assignment == "soft",  # so what is learnt on crops holds at any size
        )

    def _weigh(self, centroids: Tensor) -> Tensor:
        """Scans along each region's centroids, (batch, heads, regions, K, d)."""
        u = centroids.flatten(0, 2).mT
        x_proj, dt_proj = like(u, self.x_proj_weight, self.dt_projs_weight)
        projected = self.x_conv(x_proj.expand(u.shape[0], -1, -1).bmm(u))
        r, B, C = projected.split([self.dt_rank, self.d_state, self.d_state], dim=1)
        delta, bias = dt_proj.expand(u.shape[0], -1, -1).bmm(r), self.dt_projs_bias[0]
        y = selective_scan(u, delta, rates(self.A_logs), B, C, self.Ds, None, bias, True)
        return y.mT.reshape(centroids.shape)

    def _plain(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Assignment]:
        u, z = self._open(x.movedim(1, -1))
        keys, values = self.f(u), self.v(u)
        # The op takes keys and values as 1×1 convolutions of one map, so these pick them out.
        both = torch.cat([keys, values], 1)
        pick = torch.eye(both.shape[1], dtype=both.dtype, device=both.device)
        key, value = pick.tensor_split([keys.shape[1]])
        centroids, assignment = self._aggregate(both, (key, None), (value, None))
        diffused = _diffuse_each_head(self._weigh(centroids), assignment)
        y = self._close(self.proj(diffused), z).movedim(-1, 1)
        # A copy, as a hook may hold the result too, and FSDP loses its own hook on a view.
        return y.clone() if residual is None else residual + y, assignment

    def _fused(
        self, x: Tensor, residual: Tensor | None, weights: list[Affine]
    ) -> tuple[Tensor, Assignment]:
        shell, (f, v, taps, (proj, shift)) = FusedShell(weights, self.out_norm.eps), weights[4:]
        with recycling():
            centroids, assignment = self._aggregate(shell.open(x), f, v)
            steps = self.dt_projs_weight, self.dt_projs_bias, self.A_logs, self.Ds
            scan = Weights(self.x_proj_weight, *taps, *steps)
            weighed = centroid_scan(centroids.flatten(0, 2), scan).view(centroids.shape)
            y = diffuse_and_project(weighed, assignment, proj, centroids.dtype)
            return shell.close(y, x, shift, residual), assignment

    def forward(
        self, x: Tensor, *, residual: Tensor | None = None, return_assignment: bool = False
    ) -> Any:
        """Adds `residual` to the result, and with `return_assignment` returns that too."""
        weights = self._shortcut.weights(self)
        check_map("x", x, self.d_model if weights else "channels")
        y, assignment = self._fused(x, residual, weights) if weights else self._plain(x, residual)
        return (y, assignment) if return_assignment else y
