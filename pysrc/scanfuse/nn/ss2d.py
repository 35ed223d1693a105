"""The four-direction scan layer of MambaIR and MambaSR."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.dispatch.checks import check
from scanfuse.dispatch.precision import in_full_precision, is_autocast
from scanfuse.nn.scan_layer import SHELL, FusedShell, ScanLayer, rates
from scanfuse.nn.shortcut import Shortcut
from scanfuse.ops.scan.scan_2d import selective_scan_2d


class Directions(NamedTuple):
    """What each of the K directions computes at each pixel."""

    delta: Tensor  # (batch, K, d_inner, H, W), after the softplus
    B: Tensor  # (batch, K, d_state, H, W)
    C: Tensor  # (batch, K, d_state, H, W)
    y: Tensor  # (batch, K, d_inner, H, W); the layer goes on with its sum over K


def scan_with_range(u: Tensor, *parameters: Tensor, **options: Any) -> Tensor:
    """The scan can exceed float16's range until it is normalised. Under autocast its result is
    float32, with no float32 copy of u."""
    if u.dtype != torch.float16 or is_autocast(u) or u.is_meta:
        return selective_scan_2d(u, *parameters, **options)
    with torch.autocast(u.device.type, u.dtype):
        return selective_scan_2d(u, *parameters, **options)


def _projections(u: Tensor, x_proj: Tensor, dt_proj: Tensor, dt_bias: Tensor) -> list[Tensor]:
    r, B_and_C = torch.einsum("kjd,bdhw->bkjhw", x_proj, u).tensor_split([dt_proj.shape[2]], 2)
    delta = torch.einsum("kdr,bkrhw->bkdhw", dt_proj, r) + dt_bias[..., None, None]
    return [F.softplus(delta), *B_and_C.chunk(2, 2)]


class SS2D(ScanLayer):
    """Maps (batch, H, W, d_model) to the same. It takes MambaIR's arguments and checkpoints.
    `input_resolution` is among those, and is not used there or here."""

    scan: Callable[..., Tensor] = staticmethod(scan_with_range)  # a benchmark puts a peer's here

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
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        input_resolution: tuple[int, int] | None = None,
    ) -> None:
        rank: Any = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        steps = (dt_min, dt_max, dt_init_floor), dt_init, dt_scale
        sizes = d_model, int(expand * d_model), 4, d_state, rank, d_conv
        super().__init__(*sizes, *steps, conv_bias, bias, device, dtype)
        self.dropout = nn.Dropout(dropout) if dropout else None
        self._shortcut = Shortcut(self, *SHELL)

    def _scan(self, u: Tensor, **options: Any) -> Tensor:
        steps = self.dt_projs_weight, self.dt_projs_bias
        return self.scan(u, self.x_proj_weight, *steps, rates(self.A_logs), self.Ds, **options)

    def _check_orders(self, orders: Tensor | None, x: Tensor) -> None:
        if orders is not None:
            shape = self.dt_projs_bias.shape[0], x.shape[1] * x.shape[2]
            check("orders", orders, shape, (x.shape[0], *shape), dtypes=(torch.int64, torch.int32))

    def forward(self, x: Tensor, orders: Tensor | None = None) -> Tensor:
        """`orders`, (4, H·W) or (batch, 4, H·W), replaces the four directions."""
        weights = self._shortcut.weights(self)
        check("x", x, ("batch", "H", "W", self.d_model if weights else "channels"))
        self._check_orders(orders, x)
        if weights:
            shell = FusedShell(weights, self.out_norm.eps)
            y = shell.around(lambda u: self._scan(u, orders=orders), x)
        else:
            u, z = self._open(x)
            y = self._close(self._scan(u, orders=orders), z)
        return y if self.dropout is None else self.dropout(y)

    def inspect(self, x: Tensor, orders: Tensor | None = None) -> Directions:
        """Δ, B, C and the scan's result in each direction, in pixel order and with gradients."""
        check("x", x, ("batch", "H", "W", "channels"))
        self._check_orders(orders, x)
        u, _ = self._open(x)
        parameters = self.x_proj_weight, self.dt_projs_weight, self.dt_projs_bias
        delta, B, C = in_full_precision(_projections, u, *parameters)
        return Directions(delta, B, C, self._scan(u, orders=orders, merge=False))
