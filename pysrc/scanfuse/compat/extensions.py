"""What the stand-ins for compiled extensions share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def recomputed_gradients(
    function: Callable[..., Tensor], tensors: Sequence[Tensor | None], dout: Tensor
) -> tuple[Tensor, list[Any]]:
    """The result, and a gradient per tensor. An extension's forward call cannot tell whether a
    backward one will follow, so it keeps nothing, and this runs it again."""
    leaves = [None if t is None else t.detach().requires_grad_() for t in tensors]
    with torch.enable_grad():
        y = function(*leaves)
    grads = iter(torch.autograd.grad(y, [t for t in leaves if t is not None], dout))
    return y.detach(), [None if t is None else next(grads) for t in leaves]
