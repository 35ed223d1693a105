"""Lets a model's layers reuse each other's large CPU maps.

The system allocator hands such blocks back at once, and the kernel must then clear every page of
the next one, which at 4K is a fifth of a model's time. A GPU's allocator does this by itself.
"""

import contextlib
import threading
from collections.abc import Iterator

import torch
from torch import Tensor

from scanfuse.dispatch.torch_private import is_unused

SMALLEST_BYTES = 4 << 20


class _Pool(threading.local):
    def __init__(self) -> None:
        self.blocks: list[torch.UntypedStorage] | None = None


_pool = _Pool()


@contextlib.contextmanager
def _recycling() -> Iterator[None]:
    _pool.blocks = []
    try:
        yield
    finally:
        _pool.blocks = None


def recycling() -> contextlib.AbstractContextManager[None]:
    """A context. Nothing is kept after the outermost one."""
    if torch.compiler.is_compiling() or _pool.blocks is not None:
        return contextlib.nullcontext()
    return _recycling()


def recycled_storage(like: Tensor, size: int) -> torch.UntypedStorage | None:
    """An idle block of that many bytes. If there is none, all the idle ones are freed first, so
    the peak does not rise."""
    blocks = _pool.blocks
    if blocks is None or type(like) is not Tensor or not like.is_cpu or size < SMALLEST_BYTES:
        return None
    idle = [i for i in reversed(range(len(blocks))) if is_unused(blocks, i)]
    for i in idle:
        if blocks[i].nbytes() == size:
            return blocks[i]
    for i in idle:
        del blocks[i]
    blocks.append(like.new_empty(size, dtype=torch.uint8).untyped_storage())
    return blocks[-1]
