"""A 1×1 convolution, a depthwise one and an activation."""

import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.conv import conv1x1, linear
from scanfuse.reference.norm import RMS_EPS, channel_norm


def _depthwise(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.conv2d(x, weight, bias, padding=weight.shape[-1] // 2, groups=weight.shape[0])


def depthwise_silu(
    x: Tensor, in_weight: Tensor, in_bias: Tensor | None, weight: Tensor, bias: Tensor | None
) -> Tensor:
    return F.silu(_depthwise(linear(x, in_weight, in_bias), weight, bias))


def gated_ffn(
    x: Tensor,
    in_weight: Tensor,
    depthwise_weight: Tensor,
    out_weight: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    residual: bool,
) -> Tensor:
    normed = x
    if norm_weight is not None and norm_bias is not None:
        normed = channel_norm(x, norm_weight, norm_bias, False, RMS_EPS)
    gate, value = _depthwise(conv1x1(normed, in_weight), depthwise_weight).chunk(2, dim=1)
    y = conv1x1(F.gelu(gate) * value, out_weight)
    return x + y if residual else y
