"""The Fourier unit, and MambaSR's FFT conv block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.dispatch.checks import check_map, check_positive
from scanfuse.dispatch.precision import compute_dtype, is_autocast
from scanfuse.nn.parts import same_conv
from scanfuse.nn.shortcut import Shortcut
from scanfuse.ops.fourier.conv_block import WEIGHT_NAMES, fft_conv_block
from scanfuse.ops.fourier.unit import fourier_unit


def _to_spectrum(x: Tensor) -> Tensor:
    """(batch, 2·C, H, W / 2 + 1), with channels (c₀.re, c₀.im, c₁.re, …)."""
    spectrum = torch.fft.rfft2(x.to(compute_dtype(x)), norm="ortho")
    return torch.view_as_real(spectrum).movedim(-1, 2).flatten(1, 2)


def _from_spectrum(planes: Tensor, width: int) -> Tensor:
    """A real row has no imaginary part at frequency 0 or W / 2, and FFT libraries disagree on what
    to do with one. So the columns go first, and those parts are dropped."""
    real, imaginary = planes.to(compute_dtype(planes)).unflatten(1, (-1, 2)).unbind(2)
    rows = torch.fft.ifft(torch.complex(real, imaginary), dim=2, norm="ortho")
    is_complex = 2 * torch.arange(rows.shape[3], device=rows.device) % width != 0
    return torch.fft.irfft(torch.complex(rows.real, rows.imag * is_complex), width, norm="ortho")


class FourierUnit(nn.Module):
    """Maps (batch, dim, H, W) to (batch, out_dim, H, W) through a 1×1 and ReLU on its spectrum."""

    def __init__(self, dim: int, out_dim: int | None = None, bias: bool = False) -> None:
        super().__init__()
        self.dim, out_dim = dim, dim if out_dim is None else out_dim
        check_positive("dim", dim)
        check_positive("out_dim", out_dim)
        self.conv_layer = nn.Conv2d(2 * dim, 2 * out_dim, 1, bias=bias)
        self.relu = nn.ReLU()
        self._shortcut = Shortcut(self, "conv_layer", "relu")

    def forward(self, x: Tensor) -> Tensor:
        if weights := self._shortcut.weights(self):
            check_map("x", x, self.dim)
            return fourier_unit(x, *weights[0])
        if x.shape[0] == 0:  # which the FFT libraries refuse
            return self.forward(F.pad(x, (0, 0) * 3 + (0, 1)))[:0]
        spectrum = _to_spectrum(x)
        mixed = self.relu(self.conv_layer(spectrum if is_autocast(x) else spectrum.to(x.dtype)))
        return _from_spectrum(mixed, x.shape[3]).to(x.dtype)


class ECA(nn.Module):
    """Efficient channel attention: scales each channel by a gate from its and its neighbours'
    means."""

    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv1d(1, 1, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.conv(x.mean((2, 3))[:, None])).mT[..., None]


class FFTConv(nn.Module):
    """Maps (batch, dim, H, W) to the same, through a 3×3 branch and a Fourier branch."""

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.dim, half = dim, dim // 2
        check_positive("half of dim", half)
        self.main_spatial = nn.Sequential(same_conv(dim, dim), nn.ReLU(), same_conv(dim, dim))
        self.conv1 = nn.Sequential(nn.Conv2d(dim, half, 1, bias=False), nn.ReLU())
        self.fu = FourierUnit(half)
        self.conv2 = nn.Conv2d(half, dim, 1, bias=False)
        self.conv3 = nn.Conv2d(2 * dim, dim, 1, bias=False)
        self.eca = ECA()
        self._shortcut = Shortcut(self, "main_spatial", "conv1", "fu", "conv2", "conv3", "eca")

    def forward(self, x: Tensor) -> Tensor:
        if weights := self._shortcut.weights(self):
            check_map("x", x, self.dim)
            tensors: Any = *weights[0], *weights[1], *[weight for weight, _ in weights[2:]]
            return fft_conv_block(x, **dict(zip(WEIGHT_NAMES, tensors, strict=True)))
        spatial = self.eca(x + self.main_spatial(x))
        u = self.conv1(x)
        return self.conv3(torch.cat([spatial, self.conv2(u + self.fu(u))], 1))
