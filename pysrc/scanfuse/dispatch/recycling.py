"""Lets a model's layers reuse each other's large CPU maps.

The system allocator hands such blocks back at once, and the kernel must then clear every page of
the next one, which at 4K is a fifth of a model's time. A GPU's allocator does this by itself.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

SMALLEST_BYTES = 4 << 20


class _Pool(threading.local):
    def __init__(self) -> None:
        self.idle: list[Tensor] | None = None


_pool = _Pool()


@contextlib.contextmanager
def _recycling() -> Iterator[None]:
    _pool.idle = []
    try:
        yield
    finally:
        _pool.idle = None


def recycling() -> Any:
    """A context. Nothing is kept after the outermost one."""
    if torch.compiler.is_compiling() or _pool.idle is not None:
        return contextlib.nullcontext()
    return _recycling()


def _give_back(owner: int, block: Tensor) -> None:
    if _pool.idle is not None and id(_pool.idle) == owner:
        _pool.idle.append(block)


def recycled_storage(like: Tensor, size: int) -> torch.UntypedStorage | None:
    """An idle block of that many bytes. If there is none, all the idle ones are freed first, so
    the peak does not rise."""
    idle = _pool.idle
    if idle is None or type(like) is not Tensor or not like.is_cpu or size < SMALLEST_BYTES:
        return None
    fitting = [i for i, block in enumerate(idle) if len(block) == size]
    if not fitting:
        idle.clear()
    block = idle.pop(fitting[-1]) if fitting else like.new_empty(size, dtype=torch.uint8)
    array = block.numpy()
    weakref.finalize(array, _give_back, id(idle), block)  # the storage is the array's only owner
    return torch.from_numpy(array).untyped_storage()
