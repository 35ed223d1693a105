"""Other ways through a map, for the `orders` of `selective_scan_2d`.

Each function gives a (4, H·W) int64 tensor: a path, the same kind of path over the transposed map,
and each of those reversed. Index it to keep fewer. A scan checks neither it nor a slice of it, and
so does not wait for the GPU.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scanfuse.dispatch.checks import check_positive
from scanfuse.dispatch.permutations import vouch_for

__all__ = ["diagonal", "hilbert", "snake", "windowed"]


def _four(path: Callable[[Tensor], Tensor], height: int, width: int, device: Any) -> Tensor:
    """`path` lists the entries of a map in its order."""
    check_positive("height", height)
    check_positive("width", width)
    numbers = torch.arange(height * width, device="cpu").view(height, width)
    first, second = path(numbers), path(numbers.T)
    if first.equal(second):
        second = path(numbers.flip(0, 1))
    forwards = torch.stack([first, second]).to(device or torch.get_default_device())
    with torch.inference_mode(False):  # so that torch counts any writes to them
        orders = torch.cat([forwards, forwards.flip(1)])
    vouch_for(orders)
    return orders


def _by_rank(rank: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """The path in order of rank(row, column). Ties go row by row."""

    def path(numbers: Tensor) -> Tensor:
        rows, columns = (torch.arange(side, device="cpu") for side in numbers.shape)
        return numbers.flatten()[rank(rows[:, None], columns).flatten().argsort(stable=True)]

    return path


def snake(height: int, width: int, device: Any = None) -> Tensor:
    """Row by row, turning round at each row's end."""
    return _four(_by_rank(lambda y, x: 2 * len(x) * y + x * (1 - y % 2 * 2)), height, width, device)


def diagonal(height: int, width: int, device: Any = None) -> Tensor:
    """Down each anti-diagonal, from the top left corner on; the second path goes up them."""
    return _four(_by_rank(lambda y, x: y + x), height, width, device)


def windowed(height: int, width: int, window: int = 8, device: Any = None) -> Tensor:
    """Window by window, and row by row in each. Windows at the edges may be smaller."""
    check_positive("window", window)
    return _four(_by_rank(lambda y, x: y // window * len(x) + x // window), height, width, device)


def _even_half(side: int) -> int:
    return side // 2 + (side // 2 % 2 if side > 2 else 0)


def _hilbert(numbers: Tensor) -> Tensor:
    @functools.cache
    def curve(height: int, width: int) -> Tensor:
        """Through a map's pixel numbers, from its top left corner to its top right one."""
        own = torch.arange(height * width, device="cpu").view(height, width)
        if height == 1 or width == 1:
            return own.flatten()
        if 2 * width > 3 * height:
            parts = own.tensor_split([_even_half(width)], 1)
        else:  # down on the left, across the bottom, and up on the right
            top, left = _even_half(height), width // 2
            parts = own[:top, :left].T, own[top:], own[:top, left:].flip(0, 1).T
        return torch.cat([part.flatten()[curve(*part.shape)] for part in parts])

    # No path of unit steps joins the ends of an odd side that has an even one beside it.
    if numbers.shape[1] % 2 and not numbers.shape[0] % 2:
        numbers = numbers.T
    return numbers.flatten()[curve(*numbers.shape)]


def hilbert(height: int, width: int, device: Any = None) -> Tensor:
    """Hilbert's curve, generalised to any rectangle. Each step goes to a neighbouring pixel."""
    return _four(_hilbert, height, width, device)
