"""The Fourier unit, and MambaSR's FFT conv block."""

from typing import Any

from torch import Tensor, nn

from scanfuse.dispatch.checks import check_map, check_positive
from scanfuse.nn.parts import affine, group
from scanfuse.ops.fourier.conv_block import WEIGHT_NAMES, fft_conv_block
from scanfuse.ops.fourier.unit import fourier_unit


class FourierUnit(nn.Module):
    """Maps (batch, dim, H, W) to (batch, out_dim, H, W) through a 1×1 and ReLU on its spectrum."""

    def __init__(self, dim: int, out_dim: int | None = None, bias: bool = False) -> None:
        super().__init__()
        out_dim = dim if out_dim is None else out_dim
        check_positive("dim", dim)
        check_positive("out_dim", out_dim)
        self.conv_layer = nn.Conv2d(2 * dim, 2 * out_dim, 1, bias=bias)

    def forward(self, x: Tensor) -> Tensor:
        check_map("x", x, self.conv_layer.in_channels // 2)
        return fourier_unit(x, *affine(self.conv_layer))


class FFTConv(nn.Module):
    """Maps (batch, dim, H, W) to the same, through a 3×3 branch and a Fourier branch."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        half = dim // 2
        check_positive("half of dim", half)
        first, second = (nn.Conv2d(dim, dim, 3, padding=1) for _ in range(2))
        self.main_spatial = nn.Sequential(first, nn.ReLU(), second)
        self.conv1 = nn.Sequential(nn.Conv2d(dim, half, 1, bias=False))
        self.fu = FourierUnit(half)
        self.conv2 = nn.Conv2d(half, dim, 1, bias=False)
        self.conv3 = nn.Conv2d(2 * dim, dim, 1, bias=False)
        self.eca = group(conv=nn.Conv1d(1, 1, 3, padding=1, bias=False))

    def forward(self, x: Tensor) -> Tensor:
        check_map("x", x, self.conv3.out_channels)
        (first, _, second), (conv1,) = self.main_spatial, self.conv1
        unbiased = conv1, self.fu.conv_layer, self.conv2, self.conv3, self.eca.conv
        weights: Any = *affine(first), *affine(second), *[layer.weight for layer in unbiased]
        return fft_conv_block(x, **dict(zip(WEIGHT_NAMES, weights, strict=True)))
