"""What surrounds the scan in SS2D and in ClusterScan, and the scan's own parameters."""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.dispatch.checks import check_choice, check_positive
from scanfuse.dispatch.precision import compute_dtype
from scanfuse.dispatch.torch_private import as_no_view
from scanfuse.nn.shortcut import Affine
from scanfuse.ops.conv.depthwise import depthwise_silu
from scanfuse.ops.norm.gate import norm_gate

SHELL = "in_proj", "conv2d", "act", "out_norm", "out_proj"


def _wide(device: Any) -> dict[str, Any]:
    """The scan's own constants are never made in half precision."""
    dtype = torch.promote_types(torch.get_default_dtype(), torch.float32)
    return {"device": device, "dtype": dtype}


def initial_step_bias(
    shape: tuple[int, ...], low: float, high: float, floor: float, device: Any = None
) -> Tensor:
    """A bias whose softplus is log-uniform in [low, high]."""
    if not 0 < low <= high < math.inf:
        raise ValueError(f"dt_min and dt_max must be positive and in order, got {low} and {high}")
    step = torch.empty(shape, **_wide(device)).uniform_(math.log(low), math.log(high))
    step = step.exp().clamp(min=floor)
    return step + (-(-step).expm1()).log()  # log(exp(step) − 1), which would overflow


def initial_log_rates(channels: int, states: int, device: Any = None) -> Tensor:
    return torch.arange(1, states + 1, **_wide(device)).log().repeat(channels, 1)


def initial_skips(channels: int, device: Any = None) -> Tensor:
    return torch.ones(channels, **_wide(device))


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
    """`out_proj(out_norm(scan(act(conv2d(u)))) · SiLU(z))`, where `(u, z) = in_proj(x)`."""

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
        self.Ds = exempt_from_decay(initial_skips(directions * inner, device))
        self.in_proj = nn.Linear(dim, 2 * inner, bias, **factory)
        self.conv2d = nn.Conv2d(
            inner, inner, d_conv, padding=d_conv // 2, groups=inner, bias=conv_bias, **factory
        )
        self.act = nn.SiLU()
        self.out_norm = nn.LayerNorm(inner, **factory)
        self.out_proj = nn.Linear(inner, dim, bias, **factory)

    def _open(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From (batch, H, W, dim): the scan's input (batch, inner, H, W), and z."""
        u, z = self.in_proj(x).chunk(2, -1)
        return self.act(self.conv2d(u.movedim(-1, 1))), z

    def _close(self, y: Tensor, z: Tensor) -> Tensor:
        """From the scan's result (batch, inner, H, W) to (batch, H, W, dim)."""
        y, dtype = y.movedim(1, -1), self.x_proj_weight.dtype
        if dtype == torch.float16 and isinstance(self.out_norm, nn.LayerNorm | nn.RMSNorm):
            # Scales only the pixels that float16 could not hold, and the norm undoes that.
            y = y / (y.detach().abs().amax(-1, True) / torch.finfo(dtype).max).clamp(min=1)
        return self.out_proj(self.out_norm(y.to(dtype)) * F.silu(z))


def rates(logs: Tensor) -> Tensor:
    return -logs.to(compute_dtype(logs)).exp()


class FusedShell:
    """The fused ops on either side of the scan, for the weights of a shortcut over `SHELL`. Maps
    are (batch, channels, H, W)."""

    def __init__(self, weights: list[Affine], eps: float) -> None:
        (weight, bias), self.conv, norm, self.out = weights[:4]
        biases = (None, None) if bias is None else bias.chunk(2)
        self.u, self.z = zip(weight.chunk(2), biases, strict=True)
        self.norm = *norm, eps

    def open(self, x: Tensor) -> Tensor:
        return depthwise_silu(x, *self.u, *self.conv)

    def close(
        self, y: Tensor, x: Tensor, shift: Tensor | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return norm_gate(y, x, self.norm, self.z, self.out, shift=shift, residual=residual)

    def around(self, scan: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """The whole layer, on (batch, H, W, dim)."""
        x = x.permute(0, 3, 1, 2)
        return as_no_view(self.close(scan(self.open(x)), x).permute(0, 2, 3, 1))
