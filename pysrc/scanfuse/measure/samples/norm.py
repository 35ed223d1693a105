"""The norms over channels."""

from typing import Any

import torch
from torch import Tensor

from scanfuse.measure.samples.record import (
    SMALL,
    Call,
    Shape,
    random_affine,
    random_map,
    random_weight,
    record,
)
from scanfuse.ops.norm import channel, gate


@record(centred=[False, True])
def channel_norm(shape: Shape = SMALL, centred: bool = True) -> Call:
    def run(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return channel.channel_norm(x, scale, shift, centred=centred, eps=1e-5)

    return Call("channel_norm", run, {"x": random_map(shape), **random_affine(shape[1])})


@record(wide=range(4, 71))
def norm_gate(shape: Shape = SMALL, wide: int = 35) -> Call:
    tensors = {
        "y": random_map(shape, wide),
        "x": random_map(shape),
        "residual": random_map(shape),
        **random_affine(wide),
    }
    tensors |= {
        "gate": random_weight(wide, shape[1]),
        "gate_bias": torch.randn(wide),
        "offset": torch.randn(wide),
    }
    tensors |= {"out": random_weight(shape[1], wide), "out_bias": torch.randn(shape[1])}

    def run(**t: Any) -> Tensor:
        layer = t["scale"], t["shift"], 1e-5
        matrices = (t["gate"], t["gate_bias"]), (t["out"], t["out_bias"])
        return gate.norm_gate(
            t["y"], t["x"], layer, *matrices, shift=t["offset"], residual=t["residual"]
        )

    return Call("norm_gate", run, tensors)
