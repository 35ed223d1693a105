"""The Fourier unit as real matrix products. Few runtimes have a DFT, and none a fast one."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.conv import conv1x1


def _waves(frequencies: Tensor, length: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Orthonormal cosines and sines, (frequencies, length). Whole turns are dropped in integers."""
    count = frequencies.new_full((), length)
    turns = (frequencies[:, None] * torch.arange(length, device=like.device)).remainder(count)
    angles, scale = turns.to(like.dtype) * (math.tau / count), count.to(like.dtype).rsqrt()
    return angles.cos() * scale, angles.sin() * scale


def _rotate(cos: Tensor, sin: Tensor, real: Tensor, imaginary: Tensor) -> tuple[Tensor, Tensor]:
    return cos @ real - sin @ imaginary, cos @ imaginary + sin @ real


def fourier_unit(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The real part of a complex inverse needs no rule for a spectrum that is not Hermitian."""
    height, width = x.shape[2:]
    columns = torch.arange(width // 2 + 1, device=x.device)
    cos, sin = _waves(columns, width, x)
    down_cos, down_sin = _waves(torch.arange(height, device=x.device), height, x)
    spectrum = _rotate(down_cos, -down_sin, x @ cos.T, x @ -sin.T)
    mixed = F.relu(conv1x1(torch.stack(spectrum, 2).flatten(1, 2), weight, bias))
    real, imaginary = _rotate(down_cos, down_sin, mixed[:, 0::2], mixed[:, 1::2])
    mirrored = 1 + ((columns > 0) & (2 * columns < width)).to(x.dtype)[:, None]
    return real @ (mirrored * cos) - imaginary @ (mirrored * sin)
