"""The Fourier unit, and the FFT conv block around it."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.conv import conv1x1
from scanfuse.reference.onnx import has_onnx_form


@has_onnx_form
def fourier_unit(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    batch, _, height, width = x.shape
    if batch == 0:  # which the FFT libraries refuse
        return fourier_unit(F.pad(x, (0, 0, 0, 0, 0, 0, 0, 1)), weight, bias)[:0]
    wide = torch.promote_types(x.dtype, torch.float32)
    spectrum = torch.fft.rfft2(x.to(wide), norm="ortho")
    stacked = torch.stack([spectrum.real, spectrum.imag], 2).flatten(1, 2)
    mixed = F.relu(conv1x1(stacked.to(x.dtype), weight, bias)).to(wide)
    spectrum = torch.complex(mixed[:, 0::2], mixed[:, 1::2])
    # FFT libraries disagree on a spectrum that is not Hermitian. This is PyTorch's CPU result.
    own_mirror = slice(0, None, width // 2 if width % 2 == 0 else width)
    edges = spectrum[..., own_mirror]
    spectrum[..., own_mirror] = (edges + edges.flip(2).roll(1, 2).conj()) / 2
    return torch.fft.irfft2(spectrum, s=(height, width), norm="ortho").to(x.dtype)


def _channel_attention(s: Tensor, weight: Tensor) -> Tensor:
    """The ECA gate, (batch, C)."""
    return torch.sigmoid(F.conv1d(s.mean((2, 3))[:, None], weight, padding=1))[:, 0]


def fft_conv_block(x: Tensor, *weights: Tensor) -> Tensor:
    first, first_bias, second, second_bias, conv1, unit, conv2, conv3, eca = weights
    hidden = F.relu(F.conv2d(x, first, first_bias, padding=1))
    s = x + F.conv2d(hidden, second, second_bias, padding=1)
    u = F.relu(conv1x1(x, conv1))
    gated = _channel_attention(s, eca)[:, :, None, None] * s
    return conv1x1(torch.cat([gated, conv1x1(u + fourier_unit(u, unit), conv2)], 1), conv3)
