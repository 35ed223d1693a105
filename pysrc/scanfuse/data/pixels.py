"""A file's samples, (H, W, channels) of integers, as tensors (1, channels, H, W) in [0, 1]."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


def as_tensor(samples: np.ndarray) -> Tensor:
    values = torch.from_numpy(samples.astype(np.float32, order="C"))
    return values.div_(np.iinfo(samples.dtype).max)[None].permute(0, 3, 1, 2)


def as_rgb(samples: np.ndarray) -> Tensor:
    return as_tensor(samples[..., :3] if samples.shape[2] > 2 else samples[..., [0, 0, 0]])


def as_samples(image: Tensor, dtype: Any) -> np.ndarray:
    levels = image[0].float().clamp(0, 1).mul_(np.iinfo(dtype).max).round_()
    return levels.permute(1, 2, 0).cpu().numpy().astype(dtype, order="C")


def bicubic(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Keys' kernel with a = −0.5, widened when shrinking, as super-resolution papers use."""
    return F.interpolate(images, size, mode="bicubic", antialias=True)


def gaussian(planes: Tensor, sigma: float, radius: int) -> Tensor:
    """Blurs the last two axes, where the whole window is inside."""
    taps = torch.arange(-radius, radius + 1, dtype=torch.float64).div(sigma).square().div(-2)
    for axis in (-2, -1):
        length = planes.shape[axis] - 2 * radius
        total = torch.zeros_like(planes.narrow(axis, 0, length))
        for shift, tap in enumerate(taps.softmax(0).tolist()):
            total.add_(planes.narrow(axis, shift, length), alpha=tap)
        planes = total
    return planes
