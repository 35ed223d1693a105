"""An image in memory."""

import dataclasses
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from scanfuse.data.pixels import as_rgb, as_samples, as_tensor


@dataclass
class Picture:
    """Upright pixels. `samples` is (H, W, channels), uint8 or uint16: gray or RGB, then any alpha,
    by which the colours are not multiplied."""

    samples: np.ndarray
    file_format: str = "png"
    profile: bytes | None = None  # ICC, for gray or for RGB as the samples are
    colour_chunks: dict[bytes, bytes] = field(default_factory=dict)  # a PNG's, by type
    inches: tuple[float, float] | None = None  # the printed (height, width)

    @property
    def size(self) -> tuple[int, int]:
        return self.samples.shape[0], self.samples.shape[1]

    @property
    def is_gray(self) -> bool:
        return self.samples.shape[2] < 3

    @property
    def has_alpha(self) -> bool:
        return self.samples.shape[2] % 2 == 0

    @property
    def dpi(self) -> tuple[float, float] | None:
        """(across, down), as files have it."""
        if self.inches is None:
            return None
        return self.size[1] / self.inches[1], self.size[0] / self.inches[0]

    def rgb(self) -> Tensor:
        """(1, 3, H, W) in [0, 1]."""
        return as_rgb(self.samples)

    def alpha(self) -> Tensor:
        return as_tensor(self.samples[..., -1:])

    def with_pixels(self, rgb: Tensor, alpha: Tensor | None = None) -> "Picture":
        """Other pixels in this picture's depth, channels, colours and print size."""
        planes = rgb.mean(1, keepdim=True) if self.is_gray else rgb
        if alpha is not None:
            planes = torch.cat([planes, alpha.to(planes)], 1)
        return dataclasses.replace(self, samples=as_samples(planes, self.samples.dtype))
