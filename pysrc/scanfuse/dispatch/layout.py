"""Maps are logically (B, C, H, W). Kernels see (B, H, W, C), and make channels-last ones."""

from typing import overload

import torch
from torch import Tensor

from scanfuse.dispatch.recycling import recycled_storage


def new_map(
    like: Tensor,
    channels: int,
    dtype: torch.dtype | None = None,
    sides: tuple[int, int] | None = None,
) -> Tensor:
    """An uninitialised channels-last map with the batch of `like`, and by default its size."""
    (batch, _, height, width), dtype = like.shape, dtype or like.dtype
    height, width = sides or (height, width)
    shape, row = (batch, channels, height, width), width * channels
    strides = height * row, 1, row, channels
    storage = recycled_storage(like, batch * height * row * dtype.itemsize)
    if storage is None:
        return like.new_empty_strided(shape, strides, dtype=dtype)
    return like.new_empty(0, dtype=dtype).set_(storage, 0, shape, strides)


@overload
def pixels(x: Tensor) -> Tensor: ...
@overload
def pixels(x: None) -> None: ...
def pixels(x: Tensor | None) -> Tensor | None:
    return None if x is None else x.permute(0, 2, 3, 1)


@overload
def matrix(weight: Tensor) -> Tensor: ...
@overload
def matrix(weight: None) -> None: ...
def matrix(weight: Tensor | None) -> Tensor | None:
    """A convolution's weight, a row per output."""
    return None if weight is None else weight.flatten(1)


def pixel_count(x: Tensor) -> int:
    return x.shape[0] * x.shape[2] * x.shape[3]
