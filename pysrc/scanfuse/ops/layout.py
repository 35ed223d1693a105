"""Feature maps are logically (B, C, H, W). Kernels see (B, H, W, C), and make channels-last ones."""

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


def pixels(x: Tensor) -> Tensor:
    return x.permute(0, 2, 3, 1)


def planes(x: Tensor) -> Tensor:
    """The inverse of `pixels`."""
    return x.permute(0, 3, 1, 2)
