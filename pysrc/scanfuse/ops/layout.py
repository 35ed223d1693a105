"""Feature maps are logically (B, C, H, W). Kernels see (B, H, W, C), and make channels-last ones."""

from typing import Any

import torch
from torch import Tensor


def new_map(like: Tensor, channels: int, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised channels-last map with the batch and size of `like`."""
    return torch.empty(
        (like.shape[0], channels, like.shape[2], like.shape[3]),
        dtype=dtype or like.dtype,
        device=like.device,
        memory_format=torch.channels_last,
    )


def pixels(x: Any) -> Any:
    return None if x is None else x.permute(0, 2, 3, 1)


def pixel_count(shape: torch.Size) -> int:
    return shape[0] * shape[2] * shape[3]
