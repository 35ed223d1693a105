"""C²SSM's spatial and channel feature modulator."""

from typing import Any

from torch import Tensor, nn

from scanfuse.dispatch.checks import check_map, check_positive
from scanfuse.nn.parts import affine, group
from scanfuse.ops.modulator import modulate


def add_modulator(owner: nn.Module, dim: int) -> None:
    """The published blocks hold the modulator's parameters themselves, not in a child."""
    check_positive("dim", dim)
    narrow = max(1, dim // 16)
    squeeze, excite = nn.Conv2d(dim, narrow, 1, bias=False), nn.Conv2d(narrow, dim, 1, bias=False)
    owner.chan_attn = group(fc=nn.Sequential(squeeze, nn.ReLU(), excite))
    owner.spat_attn = group(conv1=nn.Conv2d(2, 1, 7, padding=3, bias=False))
    owner.conv_1 = nn.Conv2d(dim, dim, 1)
    owner.conv_2 = nn.Conv2d(dim, dim, 1)


def run_modulator(owner: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
    check_map("x", x, owner.conv_1.in_channels)
    squeeze, _, excite = owner.chan_attn.fc
    gates = squeeze.weight, excite.weight, owner.spat_attn.conv1.weight
    return modulate(x, *gates, affine(owner.conv_1), affine(owner.conv_2), residual)


class SpatialChannelModulator(nn.Module):
    """`conv_1(channel gate · x) + conv_2(spatial gate · x)`, on (batch, dim, H, W)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        add_modulator(self, dim)

    def forward(self, x: Tensor) -> Tensor:
        return run_modulator(self, x)
