"""What `scanfuse profile` runs: one of our models or the user's own, on a picture or on noise."""

import importlib
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from scanfuse.data import images
from scanfuse.data.files import PathLike
from scanfuse.dispatch.checks import check_choice, check_positive
from scanfuse.inference import footprint
from scanfuse.inference.footprint import Size
from scanfuse.inference.running import Weights, model_for
from scanfuse.measure.dry_run import DryRun
from scanfuse.measure.profiling import Profile, profile
from scanfuse.models import C2SSM, MambaSR
from scanfuse.models.mambasr import output_size
from scanfuse.runtime import memory, processes


def _own_model(name: str, config: Mapping[str, Any]) -> nn.Module:
    """From "package.module:factory". The current folder is searched last."""
    sys.path += [""] * ("" not in sys.path)
    importlib.invalidate_caches()
    try:
        factory = pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"{name} cannot be imported: {error}") from error
    model = factory if isinstance(factory, nn.Module) and not config else factory(**config)
    if not isinstance(model, nn.Module):
        raise TypeError(f"{name} must return a torch.nn.Module, got {type(model).__name__}")
    return model


def _model(
    name: str, config: Mapping[str, Any] | None, weights: Weights | None, device: torch.device
) -> nn.Module:
    if ":" not in name:
        return model_for(name, config, weights, device)
    if weights is not None:
        raise ValueError("your own model takes no weights here: load them in its factory")
    return _own_model(name, config or {}).to(device)


def _require_memory(
    model: Any, job: str, sides: Size, size: Size, batch: int, device: torch.device
) -> None:
    needed = footprint.estimate(model, sides, size, batch=batch)
    if model.training:
        needed += footprint.estimate(model, sides, (1, 1), training=True, batch=batch)
        needed += model.memory_budget if isinstance(model, MambaSR) else 0  # the head's bands
    memory.require(needed, device, job)


def profile_model(
    name: str,
    image: PathLike | None = None,
    size: Size | None = None,
    scale: float | None = None,
    *,
    weights: Weights | None = None,
    config: Mapping[str, Any] | None = None,
    train: bool = False,
    depth: int = 1,
    batch: int = 1,
    dtype: str = "float32",
    autocast: bool = False,
    device: processes.Device = None,
    dry_run: bool = False,
) -> tuple[Profile | DryRun, Size, Size]:
    """Profiles "c2ssm", "mambasr" or "package.module:factory" on an image file or on noise. Returns
    the input's and the output's sizes too. `size` is the output's, and the image is resized to suit
    it. With `autocast` the weights stay float32, and `dtype` is autocast's."""
    check_positive("batch", batch)
    check_choice("dtype", dtype, ("bfloat16", "float16", *["float32"] * (not autocast)))
    if dry_run and device is not None:
        raise ValueError("a dry run takes no device: it counts for a GPU, on any machine")
    device = torch.device("cpu") if dry_run else processes.pick_device(device)
    model = _model(name, config, weights, device).train(train)
    enlarging = isinstance(model, MambaSR)
    if scale is not None and not enlarging:
        raise ValueError("scale is for mambasr; other models get an image of the given size")
    factor = scale if scale is not None else 4 if enlarging else 1
    output_size((1 << 20, 1 << 20), factor)
    if size is None and image is not None:
        sides = images.read_size(image)
        size = output_size(sides, factor)
    else:
        size = size or (2160, 3840)
        sides = max(1, round(size[0] / factor)), max(1, round(size[1] / factor))
    if dry_run:
        x = torch.empty(1, *sides, 3, device="meta").permute(0, 3, 1, 2)
    else:
        if isinstance(model, C2SSM | MambaSR):
            _require_memory(model, f"{name} at {size[1]}x{size[0]}", sides, size, batch, device)
        x = images.read_image(image).rgb() if image else torch.rand(1, *sides, 3).movedim(3, 1)
        x = (x if x.shape[2:] == sides else images.bicubic(x, sides)).to(device)
    stored = torch.float32 if autocast else getattr(torch, dtype)
    x = torch.cat([x] * batch).to(stored)
    keywords: dict[str, Any] = {"train": train, "depth": depth, "dry_run": dry_run}
    keywords |= {"size": size} if enlarging else {}
    with torch.autocast(device.type, getattr(torch, dtype) if autocast else None, autocast):
        return profile(model.to(stored), x, **keywords), sides, size
