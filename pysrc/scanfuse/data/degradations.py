"""Blur, noise and JPEG, in the order in which a camera adds them, from a seeded generator."""

import io
import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from scanfuse.data.pixels import as_samples, as_tensor, gaussian

Amount = str | float | None  # a number, "LOW-HIGH" to draw from, or either with "@CHANCE"
LIMITS = {"blur": (0, 20), "noise": (0, 255), "jpeg": (1, 100)}
CHROMA = {"444": 0, "422": 1, "420": 2}  # Pillow's numbers
_JPEG_UNIT = 16  # the side of a block with its chroma
_NUMBER = r"(\d+\.?\d*|\.\d+)"


class Spread(NamedTuple):
    low: float
    high: float
    chance: float


def _spread(name: str, amount: Amount) -> Spread:
    least, most = LIMITS[name]
    if match := re.fullmatch(f"{_NUMBER}(?:-{_NUMBER})?(?:@{_NUMBER})?", str(amount)):
        spread = Spread(float(match[1]), float(match[2] or match[1]), float(match[3] or 1))
        if least <= spread.low <= spread.high <= most and spread.chance <= 1:
            return spread
    raise ValueError(
        f"{name} must be a number from {least} to {most}, or LOW-HIGH, and may end in @CHANCE"
        f" of up to 1, got {amount!r}"
    )


def _blur(image: Tensor, sigma: float) -> Tensor:
    radius = math.ceil(3 * sigma)
    return gaussian(F.pad(image, [radius] * 4, mode="replicate"), sigma, radius)


def _compress(samples: np.ndarray, quality: int, chroma: str, offset: list[int]) -> np.ndarray:
    """`offset` is where in a block the first pixel lies."""
    from PIL import Image

    top, left = offset
    file, padded = io.BytesIO(), np.pad(samples, [(top, 0), (left, 0), (0, 0)], "symmetric")
    image = Image.fromarray(padded[..., 0] if padded.shape[2] == 1 else padded)
    image.save(file, "JPEG", quality=quality, subsampling=CHROMA[chroma])
    return np.atleast_3d(np.asarray(Image.open(file)))[top:, left:]


@dataclass(frozen=True)
class Degradation:
    """What is done to a model's inputs. Each amount is drawn afresh for each image.

    Attributes:
        blur: a Gaussian's σ, in the input's pixels.
        noise: the σ of Gaussian noise, in levels of 255.
        jpeg: libjpeg's quality.
        chroma: JPEG's subsampling, or several with commas between them to draw from.
    """

    blur: Amount = None
    noise: Amount = None
    jpeg: Amount = None
    chroma: str = "420"

    def __post_init__(self) -> None:
        self._spreads()
        if not set(self._chromas()) <= set(CHROMA):
            raise ValueError(f"chroma must be among {', '.join(CHROMA)}, got {self.chroma!r}")

    def _spreads(self) -> dict[str, Spread]:
        amounts = {name: getattr(self, name) for name in LIMITS}
        return {name: _spread(name, a) for name, a in amounts.items() if a is not None}

    def _chromas(self) -> list[str]:
        return str(self.chroma).replace(":", "").split(",")

    def __bool__(self) -> bool:
        return bool(self._spreads())

    def __str__(self) -> str:
        names = [*self._spreads(), *(["chroma"] if self.jpeg is not None else [])]
        return ", ".join(f"{name} {getattr(self, name)}" for name in names)

    def __call__(self, image: Tensor, draw: np.random.Generator, cropped: bool = False) -> Tensor:
        """Takes and gives (1, 1 or 3, H, W) in [0, 1]. A crop starts anywhere in JPEG's grid."""
        amounts = {
            name: draw.uniform(spread.low, spread.high)
            for name, spread in self._spreads().items()
            if draw.random() < spread.chance
        }
        if not any(amounts.values()):
            return image
        if sigma := amounts.get("blur"):
            image = _blur(image, sigma)
        if sigma := amounts.get("noise"):
            image = image + image.new_tensor(draw.normal(0, sigma / 255, image.shape))
        if quality := amounts.get("jpeg"):
            chroma = draw.choice(self._chromas())
            offset = draw.integers(_JPEG_UNIT if cropped else 1, size=2).tolist()
            return as_tensor(_compress(as_samples(image, np.uint8), round(quality), chroma, offset))
        return image.clamp(0, 1)
