"""Maps are logically (B, C, H, W). Kernels see (B, H, W, C), and make channels-last ones."""

from typing import Any

import torch
from torch import Tensor

from scanfuse.ops.recycling import recycled_storage


def new_map(like: Tensor, channels: int, dtype: torch.dtype | None = None) -> Tensor:
    """An uninitialised channels-last map with the batch and size of `like`."""
    (batch, _, height, width), dtype = like.shape, dtype or like.dtype
    shape, row = (batch, channels, height, width), width * channels
    storage = recycled_storage(like, batch * height * row * dtype.itemsize)
    if storage is not None:
        return like.new_empty(0, dtype=dtype).set_(
            storage, 0, shape, (height * row, 1, row, channels)
        )
    return torch.empty(shape, dtype=dtype, device=like.device, memory_format=torch.channels_last)


def pixels(x: Any) -> Any:
    return None if x is None else x.permute(0, 2, 3, 1)


def pixel_count(shape: torch.Size) -> int:
    return shape[0] * shape[2] * shape[3]
