"""The back end that the caller has asked for.

Checkpointing runs a forward pass again inside the backward pass: later, and on a GPU in another
thread. It must make the same choices. So each thread notes how many autograd nodes it had made at
each change, and a recomputation looks up the node that it serves.
"""

import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from scanfuse.dispatch.torch_private import backward_pass, next_node_number, running_node_number

type History = deque[tuple[int, str | None]]  # (from this node on, the name), newest first


class _Preference(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.stated_in = -1  # which backward pass, if any
        self.history: History = deque(maxlen=4096)


_own = _Preference()
_last_forward: History = _own.history  # of the thread that last ran a forward pass


def _set(name: str | None, stated_in: int) -> None:
    _own.name, _own.stated_in = name, stated_in
    if not torch.compiler.is_compiling() and backward_pass() < 0:
        _own.history.appendleft((next_node_number(), name))


@contextmanager
def preferring(name: str) -> Iterator[None]:
    before = _own.name, _own.stated_in
    _set(name, -1 if torch.compiler.is_compiling() else backward_pass())
    try:
        yield
    finally:
        _set(*before)


def preference() -> str | None:
    global _last_forward
    if torch.compiler.is_compiling():
        return _own.name
    if (running := backward_pass()) < 0:
        _last_forward = _own.history
        return _own.name
    if running == _own.stated_in or (node := running_node_number()) is None:
        return _own.name
    changes = tuple(_own.history or _last_forward)
    return next((name for first, name in changes if first <= node), None)
