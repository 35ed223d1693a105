"""Each op with random arguments of given sizes, for checks, benchmarks and tests."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from scanfuse.dispatch.torch_private import tree_flatten, tree_unflatten
from scanfuse.models import MambaSR
from scanfuse.models.mambasr import output_size
from scanfuse.nn import FFTConv
from scanfuse.ops import modulator
from scanfuse.ops.cluster import functions as cluster
from scanfuse.ops.conv import depthwise
from scanfuse.ops.conv.conv3x3 import conv3x3 as run_conv3x3
from scanfuse.ops.conv.pointwise import pointwise as run_pointwise
from scanfuse.ops.fourier import conv_block as fft_conv
from scanfuse.ops.fourier import unit as fourier
from scanfuse.ops.head import folding as head
from scanfuse.ops.norm import channel as norm
from scanfuse.ops.norm.gate import norm_gate as run_norm_gate
from scanfuse.ops.scan import scan_1d as scan
from scanfuse.ops.scan import scan_2d

Shape = tuple[int, int, int, int]  # (batch, channels, H, W)
SMALL = (2, 20, 5, 7)


@dataclass
class Call:
    family: str  # of the kernels that it needs
    function: Callable[..., Any]
    tensors: dict[str, Tensor]

    def run(self, tensors: dict[str, Tensor] | None = None) -> list[Tensor]:
        result = self.function(**(self.tensors if tensors is None else tensors))
        return list(result) if isinstance(result, tuple) else [result]


def _map(shape: Shape, channels: int | None = None) -> Tensor:
    return torch.randn(shape[0], *shape[2:], channels or shape[1]).permute(0, 3, 1, 2)


def _weight(*shape: int, inputs: int | None = None) -> Tensor:
    return torch.randn(shape) / math.sqrt(inputs or math.prod(shape[1:]))


def _rates(channels: int, states: int) -> Tensor:
    return -torch.empty(channels, states).uniform_(0.2, 8)


def selective_scan_2d(
    shape: Shape = SMALL, states: int = 5, rank: int = 3, orders: Tensor | None = None
) -> Call:
    channels, count = shape[1], 4 if orders is None else orders.shape[-2]
    tensors = {
        "x": _map(shape),
        "x_proj_weight": _weight(count, rank + 2 * states, channels, inputs=channels),
        "dt_proj_weight": _weight(count, channels, rank, inputs=rank),
        "dt_bias": torch.empty(count, channels).uniform_(-4, 0),
        "A": _rates(count * channels, states),
        "D": torch.randn(count * channels),
    }
    return Call(
        "scan_forward",
        scan_2d.selective_scan_2d,
        tensors | ({} if orders is None else {"orders": orders}),
    )


def selective_scan(
    shape: Shape = SMALL,
    states: int = 5,
    groups: tuple[int | None, int | None] = (1, 1),
    extras: tuple[str, ...] = ("D", "z", "delta_bias", "initial_state"),
    softplus: bool = True,
) -> Call:
    """`groups` are B's and C's, or None for one that is constant in time."""
    batch, channels, length = shape[0], shape[1], shape[2] * shape[3]
    B, C = (
        torch.randn((channels, states) if n is None else (batch, n, states, length)) for n in groups
    )
    optional = {
        "D": lambda: torch.randn(channels),
        "z": lambda: torch.randn(batch, channels, length),
        "delta_bias": lambda: torch.rand(channels) * (-4 if softplus else 0.1),
        "initial_state": lambda: torch.randn(batch, channels, states),
    }
    u, delta = torch.randn(batch, channels, length), torch.rand(batch, channels, length) / 2
    tensors = {"u": u, "delta": delta, "A": _rates(channels, states), "B": B, "C": C}

    def run(**given: Any) -> Any:
        last = "initial_state" in given
        return scan.selective_scan(**given, delta_softplus=softplus, return_last_state=last)

    return Call("scan_forward", run, tensors | {name: optional[name]() for name in extras})


def clusters(shape: Shape = SMALL, heads: int = 2, depth: int | None = 6, **settings: Any) -> Call:
    """Aggregates, and diffuses the centroids. Without a depth there is no key and no value."""
    tensors = {"x": _map(shape) + 0.5, "alpha": torch.tensor(2.0), "beta": torch.tensor(-0.3)}
    for name in ("key", "value") if depth else ():
        rows = heads * (depth or 0)
        tensors |= {name: _weight(rows, shape[1]), f"{name}_bias": torch.randn(rows) + 1}
    if settings.get("assignment") == "soft":
        tensors["alpha"] *= shape[2] * shape[3] / settings.get("fold", 1) ** 2 / 4

    def run(x: Tensor, alpha: Tensor, beta: Tensor, **weights: Tensor) -> tuple[Tensor, Tensor]:
        pairs: Any = {
            n: (weights[n], weights[f"{n}_bias"]) for n in ("key", "value") if n in weights
        }
        placed: Any = {n: t.to(x.device) for n, t in settings.items() if isinstance(t, Tensor)}
        centroids, assignment = cluster.cluster_aggregate(
            x, alpha, beta, heads=heads, **pairs, **settings | placed
        )
        return centroids, cluster.cluster_diffuse(centroids, assignment)

    return Call("cluster_match", run, tensors)


def fourier_unit(shape: Shape = SMALL, outputs: int | None = None, bias: bool = True) -> Call:
    rows = 2 * (outputs or shape[1])
    tensors = {"x": _map(shape), "weight": _weight(rows, 2 * shape[1])}
    return Call(
        "fourier_forward",
        fourier.fourier_unit,
        tensors | ({"bias": torch.randn(rows)} if bias else {}),
    )


def fft_conv_block(shape: Shape = SMALL) -> Call:
    return Call(
        "fourier_forward",
        fft_conv.fft_conv_block,
        {"x": _map(shape), **FFTConv(shape[1]).state_dict()},
    )


def gated_ffn(
    shape: Shape = SMALL, hidden: int = 21, outputs: int | None = None, normed: bool = True
) -> Call:
    """With a residual, unless it has its own number of outputs."""
    tensors = {
        "x": _map(shape),
        "in_weight": _weight(2 * hidden, shape[1]),
        "depthwise_weight": _weight(2 * hidden, 1, 3, 3),
        "out_weight": _weight(outputs or shape[1], hidden),
    }

    def run(scale: Any = None, shift: Any = None, **given: Any) -> Tensor:
        return depthwise.gated_ffn(
            **given, norm=(scale, shift) if normed else None, residual=not outputs
        )

    return Call("depthwise_forward", run, tensors | (_affine(shape[1]) if normed else {}))


def _affine(channels: int) -> dict[str, Tensor]:
    return {"scale": torch.rand(channels) + 0.5, "shift": torch.randn(channels)}


def depthwise_silu(shape: Shape = SMALL, wide: int = 35) -> Call:
    first = {"x": _map(shape), "in_weight": _weight(wide, shape[1]), "in_bias": torch.randn(wide)}
    second = {"weight": _weight(wide, 1, 3, 3), "bias": torch.randn(wide)}
    return Call("depthwise_forward", depthwise.depthwise_silu, first | second)


def channel_norm(shape: Shape = SMALL, centred: bool = True) -> Call:
    def run(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
        return norm.channel_norm(x, scale, shift, centred=centred, eps=1e-5)

    return Call("channel_norm", run, {"x": _map(shape), **_affine(shape[1])})


def norm_gate(shape: Shape = SMALL, wide: int = 35) -> Call:
    tensors = {"y": _map(shape, wide), "x": _map(shape), "residual": _map(shape), **_affine(wide)}
    tensors |= {
        "gate": _weight(wide, shape[1]),
        "gate_bias": torch.randn(wide),
        "offset": torch.randn(wide),
    }
    tensors |= {"out": _weight(shape[1], wide), "out_bias": torch.randn(shape[1])}

    def run(**t: Any) -> Tensor:
        layer = t["scale"], t["shift"], 1e-5
        matrices = (t["gate"], t["gate_bias"]), (t["out"], t["out_bias"])
        return run_norm_gate(
            t["y"], t["x"], layer, *matrices, shift=t["offset"], residual=t["residual"]
        )

    return Call("norm_gate", run, tensors)


def conv3x3(shape: Shape = SMALL, outputs: int = 19) -> Call:
    tensors = {
        "x": _map(shape),
        "weight": _weight(outputs, shape[1], 3, 3),
        "bias": torch.randn(outputs),
    }
    return Call("conv3x3", run_conv3x3, tensors | {"residual": _map(shape, outputs)})


def pointwise(shape: Shape = SMALL, outputs: int = 19, per_item: bool = False) -> Call:
    inputs = shape[1] + 3
    weight = _weight(*shape[:per_item], outputs, inputs, inputs=inputs)
    tensors = {"x": _map(shape), "weight": weight, "bias": torch.randn(outputs)}
    maps = {"other": _map(shape, 3), "residual": _map(shape, outputs)}
    return Call("pointwise", run_pointwise, tensors | maps)


def modulate(shape: Shape = SMALL) -> Call:
    channels = shape[1]
    tensors = {"x": _map(shape), "squeeze": _weight(3, channels), "excite": _weight(channels, 3)}
    tensors |= {
        "spatial": _weight(1, 2, 7, 7),
        "first": _weight(channels, channels),
        "second": _weight(channels, channels),
    }

    def run(first: Tensor, second: Tensor, bias: Tensor, **given: Tensor) -> Tensor:
        x, squeeze, excite, spatial = given.values()
        return modulator.modulate(x, squeeze, excite, spatial, (first, bias), (second, bias), x)

    return Call("modulator_gates", run, tensors | {"bias": torch.randn(channels)})


def streamed_head(
    shape: Shape = SMALL,
    scale: float = 2.3,
    width: int = 24,
    heads: int = 2,
    budget: int = head.MEMORY_BUDGET,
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
        return head.head(features, size, tree_unflatten(list(given.values()), layout), budget)

    named = {
        f"weight {i}": (w + 0.1 * w.abs().max().clamp(min=0.1) * torch.randn_like(w)).detach()
        for i, w in enumerate(weights)
    }
    return Call("head_output", run, {"features": _map(shape), **named})


CALLS: dict[str, Callable[..., Call]] = {
    "selective_scan_2d": selective_scan_2d,
    "selective_scan": selective_scan,
    "clusters, hard": lambda shape=SMALL: clusters(shape, fold=2),
    "clusters, soft": lambda shape=SMALL: clusters(shape, assignment="soft"),
    "fourier_unit": fourier_unit,
    "fft_conv_block": fft_conv_block,
    "gated_ffn": gated_ffn,
    "depthwise_silu": depthwise_silu,
    "channel_norm": channel_norm,
    "norm_gate": norm_gate,
    "pointwise": pointwise,
    "conv3x3": conv3x3,
    "modulator": modulate,
    "head": streamed_head,
}
