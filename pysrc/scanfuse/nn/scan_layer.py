"""What surrounds the scan in SS2D and in ClusterScan, and the scan's own parameters."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse.dispatch.checks import check_choice, check_positive
from scanfuse.dispatch.precision import compute_dtype
from scanfuse.nn.parts import affine
from scanfuse.ops.conv.depthwise import depthwise_silu
from scanfuse.ops.norm.gate import norm_gate


def initial_step_bias(
    shape: tuple[int, ...], low: float, high: float, floor: float, device: Any = None
) -> Tensor:
    """A bias whose softplus is log-uniform in [low, high]."""
    step = torch.empty(shape, device=device).uniform_(math.log(low), math.log(high))
    return step.exp().clamp(min=floor).expm1().log()


def initial_log_rates(channels: int, states: int, device: Any = None) -> Tensor:
    return torch.arange(1.0, states + 1, device=device).log().repeat(channels, 1)


def initial_step_weight(shape: tuple[int, ...], kind: str, scale: float, **factory: Any) -> Tensor:
    check_choice("dt_init", kind, ("random", "constant"))
    weight, bound = torch.empty(shape, **factory), scale / math.sqrt(shape[-1])
    return weight.uniform_(-bound, bound) if kind == "random" else weight.fill_(bound)


def exempt_from_decay(values: Tensor) -> nn.Parameter:
    """With the mark by which Mamba's training scripts know such a parameter."""
    parameter: Any = nn.Parameter(values)
    parameter._no_weight_decay = True
    return parameter


class ScanLayer(nn.Module):
    def __init__(
        self,
        dim: int,
        inner: int,
        directions: int,
        states: int,
        rank: int,
        d_conv: int = 3,
        dt_range: tuple[float, float, float] = (0.001, 0.1, 1e-4),
        dt_init: str = "random",
        dt_scale: float = 1.0,
        conv_bias: bool = True,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        sizes = {"the width": dim, "the inner width": inner, "d_state": states, "dt_rank": rank}
        for name, size in sizes.items():
            check_positive(name, size)
        if d_conv % 2 == 0:
            raise ValueError(f"d_conv must be odd, got {d_conv}")
        self.d_model, self.d_inner, self.d_state, self.dt_rank = dim, inner, states, rank
        factory = {"device": device, "dtype": dtype}
        projection = torch.empty(directions, rank + 2 * states, inner, **factory)
        self.x_proj_weight = nn.Parameter(projection.uniform_(-(inner**-0.5), inner**-0.5))
        step_weight = initial_step_weight((directions, inner, rank), dt_init, dt_scale, **factory)
        self.dt_projs_weight = nn.Parameter(step_weight)
        step_bias = initial_step_bias((directions, inner), *dt_range, device)
        self.dt_projs_bias = nn.Parameter(step_bias.to(step_weight.dtype))
        self.A_logs = exempt_from_decay(initial_log_rates(directions * inner, states, device))
        self.Ds = exempt_from_decay(torch.ones(directions * inner, device=device))
        self.in_proj = nn.Linear(dim, 2 * inner, bias, **factory)
        self.conv2d = nn.Conv2d(
            inner, inner, d_conv, padding=d_conv // 2, groups=inner, bias=conv_bias, **factory
        )
        self.out_norm = nn.LayerNorm(inner, **factory)
        self.out_proj = nn.Linear(inner, dim, bias, **factory)


def rates(logs: Tensor) -> Tensor:
    return -logs.to(compute_dtype(logs)).exp()


# These take any layer with the parameters of ScanLayer, other projects' too.


def _half_of_in_proj(layer: Any, half: int) -> tuple[Tensor, Tensor | None]:
    weight, bias = affine(layer.in_proj)
    return weight.chunk(2)[half], None if bias is None else bias.chunk(2)[half]


def open_layer(layer: Any, x: Tensor) -> Tensor:
    return depthwise_silu(x, *_half_of_in_proj(layer, 0), *affine(layer.conv2d))


def close_layer(
    layer: Any, y: Tensor, x: Tensor, shift: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    gate, out = _half_of_in_proj(layer, 1), affine(layer.out_proj)
    norm = *affine(layer.out_norm), layer.out_norm.eps
    return norm_gate(y, x, norm, gate, out, shift=shift, residual=residual)
