"""Dense convolutions, with what the models put around them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.paths import Path


def conv1x1(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(x, weight.flatten(1)[..., None, None], bias)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """The same, where the published layer is a Linear. On a GPU that sets its precision."""
    return F.linear(x.movedim(1, -1), weight.flatten(1), bias).movedim(-1, 1)


def _finish(y: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    if residual is not None:
        y = y + residual
    return F.relu(y) if relu else y


def pointwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    other: Tensor | None,
    residual: Tensor | None,
    relu: bool,
) -> Tensor:
    if other is not None:
        x = torch.cat([x, other], 1)
    if weight.ndim != 3:
        return _finish(conv1x1(x, weight, bias), residual, relu)
    y = (x.flatten(2).mT @ weight.mT).mT.unflatten(2, x.shape[2:])
    return _finish(y if bias is None else y + bias[:, None, None], residual, relu)


def conv3x3(
    x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, relu: bool
) -> Tensor:
    return _finish(F.conv2d(x, weight, bias, padding=1), residual, relu)


def down(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    if x.shape[0] == 0:  # pixel_unshuffle would leave its shape as it is
        return F.conv2d(x, weight.reshape(len(weight), -1, 2, 2), bias, stride=2)
    return F.conv2d(F.pixel_unshuffle(x, 2), weight, bias)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, path: Path) -> Tensor:
    padded = F.pad(path.along(x), (weight.shape[1] - 1, 0))
    y = path.back(F.conv1d(padded, weight[:, None], bias, groups=weight.shape[0]))
    return F.silu(y) if silu else y


def pixel_shuffle(x: Tensor) -> Tensor:
    if x.shape[0] == 0:  # torch's gradient would have the wrong shape
        return x.reshape(0, x.shape[1] // 4, 2 * x.shape[2], 2 * x.shape[3])
    return F.pixel_shuffle(x, 2)


def up(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return pixel_shuffle(conv1x1(x, weight, bias))
