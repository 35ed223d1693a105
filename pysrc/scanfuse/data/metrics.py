"""Image quality scores, each under a stated protocol."""

from dataclasses import dataclass

import torch
from torch import Tensor

from scanfuse.data.pixels import gaussian

SSIM_WINDOW = 11
_LUMA = (65.481 / 255, 128.553 / 255, 24.966 / 255)


def psnr(image: Tensor, reference: Tensor) -> float:
    return float(-10 * (image - reference).square().mean().log10())


def _blur(planes: Tensor) -> Tensor:
    return gaussian(planes, 1.5, SSIM_WINDOW // 2)


def ssim(image: Tensor, reference: Tensor) -> float:
    """Wang et al.'s, averaged over the channels."""
    means = []
    for a, b in zip(image.flatten(0, -3), reference.flatten(0, -3), strict=True):
        mean_a, mean_b = _blur(a), _blur(b)
        product, squares = mean_a * mean_b, mean_a.square() + mean_b.square()
        covariance, variances = _blur(a * b) - product, _blur(a * a + b * b) - squares
        luminance = (2 * product + 0.01**2) / (squares + 0.01**2)
        means.append((luminance * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean())
    return float(torch.stack(means).mean())


def ncc(image: Tensor, reference: Tensor) -> float:
    """Pearson's correlation."""
    return float(torch.corrcoef(torch.stack([image.flatten(), reference.flatten()]))[0, 1])


def nae(image: Tensor, reference: Tensor) -> float:
    return float((image - reference).abs().sum() / reference.abs().sum())


@dataclass(frozen=True)
class Protocol:
    luma: bool
    border: int

    def __str__(self) -> str:
        border = f"less a border of {self.border}" if self.border else "no border"
        return f"{'BT.601 luma' if self.luma else 'RGB'}, {border}"

    def _view(self, image: Tensor) -> Tensor:
        height, width = image.shape[-2:]
        image = image[..., self.border : height - self.border, self.border : width - self.border]
        image = image.cpu().double()
        if not self.luma:
            return image
        return (image * image.new_tensor(_LUMA)[:, None, None]).sum(-3, keepdim=True) + 16 / 255

    def scores(self, image: Tensor, reference: Tensor) -> dict[str, float]:
        """PSNR, SSIM, NCC and NAE of two (..., 3, H, W) images in [0, 1]."""
        if image.shape != reference.shape:
            raise ValueError(f"image must have the shape {reference.shape}, got {image.shape}")
        if min(image.shape[-2:]) < (least := SSIM_WINDOW + 2 * self.border):
            raise ValueError(f"image must be at least {least}x{least} for SSIM under {self}")
        a, b = self._view(image), self._view(reference)
        return {score.__name__: score(a, b) for score in (psnr, ssim, ncc, nae)}
