"""MambaSR's head."""

from collections.abc import Callable

import torch
from torch import Tensor

from scanfuse.dispatch.torch_private import tree_flatten, tree_unflatten
from scanfuse.measure.samples.record import SMALL, Call, Shape, Workload, random_map, record
from scanfuse.models.mambasr import MambaSR, output_size
from scanfuse.ops.head import folding
from scanfuse.reference.head import Head


def _call(run: Callable[[Tensor, Head], Tensor], shape: Shape, width: int, heads: int) -> Call:
    model = MambaSR(
        groups=0,
        width=shape[1],
        encoder_blocks=1,
        head_width=width,
        heads=heads,
        hidden_width=width,
    )
    weights, layout = tree_flatten(model.head_weights())

    def call(features: Tensor, **given: Tensor) -> Tensor:
        return run(features, tree_unflatten(list(given.values()), layout))

    named = {
        f"weight {i}": (w + 0.1 * w.abs().max().clamp(min=0.1) * torch.randn_like(w)).detach()
        for i, w in enumerate(weights)
    }
    return Call("head_output", call, {"features": random_map(shape), **named})


@record(
    Workload("head", "×4", (1, 64, 64, 96), {"scale": 4, "width": 256, "heads": 16}),
    checked={"head": {}},
    scale=[step / 20 for step in range(12, 81)],
    heads=[1, 2, 3],
)
def streamed_head(
    shape: Shape = SMALL,
    scale: float = 2.5,
    width: int = 24,
    heads: int = 2,
    budget: int = folding.MEMORY_BUDGET,
) -> Call:
    size = output_size(shape[2:], scale)
    return _call(lambda x, weights: folding.head(x, size, weights, budget), shape, width, heads)


@record(checked={"head at queries": {}}, count=[2, 40, 150], heads=[1, 2, 3])
def head_at_queries(shape: Shape = SMALL, count: int = 30, width: int = 24, heads: int = 2) -> Call:
    """Each item has its own output size."""

    def run(features: Tensor, weights: Head) -> Tensor:
        items = torch.arange(features.shape[0], device=features.device)[:, None]
        sizes = torch.cat([2 * shape[2] + 5 * items, 3 * shape[3] - items % 2], 1)
        steps = torch.arange(2 * count, device=features.device).view(count, 2)
        queries = (571 * steps + items[..., None]) ** 2 % 1009 % sizes[:, None]
        return folding.head_at(features, queries, sizes, weights)

    return _call(run, shape, width, heads)
