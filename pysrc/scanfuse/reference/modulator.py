"""C²SSM's spatial and channel modulator."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.conv import conv1x1


def pools(x: Tensor, spatial_weight: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and maximum, (batch, 2, C); and the spatial gate, (batch, 1, H, W)."""
    by_channel = torch.stack([x.mean((2, 3)), x.amax((2, 3))], 1)
    by_pixel = torch.stack([x.mean(1), x.amax(1)], 1)
    return by_channel, torch.sigmoid(F.conv2d(by_pixel, spatial_weight, padding=3))


def channel_gate(pooled: Tensor, squeeze: Tensor, excite: Tensor) -> Tensor:
    hidden = F.relu(F.linear(pooled, squeeze.flatten(1)))
    return torch.sigmoid(F.linear(hidden, excite.flatten(1)).sum(1))


def modulate(
    x: Tensor, squeeze: Tensor, excite: Tensor, spatial_weight: Tensor, *convs: Tensor
) -> Tensor:
    """`convs` are the weight and bias of the 1×1 after each gate."""
    pooled, spatial_gate = pools(x, spatial_weight)
    gated = channel_gate(pooled, squeeze, excite)[:, :, None, None] * x
    return conv1x1(gated, *convs[:2]) + conv1x1(spatial_gate * x, *convs[2:])
