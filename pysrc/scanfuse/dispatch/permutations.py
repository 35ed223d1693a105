"""Checks that orders are permutations. On a GPU that is a wait, so rows that passed are remembered
for as long as their storage lives and torch sees no write to it."""

import itertools
import weakref

import torch
from torch import Tensor

from scanfuse.dispatch.torch_private import is_captured, is_transformed, version

# By storage: what its rows have in common, and where each that passed starts.
_passed: weakref.WeakKeyDictionary[torch.UntypedStorage, tuple[object, set[int]]]
_passed = weakref.WeakKeyDictionary()


def _is_tracked(orders: Tensor) -> bool:
    """A CPU's are simply checked again. Torch counts no writes to an inference tensor."""
    return not (is_captured() or is_transformed() or orders.is_cpu or orders.is_inference())


def _known_starts(orders: Tensor) -> set[int]:
    kind = version(orders), orders.dtype, orders.shape[-1], orders.stride(-1)
    storage = orders.untyped_storage()
    if storage not in _passed or _passed[storage][0] != kind:
        _passed[storage] = kind, set()
    return _passed[storage][1]


def _starts(orders: Tensor) -> set[int]:
    axes = zip(orders.shape[:-1], orders.stride()[:-1], strict=True)
    offsets = [range(0, size * stride, stride) for size, stride in axes if stride]
    return set(map(sum, itertools.product([int(orders.storage_offset())], *offsets)))


def vouch_for(orders: Tensor) -> None:
    if _is_tracked(orders):
        _known_starts(orders).update(_starts(orders))


def check_permutations(orders: Tensor) -> None:
    if _is_tracked(orders) and _starts(orders) <= _known_starts(orders):
        return
    length = orders.shape[-1]
    visited = orders.new_zeros(*orders.shape[:-1], length + 2, dtype=torch.bool)
    visited.scatter_(-1, orders.long().clamp(-1, length) + 1, True)
    if not visited[..., 1:-1].all():
        left_out = int((~visited[..., 1:-1]).nonzero()[0, -1])
        raise ValueError(
            f"orders must hold permutations of 0 to {length - 1}, got one that lacks {left_out}"
        )
    vouch_for(orders)
