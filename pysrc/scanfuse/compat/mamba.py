"""The 1D Mamba block, with mamba_ssm's arguments and parameter names."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.compat.scans import selective_scan_fn
from scanfuse.dispatch.checks import check
from scanfuse.nn import scan_layer
from scanfuse.nn.shortcut import Shortcut


class Mamba(nn.Module):
    """Maps (batch, L, d_model) to the same. It has no cache for generating step by step."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        inner, factory = int(expand * d_model), {"device": device, "dtype": dtype}
        rank: Any = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        self.d_model, self.d_inner, self.d_state, self.dt_rank = d_model, inner, d_state, rank
        self.d_conv = d_conv
        self.expand = expand
        self.layer_idx = layer_idx
        self.use_fast_path = use_fast_path
        self.A_log = scan_layer.exempt_from_decay(
            scan_layer.initial_log_rates(inner, d_state, device)
        )
        self.D = scan_layer.exempt_from_decay(scan_layer.initial_skips(inner, device))
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **factory)
        self.conv1d = nn.Conv1d(
            inner, inner, d_conv, padding=d_conv - 1, groups=inner, bias=conv_bias, **factory
        )
        self.activation, self.act = "silu", nn.SiLU()
        self.x_proj = nn.Linear(inner, rank + 2 * d_state, False, **factory)
        self.dt_proj = nn.Linear(rank, inner, **factory)
        with torch.no_grad():
            self.dt_proj.weight.copy_(
                scan_layer.initial_step_weight((inner, rank), dt_init, dt_scale, device=device)
            )
            self.dt_proj.bias.copy_(
                scan_layer.initial_step_bias((inner,), dt_min, dt_max, dt_init_floor, device)
            )
        vars(self.dt_proj.bias)["_no_reinit"] = True  # which Mamba's training scripts look for
        self.out_proj = nn.Linear(inner, d_model, bias, **factory)
        self._conv1d, self._dt_proj = Shortcut(self, "conv1d"), Shortcut(self, "dt_proj")

    def _convolve(self, x: Tensor) -> Tensor:
        if not (weights := self._conv1d.weights(self)):
            return self.conv1d(x)
        (taps, bias), *_ = weights  # as a 2D convolution, which keeps the channels last
        padding = 0, taps.shape[2] - 1
        return F.conv2d(x[:, :, None], taps[:, :, None], bias, 1, padding, 1, len(taps))[:, :, 0]

    def _steps(self, r: Tensor) -> tuple[Tensor, Tensor | None]:
        """Δ before its softplus, and a bias that the scan is to add in float32."""
        if weights := self._dt_proj.weights(self):
            return F.linear(r, weights[0][0]), weights[0][1]
        return self.dt_proj(r), None

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:
        if inference_params is not None:
            raise NotImplementedError(
                "scanfuse's Mamba takes whole sequences: inference_params must be None"
            )
        check("hidden_states", hidden_states, ("batch", "L", self.d_model))
        x, z = self.in_proj(hidden_states).mT.chunk(2, 1)
        u = self.act(self._convolve(x)[..., : z.shape[2]])
        r, B, C = self.x_proj(u.mT).split([self.dt_rank, self.d_state, self.d_state], 2)
        (delta, bias), A = self._steps(r), scan_layer.rates(self.A_log)
        y = selective_scan_fn(u, delta.mT, A, B.mT, C.mT, self.D, z, bias, True)
        return self.out_proj(y.mT)
