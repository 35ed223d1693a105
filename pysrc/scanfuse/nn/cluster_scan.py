"""C²SSM's cluster-centric scanning module."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.dispatch.checks import check_choice, check_map, check_pair, check_positive
from scanfuse.dispatch.precision import in_full_precision, like
from scanfuse.dispatch.recycling import recycling
from scanfuse.nn.scan_layer import SHELL, FusedShell, ScanLayer, rates
from scanfuse.nn.shortcut import Affine, Shortcut
from scanfuse.ops.cluster import regions
from scanfuse.ops.cluster.functions import (
    ASSIGNMENTS,
    Assignment,
    cluster_aggregate,
    cluster_diffuse,
    diffuse_and_project,
)
from scanfuse.ops.scan.scan_1d import selective_scan

ANCHORS = ("pooled", "sampled")


def _convolve(taps: Tensor, bias: Tensor, x: Tensor) -> Tensor:
    """Depthwise, along the centroids. A convolution is one launch on a GPU, but a CPU is slow to
    set one up, and it would tie a compiled graph to some batch sizes."""
    taps, bias = like(x, taps, bias)
    if x.is_cpu or torch.compiler.is_compiling():
        return (F.pad(x, (3, 3)).unfold(2, 7, 1) * taps).sum(3) + bias[:, None]
    return F.conv1d(x, taps, bias, padding=3, groups=x.shape[1])


def _diffuse_each_head(weights: Tensor, assignment: Assignment) -> Tensor:
    """(batch, heads·d, H, W)"""
    heads = [
        cluster_diffuse(own, Assignment(*[t if t is None else t[:, i, None] for t in assignment]))
        for i, own in enumerate(weights.split(1, 1))
    ]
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
        alpha: Tensor = self.sim_alpha
        positions = self.anchor_positions
        if self.assignment == "soft":  # so that what is learnt on crops holds at any size
            alpha = alpha * regions.sizes(u.device, u.shape[2:], self.fold)
        if positions is not None and self.training:
            positions = torch.rand_like(positions)
        return cluster_aggregate(
            u,
            alpha,
            self.sim_beta,
            key=key,
            value=value,
            heads=self.heads,
            fold=self.fold,
            centroids=self.centroids,
            assignment=self.assignment,
            anchors=positions,
        )

    def _weigh(self, centroids: Tensor, x_conv: Callable[[Tensor], Tensor]) -> Tensor:
        """Scans along each region's centroids, (batch, heads, regions, K, d)."""
        u = centroids.flatten(0, 2).mT
        x_proj, dt_proj = like(u, self.x_proj_weight, self.dt_projs_weight)
        projected = x_conv(x_proj.expand(u.shape[0], -1, -1).bmm(u))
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
        diffused = _diffuse_each_head(self._weigh(centroids, self.x_conv), assignment)
        y = self._close(self.proj(diffused), z).movedim(-1, 1)
        # A copy, as a hook may hold the result too, and FSDP loses its own hook on a view.
        return y.clone() if residual is None else residual + y, assignment

    def _fused(
        self, x: Tensor, residual: Tensor | None, weights: list[Affine]
    ) -> tuple[Tensor, Assignment]:
        shell, (f, v, taps, (proj, shift)) = FusedShell(weights, self.out_norm.eps), weights[4:]
        with recycling():
            centroids, assignment = self._aggregate(shell.open(x), f, v)
            weighed = in_full_precision(self._weigh, centroids, functools.partial(_convolve, *taps))
            y = diffuse_and_project(weighed, assignment, proj)
            return shell.close(y, x, shift, residual), assignment

    def forward(
        self, x: Tensor, *, residual: Tensor | None = None, return_assignment: bool = False
    ) -> Any:
        """Adds `residual` to the result, and with `return_assignment` returns that too."""
        weights = self._shortcut.weights(self)
        check_map("x", x, self.d_model if weights else "channels")
        y, assignment = self._fused(x, residual, weights) if weights else self._plain(x, residual)
        return (y, assignment) if return_assignment else y
