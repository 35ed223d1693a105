"""The gated FFN and the other convolutions."""

import functools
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
    random_affine,
    random_map,
    random_weight,
    record,
)
from scanfuse.ops.conv import causal, depthwise, resample
from scanfuse.ops.conv.conv3x3 import conv3x3 as run_conv3x3
from scanfuse.ops.conv.pointwise import pointwise as run_pointwise
from scanfuse.reference.paths import Path


@record(
    Workload("ffn", "", (1, 32, 544, 960), draw=layer(nn.GatedFFN)),
    Workload("ffn", "", (1, 128, 270, 480), draw=layer(nn.GatedFFN)),
    hidden=range(1, 71),
    outputs=[None] * 20 + [*range(1, 41)],
    normed=[False, True],
)
def gated_ffn(
    shape: Shape = SMALL, hidden: int = 21, outputs: int | None = None, normed: bool = True
) -> Call:
    """With a residual, unless it has its own number of outputs."""
    tensors = {
        "x": random_map(shape),
        "in_weight": random_weight(2 * hidden, shape[1]),
        "depthwise_weight": random_weight(2 * hidden, 1, 3, 3),
        "out_weight": random_weight(outputs or shape[1], hidden),
    }

    def run(scale: Any = None, shift: Any = None, **given: Any) -> Tensor:
        return depthwise.gated_ffn(
            **given, norm=(scale, shift) if normed else None, residual=not outputs
        )

    return Call("depthwise_forward", run, tensors | (random_affine(shape[1]) if normed else {}))


@record(wide=range(1, 71))
def depthwise_silu(shape: Shape = SMALL, wide: int = 35) -> Call:
    first = {
        "x": random_map(shape),
        "in_weight": random_weight(wide, shape[1]),
        "in_bias": torch.randn(wide),
    }
    second = {"weight": random_weight(wide, 1, 3, 3), "bias": torch.randn(wide)}
    return Call("depthwise_forward", depthwise.depthwise_silu, first | second)


@record(outputs=range(1, 71), per_item=[False, True])
def pointwise(shape: Shape = SMALL, outputs: int = 19, per_item: bool = False) -> Call:
    inputs = shape[1] + 3
    weight = random_weight(*shape[:per_item], outputs, inputs, inputs=inputs)
    tensors = {"x": random_map(shape), "weight": weight, "bias": torch.randn(outputs)}
    maps = {"other": random_map(shape, 3), "residual": random_map(shape, outputs)}
    return Call("pointwise", run_pointwise, tensors | maps)


@record(outputs=range(1, 71))
def conv3x3(shape: Shape = SMALL, outputs: int = 19) -> Call:
    tensors = {
        "x": random_map(shape),
        "weight": random_weight(outputs, shape[1], 3, 3),
        "bias": torch.randn(outputs),
    }
    return Call("conv3x3", run_conv3x3, tensors | {"residual": random_map(shape, outputs)})


@record(width=range(1, 8), silu=[False, True], reverse=[False, True], sliced=[False, True])
def causal_conv(
    shape: Shape = SMALL,
    width: int = 4,
    silu: bool = True,
    reverse: bool = True,
    sliced: bool = True,
) -> Call:
    tensors = {"x": random_map(shape).flatten(2), "weight": random_weight(shape[1], width)}
    path = Path(reverse, shape[2] if sliced else 1)
    run = functools.partial(causal.causal_conv, silu=silu, path=path)
    return Call("causal_conv", run, tensors | {"bias": torch.randn(shape[1])})


@record(
    checked={"up and down": {}, "up and down, with 3×3s": {"folded": True}},
    large=range(1, 41),
    folded=[False, True],
)
def up_and_down(shape: Shape = SMALL, large: int = 3, folded: bool = False) -> Call:
    """C²SSM's steps between its levels; or its last step, and then its first."""
    (batch, channels, height, width), between = shape, 5 if folded else large
    weights = {"up": (4 * between, channels, 1, 1), "down": (channels, 4 * between, 1, 1)}
    if folded:
        weights |= {"last": (large, between, 3, 3), "first": (between, large, 3, 3)}
    tensors = {"x": random_map(shape)}
    for name, sides in weights.items():
        tensors |= {name: random_weight(*sides), f"{name}_bias": torch.randn(sides[0])}
    if folded:
        tensors["image"] = torch.randn(batch, large, 2 * height, 2 * width)

    def run(x: Tensor, **given: Tensor) -> Tensor:
        up, down, *convs = ((given[name], given[f"{name}_bias"]) for name in weights)
        if not folded:
            return resample.down(resample.up(x, *up), *down)
        image = resample.up_then_conv(x, up, convs[0], given["image"])
        return resample.conv_then_down(image, convs[1], down)

    return Call("shrink", run, tensors, rounds_inside=True)
