"""Spatial-Mamba's two extensions: a scan that returns every state, and a depthwise convolution."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.compat.extensions import recomputed_gradients
from scanfuse.compat.scans import packed_state
from scanfuse.ops.scan.scan_1d import scan_as

Maybe = Tensor | None


def _states(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, bias: Maybe, softplus: bool, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """(batch, D, N, L), as N scans of one state with C = 1; and the last step in float32."""
    scans = [
        scan_as(
            dtype,
            (u, delta, rates, drives, torch.ones_like(drives), None, None, bias, None),
            softplus,
        )
        for rates, drives in zip(A.split(1, 1), B.split(1, -2), strict=True)
    ]
    states, last = zip(*scans, strict=True)
    return states[0][:, :, None] if len(states) == 1 else torch.stack(states, 2), torch.cat(last, 2)


@torch.no_grad()
def forward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    D: Maybe,
    delta_bias: Maybe,
    delta_softplus: bool,
    nrows: int,
    out_float: bool,
) -> list[Tensor]:
    """The states do not depend on D."""
    dtype = torch.float32 if out_float else u.dtype
    states, last = _states(u, delta, A, B, delta_bias, delta_softplus, dtype)
    return [states, packed_state(last)]


def backward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    D: Maybe,
    delta_bias: Maybe,
    dout: Tensor,
    last: Maybe,
    delta_softplus: bool,
    nrows: int,
) -> list[Any]:
    def run(u: Tensor, delta: Tensor, A: Tensor, B: Tensor, bias: Maybe) -> Tensor:
        return _states(u, delta, A, B, bias, delta_softplus, dout.dtype)[0]

    _, (*grads, dbias) = recomputed_gradients(run, (u, delta, A, B, delta_bias), dout)
    return [*grads, None if D is None else torch.zeros_like(D), dbias]


class DepthwiseFunction:
    @staticmethod
    def apply(
        x: Tensor, weight: Tensor, bias: Maybe, rows: int, columns: int, has_bias: bool
    ) -> Tensor:
        """It pads by repeating the border."""
        padded = F.pad(x, (columns, columns, rows, rows), mode="replicate")
        return F.conv2d(padded, weight, bias if has_bias else None, groups=x.shape[1])


class DwConv2d(nn.Module):
    def __init__(
        self,
        num_channel: int,
        kernel_size: tuple[int, int],
        padding: tuple[int, int],
        bias: bool = True,
    ) -> None:
        super().__init__()
        self.padding = padding
        self.weight = nn.Parameter(torch.randn(num_channel, 1, *kernel_size))
        self.bias = nn.Parameter(torch.zeros(num_channel)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return DepthwiseFunction.apply(x, self.weight, self.bias, *self.padding, True)
