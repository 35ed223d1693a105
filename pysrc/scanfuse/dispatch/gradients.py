"""What backward formulas share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from scanfuse.dispatch.precision import in_full_precision


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def gradients_like[Group: tuple[Any, ...]](
    group: Group, memory_format: torch.memory_format = torch.preserve_format
) -> Group:
    """A NamedTuple with each tensor replaced by an uninitialised one."""
    return type(group)(
        *[
            torch.empty_like(v, memory_format=memory_format) if isinstance(v, Tensor) else v
            for v in group
        ]
    )


def before_relu(dy: Tensor, y: Tensor | None) -> Tensor:
    return dy if y is None else torch.ops.aten.threshold_backward.default(dy, y, 0)


def recomputed(
    composition: Callable[..., Tensor],
    inputs: Sequence[Tensor | None],
    dy: Tensor,
    widened: bool = True,
) -> list[Tensor | None]:
    """Runs an op's plain PyTorch form again, and gives the gradients of that."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # A view hides from autograd how one input depends on another.
        views: list[Any] = [t if t is None else t.view_as(t) for t in inputs]
        y = in_full_precision(composition, *views) if widened else composition(*views)
    leaves = {i: t for i, t in enumerate(views) if t is not None and t.requires_grad}
    grads = torch.autograd.grad(
        y, list(leaves.values()), dy.to(y.dtype), create_graph=again, allow_unused=True
    )
    found = dict(zip(leaves, grads, strict=True))
    return [found.get(i) for i in range(len(inputs))]
