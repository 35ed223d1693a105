"""MambaSR's head."""

import torch
from torch import Tensor

from scanfuse.dispatch.torch_private import tree_flatten, tree_unflatten
from scanfuse.measure.samples.record import SMALL, Call, Shape, Workload, random_map, record
from scanfuse.models.mambasr import MambaSR, output_size
from scanfuse.ops.head import folding


@record(
    Workload("head", "×4", (1, 64, 64, 96), {"scale": 4, "width": 256, "heads": 16}),
    checked={"head": {}},
    scale=[step / 20 for step in range(12, 81)],
    heads=[1, 2, 3],
)
def streamed_head(
    shape: Shape = SMALL,
    scale: float = 2.3,
    width: int = 24,
    heads: int = 2,
    budget: int = folding.MEMORY_BUDGET,
) -> Call:
    model = MambaSR(
        groups=0,
        width=shape[1],
        encoder_blocks=1,
        head_width=width,
        heads=heads,
        hidden_width=width,
    )
    weights, layout = tree_flatten(model.head_weights())
    size = output_size(shape[2:], scale)

    def run(features: Tensor, **given: Tensor) -> Tensor:
        return folding.head(features, size, tree_unflatten(list(given.values()), layout), budget)

    named = {
        f"weight {i}": (w + 0.1 * w.abs().max().clamp(min=0.1) * torch.randn_like(w)).detach()
        for i, w in enumerate(weights)
    }
    return Call("head_output", run, {"features": random_map(shape), **named})
