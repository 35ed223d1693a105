"""The scans, on the shapes that people run."""

from typing import Any

import torch
from torch import Tensor

from scanfuse import nn, orders
from scanfuse.measure.samples.record import (
    BOTH_WAYS,
    SMALL,
    Call,
    Draw,
    Shape,
    Workload,
    layer,
    random_map,
    random_weight,
    record,
)
from scanfuse.ops.scan import scan_1d, scan_2d
from scanfuse.reference.paths import Path


def _rates(channels: int, states: int) -> Tensor:
    return -torch.empty(channels, states).uniform_(0.2, 8)


def ss2d(**settings: Any) -> Draw:
    return layer(nn.SS2D, lambda m, x: m(x.movedim(1, -1)), **settings)


def _hilbert(shape: Shape) -> Call:
    return selective_scan_2d(shape, 16, 4, orders.hilbert(*shape[2:]))


def _model(
    note: str, shape: Shape, states: int, rank: int, cpu_batch: int | None = None
) -> Workload:
    is_large, settings = shape[0] == 1, {"states": states, "rank": rank}
    training = (False,) if is_large else BOTH_WAYS
    return Workload(
        "scan",
        f"N={states} {note}",
        shape,
        settings,
        None,
        training,
        cpu_batch,
        is_large,
        4 * states,
    )


@record(
    _model("MambaSR", (64, 128, 48, 48), 16, 4, cpu_batch=8),
    _model("MambaIR", (4, 360, 64, 64), 16, 12, cpu_batch=2),
    _model("MambaIR-light", (8, 72, 64, 64), 10, 4),
    _model("VMamba-T", (128, 96, 56, 56), 1, 6, cpu_batch=16),
    _model("VMamba-T", (128, 768, 7, 7), 1, 48, cpu_batch=16),
    _model("vanilla VMamba-T", (128, 768, 14, 14), 16, 24, cpu_batch=8),
    _model("MambaSR to 4K", (1, 128, 540, 960), 16, 4),
    _model("4K", (1, 64, 2160, 3840), 16, 2),
    Workload("ss2d", "", (64, 64, 48, 48), draw=ss2d(), training=BOTH_WAYS, cpu_batch=4),
    Workload("orders", "N=16 Hilbert", (1, 128, 180, 320), draw=_hilbert),
    states=range(1, 21),
    rank=range(1, 19),
)
def selective_scan_2d(
    shape: Shape = SMALL, states: int = 5, rank: int = 3, orders: Tensor | None = None
) -> Call:
    channels, count = shape[1], 4 if orders is None else orders.shape[-2]
    tensors = {
        "x": random_map(shape),
        "x_proj_weight": random_weight(count, rank + 2 * states, channels, inputs=channels),
        "dt_proj_weight": random_weight(count, channels, rank, inputs=rank),
        "dt_bias": torch.empty(count, channels).uniform_(-4, 0),
        "A": _rates(count * channels, states),
        "D": torch.randn(count * channels),
    }
    return Call(
        "scan_forward",
        scan_2d.selective_scan_2d,
        tensors | ({} if orders is None else {"orders": orders}),
    )


@record(
    Workload(
        "scan1d",
        "N=16",
        (8, 512, 32, 64),
        {"states": 16, "extras": ("D", "z", "delta_bias")},
        training=BOTH_WAYS,
        cpu_batch=2,
        states=16,
    ),
    states=range(1, 21),
    groups=[(1, 1), (1, None), (None, 1), (None, None)],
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
        return scan_1d.selective_scan(**given, delta_softplus=softplus, return_last_state=last)

    return Call("scan_forward", run, tensors | {name: optional[name]() for name in extras})


@record(states=range(1, 21), rank=range(1, 19), reverse=[False, True], sliced=[False, True])
def mamba_scan(
    shape: Shape = SMALL, states: int = 5, rank: int = 3, reverse: bool = True, sliced: bool = True
) -> Call:
    """The 1D scan as Mamba's layer calls it: along a path, with Δ made in the kernel."""
    channels, path = shape[1], Path(reverse, shape[2] if sliced else 1)
    widths = {"u": channels, "r": rank, "B": states, "C": states, "z": channels}
    tensors = {name: random_map(shape, width).flatten(2) for name, width in widths.items()}
    tensors |= {"A": _rates(channels, states), "D": torch.randn(channels)}
    tensors |= {"bias": -4 * torch.rand(channels), "dt_weight": random_weight(channels, rank)}

    def run(**t: Tensor) -> Tensor:
        given = (
            *(t[name] for name in ("u", "r", "A", "B", "C", "D", "z", "bias")),
            None,
            t["dt_weight"],
        )
        return scan_1d.scan_as(None, given, True, path=path)[0]

    return Call("scan_forward", run, tensors)
