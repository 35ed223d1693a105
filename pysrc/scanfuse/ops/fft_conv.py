"""MambaSR's FFT conv block. Its gate and last two 1×1 convolutions fold into one matrix."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from scanfuse import backends
from scanfuse.ops.checks import check, check_map
from scanfuse.ops.conv import conv3x3, gated_pointwise, pointwise
from scanfuse.ops.fourier import fourier_unit
from scanfuse.ops.precision import in_full_precision
from scanfuse.ops.regions import pooled_means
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


def _fold(
    means: Tensor, eca: Tensor, conv2: Tensor, conv3: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The ECA gate, and the matrices for the two branches."""
    spatial, spectral = conv3.flatten(1).chunk(2, dim=1)
    gate = (F.pad(means, (1, 1)).unfold(2, 3, 1) * eca).sum(3).sigmoid()
    return gate, spatial, spectral @ conv2.flatten(1)


def _fused(x: Tensor, weights: list[Any], backend: str) -> Tensor:
    first, first_bias, second, second_bias, conv1, unit, conv2, conv3, eca = weights
    s = conv3x3(x, first, first_bias, relu=True, prefer=backend)
    s = conv3x3(s, second, second_bias, residual=x, prefer=backend)
    means = pooled_means(s, 1, 1, 1, backend)[:, 0]
    u = pointwise(x, conv1, relu=True, prefer=backend)
    u = fourier_unit(u, unit, backend=backend).add_(u)
    return gated_pointwise(
        s, *in_full_precision(_fold, means, eca, conv2, conv3), other=u, prefer=backend
    )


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
