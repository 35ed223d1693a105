"""Makes or loads a model for a command, and runs it on one image."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from scanfuse import checkpoints
from scanfuse.data.files import PathLike
from scanfuse.dispatch.checks import check_choice
from scanfuse.dispatch.precision import mixed
from scanfuse.inference import footprint
from scanfuse.inference.footprint import Size
from scanfuse.models import MODELS, MambaSR, Model, name_of
from scanfuse.runtime import memory

Weights = PathLike | Model


def model_from(weights: Weights, device: torch.device, kind: str | None = None) -> Model:
    model = weights if isinstance(weights, torch.nn.Module) else checkpoints.load(weights)
    if kind not in (None, name_of(model)):
        raise ValueError(f"weights must be a {kind} model's, and these are {name_of(model)}'s")
    return model.to(device)


def model_for(
    name: str, config: Mapping[str, Any] | None, weights: Weights | None, device: torch.device
) -> Model:
    """With those weights, or else new, from arguments of its constructor."""
    check_choice("model", name, tuple(MODELS))
    if weights is not None:
        if config:
            raise ValueError("give either weights or settings: the weights have their own")
        return model_from(weights, device, name)
    known = list(inspect.signature(MODELS[name]).parameters)
    if unknown := [key for key in config or {} if key not in known]:
        raise ValueError(f"{name} has no setting {unknown[0]}; it has {', '.join(known)}")
    return MODELS[name](**config or {}).to(device)


def check_fits(model: Model, size: Size, output: Size) -> None:
    job = f"{size[1]}x{size[0]} to {output[1]}x{output[0]}"
    memory.require(footprint.estimate(model, size, output), next(model.parameters()).device, job)


def run_model(model: Model, image: Tensor, size: Size, precision: str = "float32") -> Tensor:
    """In eval mode, on the model's device."""
    image, training = image.to(next(model.parameters())), model.training
    try:
        with torch.no_grad(), mixed(image.device, precision):
            model.eval()
            result = model(image, size=size) if isinstance(model, MambaSR) else model(image)
    finally:
        model.train(training)
    if not result.sum().isfinite():
        raise FloatingPointError("the model gave NaN or infinity: its weights may be damaged")
    return result
