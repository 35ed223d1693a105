"""Cluster aggregation with score diffusion, and the scan over centroids."""

from typing import Any

import torch
from torch import Tensor

from scanfuse import nn
from scanfuse.measure.samples.record import (
    SMALL,
    Call,
    Shape,
    Workload,
    layer,
    random_map,
    random_weight,
    record,
)
from scanfuse.ops.cluster import functions as cluster
from scanfuse.ops.cluster import scan


@record(
    Workload(
        "cluster",
        "ClusterScan",
        (1, 32, 544, 960),
        settings={"fold": 4},
        draw=layer(nn.ClusterScan),
    ),
    checked={"clusters, hard": {"fold": 2}, "clusters, soft": {"assignment": "soft"}},
    heads=range(1, 4),
    depth=range(6, 21),
    fold=range(1, 4),
    centroids=[(i, j) for i in range(1, 4) for j in range(1, 4)],
    assignment=["hard", "soft"],
)
def clusters(shape: Shape = SMALL, heads: int = 2, depth: int | None = 6, **settings: Any) -> Call:
    """Aggregates, and diffuses the centroids. Without a depth there is no key and no value."""
    tensors = {"x": random_map(shape) + 0.5, "alpha": torch.tensor(2.0), "beta": torch.tensor(-0.3)}
    for name in ("key", "value") if depth else ():
        rows = heads * (depth or 0)
        tensors |= {name: random_weight(rows, shape[1]), f"{name}_bias": torch.randn(rows) + 1}
    if settings.get("assignment") == "soft" and not settings.get("scale_alpha"):
        tensors["alpha"] *= shape[2] * shape[3] / settings.get("fold", 1) ** 2 / 4
    elif settings.get("scale_alpha"):
        tensors["alpha"] /= 4

    def run(x: Tensor, alpha: Tensor, beta: Tensor, **weights: Tensor) -> tuple[Tensor, Tensor]:
        pairs: Any = {
            n: (weights[n], weights[f"{n}_bias"]) for n in ("key", "value") if n in weights
        }
        placed: Any = {n: t.to(x.device) for n, t in settings.items() if isinstance(t, Tensor)}
        centroids, assignment = cluster.cluster_aggregate(
            x, alpha, beta, heads=heads, **pairs, **settings | placed
        )
        return centroids, cluster.cluster_diffuse(centroids, assignment)

    return Call("cluster_assign", run, tensors)


@record(checked={"centroid scan": {}}, states=range(1, 10), rank=range(1, 6))
def centroid_scan(shape: Shape = SMALL, states: int = 8, rank: int = 2) -> Call:
    """Each row of the map is a sequence."""
    depth, width = shape[1], rank + 2 * states
    tensors = {
        "x": random_map(shape),
        "x_proj": random_weight(1, width, depth, inputs=depth),
        "taps": random_weight(width, 1, 7),
        "taps_bias": torch.randn(width),
        "dt_proj": random_weight(1, depth, rank, inputs=rank),
        "dt_bias": torch.randn(1, depth) - 2,
        "A_logs": torch.randn(depth, states),
        "D": torch.randn(depth),
    }

    def run(x: Tensor, **weights: Tensor) -> Tensor:
        rows = x.permute(0, 2, 3, 1)
        y = scan.centroid_scan(rows.flatten(0, 1), scan.Weights(**weights))
        return y.view(rows.shape).to(x.dtype)

    return Call("centroid_steps", run, tensors)
