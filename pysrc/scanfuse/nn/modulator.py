"""C²SSM's spatial and channel feature modulator."""

import torch
from torch import Tensor, nn

from scanfuse.dispatch.checks import check_map, check_positive
from scanfuse.nn.shortcut import Shortcut
from scanfuse.ops.modulator import modulate


class ChannelGate(nn.Module):
    """Maps (batch, dim, H, W) to (batch, dim, 1, 1)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        narrow = max(1, dim // 16)
        squeeze = nn.Conv2d(dim, narrow, 1, bias=False)
        self.fc = nn.Sequential(squeeze, nn.ReLU(), nn.Conv2d(narrow, dim, 1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.fc(x.mean((2, 3), True)) + self.fc(x.amax((2, 3), True)))


class SpatialGate(nn.Module):
    """Maps (batch, dim, H, W) to (batch, 1, H, W)."""

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(2, 1, 7, padding=3, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.sigmoid(self.conv1(torch.cat([x.mean(1, True), x.amax(1, True)], 1)))


class Modulating(nn.Module):
    """The published blocks hold the modulator's parts themselves, not in a child."""

    def _add_modulator(self, dim: int) -> None:
        check_positive("dim", dim)
        self.dim = dim
        self.chan_attn = ChannelGate(dim)
        self.spat_attn = SpatialGate()
        self.conv_1 = nn.Conv2d(dim, dim, 1)
        self.conv_2 = nn.Conv2d(dim, dim, 1)
        self._modulator = Shortcut(self, "chan_attn", "spat_attn", "conv_1", "conv_2")

    def _modulate(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        if weights := self._modulator.weights(self):
            check_map("x", x, self.dim)
            (squeeze, _), (excite, _), (spatial, _), conv_1, conv_2 = weights
            return modulate(x, squeeze, excite, spatial, conv_1, conv_2, residual)
        y = self.conv_1(self.chan_attn(x) * x) + self.conv_2(self.spat_attn(x) * x)
        return y if residual is None else residual + y


class SpatialChannelModulator(Modulating):
    """`conv_1(channel gate · x) + conv_2(spatial gate · x)`, on (batch, dim, H, W)."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self._add_modulator(dim)

    def forward(self, x: Tensor) -> Tensor:
        return self._modulate(x)
