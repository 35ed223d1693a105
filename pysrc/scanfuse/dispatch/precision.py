"""Which dtype an op computes in."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_autocast(x: Tensor) -> bool:
    device = "cpu" if x.is_cpu else x.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def like(x: Tensor, *arguments: Any) -> list[Any]:
    """The arguments, with each floating tensor in x's dtype."""
    return _cast(arguments, x.dtype)


def _cast(arguments: Any, dtype: torch.dtype) -> list[Any]:
    def differs(a: Any) -> bool:
        return isinstance(a, Tensor) and a.dtype != dtype and a.is_floating_point()

    return [a.to(dtype) if differs(a) else a for a in arguments]


def compute_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def in_full_precision(function: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
    """Calls a plain PyTorch function on float32 (or float64) tensors, outside autocast."""
    wide = _cast((x, *arguments), compute_dtype(x))
    if not is_autocast(x):
        return function(*wide)
    with torch.autocast(x.device.type, enabled=False):
        return function(*wide)
