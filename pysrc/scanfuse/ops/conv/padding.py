"""Crops a map, or repeats its last row and column."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def _resized(x: Tensor, axis: int, side: int) -> Tensor:
    return x.index_select(axis, torch.arange(side, device=x.device).clamp(max=x.shape[axis] - 1))


class _Resize(torch.autograd.Function):
    """For a compiled graph. With a slice it would hold only for some sizes. Inductor's CPU code is
    wrong for the gradients of both `F.pad` and `index_select`, so this one only gathers."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, axis: int, side: int) -> Tensor:
        return _resized(x, axis, side)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.axis, ctx.side = inputs[1], inputs[0].shape[inputs[1]]

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        def positions(count: int) -> Tensor:
            return torch.arange(count, device=dy.device).view(-1, *[1] * (3 - ctx.axis))

        inputs, outputs = positions(ctx.side), positions(dy.shape[ctx.axis])
        repeats = torch.where(outputs >= ctx.side, dy, 0).sum(ctx.axis, keepdim=True)
        dx = torch.where(inputs < dy.shape[ctx.axis], _resized(dy, ctx.axis, ctx.side), 0)
        return torch.where(inputs == ctx.side - 1, dx + repeats, dx), None, None


def crop_or_pad(x: Tensor, height: int, width: int) -> Tensor:
    if torch.compiler.is_compiling():
        return _Resize.apply(_Resize.apply(x, 2, height), 3, width)
    if height <= x.shape[2] and width <= x.shape[3]:
        return x[:, :, :height, :width]
    return F.pad(x, (0, width - x.shape[3], 0, height - x.shape[2]), mode="replicate")
