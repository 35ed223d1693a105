"""Norms over channels, and the norm, gate and projection that close a state-space layer."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.conv import linear

RMS_EPS = 1e-6


def channel_norm(x: Tensor, weight: Tensor, bias: Tensor, centred: bool, eps: float) -> Tensor:
    if centred:
        return F.layer_norm(x.movedim(1, -1), weight.shape, weight, bias, eps).movedim(-1, 1)
    scaled = x * torch.rsqrt(x.square().mean(1, keepdim=True) + eps)
    return scaled * weight[:, None, None] + bias[:, None, None]


def norm_gate(
    y: Tensor,
    x: Tensor,
    shift: Tensor | None,
    norm_weight: Tensor,
    norm_bias: Tensor,
    gate_weight: Tensor,
    gate_bias: Tensor | None,
    out_weight: Tensor,
    out_bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
) -> Tensor:
    if shift is not None:
        y = y + shift[:, None, None]
    z = linear(x, gate_weight, gate_bias)
    normed = channel_norm(y, norm_weight, norm_bias, True, eps)
    out = linear(normed * F.silu(z), out_weight, out_bias)
    return out if residual is None else out + residual
