"""The papers' training recipes: settings, loss, optimiser and schedule."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.data.degradations import Amount, Degradation
from scanfuse.dispatch.checks import check_choice, check_positive
from scanfuse.dispatch.precision import PRECISIONS


@dataclass(frozen=True)
class Recipe:
    """All that decides a run's result, beside the data and the first weights."""

    steps: int
    batch: int  # per process and per pass
    crop: int  # the input's side
    rate: float  # at its peak
    accumulate: int = 1  # passes per step
    precision: str = "float32"
    seed: int = 0
    warm_up: float = 0.0  # the share of the steps in which the rate rises from a tenth
    final_rate: float = 0.0
    betas: tuple[float, float] = (0.9, 0.999)
    weight_decay: float = 0.0
    spectral_loss: float = 0.0
    max_scale: float = 4.0  # for MambaSR
    queries: int | None = None  # for MambaSR: output pixels per sample; crop² if None
    scale: float | None = None  # for MambaSR: the only one, in place of those up to max_scale
    blur: Amount = None  # these four are as in `Degradation`
    noise: Amount = None
    jpeg: Amount = None
    chroma: str = "420"

    def __post_init__(self) -> None:
        for name in ("steps", "batch", "crop", "accumulate"):
            check_positive(name, getattr(self, name))
        if self.queries is not None:
            check_positive("queries", self.queries)
        check_choice("precision", self.precision, tuple(PRECISIONS))
        if not 0 < self.rate < math.inf:
            raise ValueError(f"rate must be positive, got {self.rate}")
        for name in ("max_scale", "scale"):
            if (value := getattr(self, name)) is not None and not 1 <= value < math.inf:
                raise ValueError(f"{name} must be at least 1, got {value}")
        if self.seed < 0:
            raise ValueError(f"seed must be at least 0, got {self.seed}")
        self.degradation()

    def degradation(self) -> Degradation:
        return Degradation(self.blur, self.noise, self.jpeg, self.chroma)

    def rate_at(self, step: int) -> float:
        rising = round(self.warm_up * self.steps)
        if step < rising:
            return self.rate * (0.1 + 0.9 * step / rising)
        cosine = (1 + math.cos(math.pi * (step - rising) / (self.steps - rising))) / 2
        return self.final_rate + (self.rate - self.final_rate) * cosine

    def optimiser(self, model: nn.Module) -> torch.optim.Optimizer:
        settings: Any = {"betas": self.betas, "weight_decay": self.weight_decay, "fused": True}
        return torch.optim.AdamW(model.parameters(), self.rate, **settings)

    def loss(self, result: Tensor, target: Tensor) -> Tensor:
        result = result.float()
        loss = F.l1_loss(result, target)
        if self.spectral_loss:
            spectrum = torch.view_as_real(torch.fft.rfft2(result - target))
            loss = loss + self.spectral_loss * spectrum.abs().mean()
        return loss


RECIPES = {
    "mambasr": Recipe(262_500, 64, 48, 4e-4, warm_up=12_500 / 262_500),
    "c2ssm": Recipe(
        150_000,
        16,
        768,
        5e-4,
        final_rate=1e-7,
        betas=(0.9, 0.99),
        weight_decay=1e-3,
        spectral_loss=0.1,
    ),
}


def recipe_for(model: str, **changes: Any) -> Recipe:
    check_choice("model", model, tuple(RECIPES))
    return dataclasses.replace(
        RECIPES[model], **{k: v for k, v in changes.items() if v is not None}
    )
