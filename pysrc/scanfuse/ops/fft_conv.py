"""MambaSR's FFT conv block. Its gate and last two 1×1 convolutions are one pass."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse import backends
from scanfuse.ops.checks import check, check_map
from scanfuse.ops.conv3x3 import conv3x3
from scanfuse.ops.fourier import fourier_unit
from scanfuse.ops.layout import pixels
from scanfuse.ops.pointwise import pointwise
from scanfuse.ops.precision import in_full_precision
from scanfuse.ops.regions import regions
from scanfuse.ops.registry import register, register_gradient
from scanfuse.reference import fourier as reference


def _shapes(channels: int) -> dict[str, tuple[int, ...]]:
    half = channels // 2
    return {
        "main_spatial.0.weight": (channels, channels, 3, 3),
        "main_spatial.0.bias": (channels,),
        "main_spatial.2.weight": (channels, channels, 3, 3),
        "main_spatial.2.bias": (channels,),
        "conv1.0.weight": (half, channels, 1, 1),
        "fu.conv_layer.weight": (2 * half, 2 * half, 1, 1),
        "conv2.weight": (channels, half, 1, 1),
        "conv3.weight": (channels, 2 * channels, 1, 1),
        "eca.conv.weight": (1, 1, 3),
    }


WEIGHT_NAMES = tuple(_shapes(2))


def _neighbours(means: Tensor) -> Tensor:
    """(batch, C, 3)"""
    return F.pad(means, (1, 1)).unfold(1, 3, 1)


@register("pointwise", "(Tensor x, Tensor taps, str backend) -> (Tensor, Tensor)", lambda *_: 0)
def _channel_attention(
    x: Tensor, taps: Tensor, kernels: Any, launch: bool
) -> tuple[Tensor, Tensor]:
    """The ECA gate, and the means that it is made from."""
    check_map("x", x)
    check("taps", taps, (1, 1, 3), like=x)
    means = x.new_empty(x.shape[:2], dtype=torch.float32)
    if launch and x.shape[0] > 0:
        whole = regions(x.device, x.shape[2:], 1).whole
        kernels.box_means(means.view(x.shape[0], 1, 1, -1), pixels(x), *whole)
    return (_neighbours(means) * taps).sum(2).sigmoid_(), means


def _attention_gradient(inputs: Any, kept: Any, dgate: Tensor, _: Any) -> list[Tensor]:
    (x, taps, _), (gate, means) = inputs, kept
    dlogits = _neighbours(torch.ops.aten.sigmoid_backward.default(dgate, gate)).flip(2)
    dmeans = (dlogits * taps).sum(2, keepdim=True) / (x.shape[2] * x.shape[3])
    dtaps = (dlogits * means.unsqueeze(2)).sum((0, 1), keepdim=True)
    return [dmeans.to(x.dtype).unsqueeze(3).expand_as(x), dtaps]


register_gradient(_channel_attention, _attention_gradient, keep=lambda _, output: output)


def _fold(conv2: Tensor, conv3: Tensor) -> tuple[Tensor, Tensor]:
    """The matrices for the two branches."""
    spatial, spectral = conv3.flatten(1).chunk(2, dim=1)
    return spatial, spectral @ conv2.flatten(1)


def _fused(x: Tensor, weights: list[Any], backend: str) -> Tensor:
    first, first_bias, second, second_bias, conv1, unit, conv2, conv3, eca = weights
    s = conv3x3(x, first, first_bias, relu=True, prefer=backend)
    s = conv3x3(s, second, second_bias, residual=x, prefer=backend)
    if backends.choose("pointwise", s, preferred=backend) != backends.REFERENCE:
        gate = _channel_attention(s, eca, backend)[0]
    else:
        gate = in_full_precision(
            reference.channel_attention, s.mean((2, 3), dtype=torch.float32), eca
        )
    u = pointwise(x, conv1, relu=True, prefer=backend)
    u = fourier_unit(u, unit, backend=backend).add_(u)
    spatial, spectral = in_full_precision(_fold, conv2, conv3)
    return pointwise(s, spatial, gate=gate, other=(u, spectral), prefer=backend)


def fft_conv_block(x: Tensor, *, backend: str | None = None, **weights: Tensor) -> Tensor:
    """`conv3([g·s, conv2(u + fourier_unit(u))])`, for a residual 3×3 branch s with ECA gate g and
    `u = ReLU(conv1(x))`.

    Args:
        x: (batch, C, H, W), with C ≥ 2.
        backend: "reference", "cpu", "triton" or "cuda"; the best for the device if None.
        weights: those of `scanfuse.nn.FFTConv(C)`, under the names in its state dict.

    Returns:
        (batch, C, H, W), in x's dtype.
    """
    check_map("x", x)
    shapes = _shapes(x.shape[1])
    for name in weights:
        if name not in shapes:
            raise TypeError(f"weights must be named {list(shapes)}, got {name!r}")
    for name, shape in shapes.items():
        check(name, weights.get(name), shape, like=x)
    ordered = [weights[name] for name in shapes]
    backend = backends.choose("spectral", x, backend)
    if backend == backends.REFERENCE:
        return in_full_precision(reference.fft_conv_block, x, *ordered).to(x.dtype)
    return _fused(x, ordered, backend).to(x.dtype)
