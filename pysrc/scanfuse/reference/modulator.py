"""C²SSM's spatial and channel modulator."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.conv import conv1x1


def modulate(
    x: Tensor, squeeze: Tensor, excite: Tensor, spatial_weight: Tensor, *convs: Tensor
) -> Tensor:
    """`convs` are the weight and bias of the 1×1 after each gate."""
    by_channel = torch.stack([x.mean((2, 3)), x.amax((2, 3))], 1)
    hidden = F.relu(F.linear(by_channel, squeeze.flatten(1)))
    channel_gate = torch.sigmoid(F.linear(hidden, excite.flatten(1)).sum(1))[:, :, None, None]
    by_pixel = torch.stack([x.mean(1), x.amax(1)], 1)
    spatial_gate = torch.sigmoid(F.conv2d(by_pixel, spatial_weight, padding=3))
    return conv1x1(channel_gate * x, *convs[:2]) + conv1x1(spatial_gate * x, *convs[2:])
