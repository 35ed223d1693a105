"""A soft assignment's sigmoid and softmax, in one pass over the scores where there is a kernel."""

from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.ops.checks import check, check_positive
from scanfuse.ops.registry import or_zeros, register, register_gradient

_FLOAT = (torch.float32,)


def _check(dots: Any, factors: Any) -> None:
    check("dots", dots, ("batch", "heads", "K", "pixels"), dtypes=_FLOAT)
    check_positive("K", dots.shape[2])
    check("factors", factors, (*dots.shape[:2], 1, dots.shape[3]), like=dots, dtypes=_FLOAT)


@register(
    "soft_scores",
    "(Tensor dots, Tensor factors, Tensor shift, str backend) -> (Tensor, Tensor)",
    lambda *_: 0,
)
def _soft_scores(
    dots: Tensor, factors: Tensor, shift: Tensor, kernels: Any, launch: bool
) -> tuple[Tensor, Tensor]:
    _check(dots, factors)
    check("shift", shift, (1,), like=dots, dtypes=_FLOAT)
    results = dots.new_empty(dots.shape), dots.new_empty(dots.shape)
    if launch and dots.numel() > 0:
        kernels.soft_scores(*results, dots, factors, shift)
    return results


@register(
    "soft_scores",
    "(Tensor dots, Tensor factors, Tensor gates, Tensor shares, Tensor dgates, Tensor dshares,"
    " str backend) -> Tensor[]",
    lambda *_: 0,
)
def _soft_scores_backward(dots: Tensor, factors: Tensor, *arguments: Any) -> list[Tensor]:
    *planes, kernels, launch = arguments
    _check(dots, factors)
    for name, plane in zip(("gates", "shares", "dgates", "dshares"), planes, strict=True):
        check(name, plane, dots.shape, like=dots, dtypes=_FLOAT)
    ddots, dfactors, dshift = (dots.new_empty(t.shape) for t in (dots, factors, factors))
    if launch and dots.numel() > 0:
        kernels.soft_scores_backward(ddots, dfactors, dshift, dots, factors, *planes)
    return [ddots, dfactors, dshift.sum()[None]]


def _gradient(inputs: Any, kept: Any, *incoming: Any) -> list[Tensor]:
    return _soft_scores_backward(*inputs[:2], *kept, *or_zeros(incoming, kept), inputs[3])


register_gradient(_soft_scores, _gradient, keep=lambda _, output: output)


def soft_scores(dots: Tensor, factors: Tensor, shift: Tensor, prefer: str) -> tuple[Tensor, Tensor]:
    """The sigmoid of `dots · factors + shift`, (batch, heads, K, pixels), and its softmax on K."""
    backend = backends.choose("soft_scores", dots, preferred=prefer)
    if backend != backends.REFERENCE:
        return _soft_scores(dots, factors, shift, backend)
    logits = dots * factors
    return torch.sigmoid(logits + shift), logits.softmax(2)
