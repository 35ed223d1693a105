"""The four-direction scan layer of MambaIR and MambaSR."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.dispatch.checks import check
from scanfuse.nn.scan_layer import ScanLayer, close_layer, open_layer, rates
from scanfuse.ops.scan.scan_2d import selective_scan_2d


def with_range(x: Tensor) -> Tensor:
    """The scan can exceed float16's range until it is normalised."""
    return x.float() if x.dtype == torch.float16 else x


class SS2D(ScanLayer):
    """Maps (batch, H, W, d_model) to the same. It takes MambaIR's arguments and checkpoints, and
    like that class it ignores other keywords."""

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 3,
        expand: float = 2.0,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        dropout: float = 0.0,
        conv_bias: bool = True,
        bias: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        rank: Any = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        steps = (dt_min, dt_max, dt_init_floor), dt_init, dt_scale
        sizes = d_model, int(expand * d_model), 4, d_state, rank, d_conv
        super().__init__(*sizes, *steps, conv_bias, bias, device, dtype)
        self.dropout = dropout

    def forward(self, x: Tensor, **_: Any) -> Tensor:
        check("x", x, ("batch", "H", "W", self.d_model))
        x = x.permute(0, 3, 1, 2)
        y = with_range(open_layer(self, x))
        steps = self.dt_projs_weight, self.dt_projs_bias
        y = selective_scan_2d(y, self.x_proj_weight, *steps, rates(self.A_logs), self.Ds)
        return F.dropout(close_layer(self, y, x).permute(0, 2, 3, 1), self.dropout, self.training)
