"""The two models' own norms."""

import torch
from torch import Tensor, nn

from scanfuse.dispatch.precision import compute_dtype
from scanfuse.nn.shortcut import Shortcut
from scanfuse.ops.norm.channel import channel_norm
from scanfuse.reference.head import STD_EPS
from scanfuse.reference.norm import RMS_EPS


class BiasedRMSNorm(nn.Module):
    """`x / sqrt(mean(x²) + eps) · weight + bias`, over the last axis."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.eps = RMS_EPS
        self.bias = nn.Parameter(torch.zeros(dim))  # first, as in saved optimiser states
        self.weight = nn.Parameter(torch.ones(dim))

    def forward(self, x: Tensor) -> Tensor:
        unit = nn.functional.rms_norm(x.to(compute_dtype(x)), x.shape[-1:], eps=self.eps)
        return torch.addcmul(self.bias, unit, self.weight).to(x.dtype)


class ChannelNorm(nn.Module):
    """C²SSM's norm of (batch, dim, H, W). Its body sees (batch, H·W, dim)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.body = BiasedRMSNorm(dim)
        self._shortcut = Shortcut(self, "body")

    def forward(self, x: Tensor) -> Tensor:
        if weights := self._shortcut.weights(self):
            return channel_norm(x, *weights[0], centred=False, eps=RMS_EPS)
        return self.body(x.flatten(2).mT).mT.unflatten(2, x.shape[2:])


class HeadNorm(nn.Module):
    """`(x − mean) / (std + eps) · weight + bias` on (batch, heads, pixels, depth), over the last
    axis, with Bessel's correction."""

    def __init__(self, heads: int, depth: int) -> None:
        super().__init__()
        self.eps = STD_EPS
        self.weight = nn.Parameter(torch.ones(heads, 1, depth))
        self.bias = nn.Parameter(torch.zeros(heads, 1, depth))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.to(compute_dtype(x))
        unit = (wide - wide.mean(-1, True)) / (wide.std(-1, keepdim=True) + self.eps)
        return torch.addcmul(self.bias, unit, self.weight).to(x.dtype)
