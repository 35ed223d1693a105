"""cuDNN's convolutions: wide 3×3s, and the FFT conv block's on a back end that has no others."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from scanfuse.backends.signatures import Kernels, Term


def _square(weight: Tensor) -> Tensor:
    side = 3 if weight.shape[2:] == (9,) else 1
    return weight.reshape(*weight.shape[:2], side, side)


def _gated(x: Tensor, term: Term) -> Tensor:
    return x if term.by_channel is None else x * term.by_channel[:, None, None]


def _finish(out: Tensor, y: Tensor, other: Tensor | None, relu: bool) -> None:
    if other is not None:
        y = torch.add(y, other, out=out)
    if relu:
        torch.clamp(y.to(out.dtype), min=0, out=out)
    elif other is None:
        out.copy_(y)


class Library(Kernels):
    """As in the block, a term has no bias, no gate by pixel, and one weight for all items."""

    def __init__(self, kernels: Kernels) -> None:
        self.operands, self.kernels = kernels.operands, kernels

    def _narrowed(self, x: Tensor, *tensors: Tensor | None) -> list[Any]:
        operands = self.operands(x, "conv")
        dtype = torch.float32 if operands == "tf32" else getattr(torch, operands)
        return [t if t is None else t.to(dtype) for t in tensors]

    def _convolve(
        self, like: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> Tensor:
        """In the precision of the map `like`."""
        x, weight, bias = self._narrowed(like, x.movedim(3, 1), _square(weight), bias)
        return F.conv2d(x, weight, bias, padding=weight.shape[2] // 2).movedim(1, 3)

    def _weight_gradient(self, like: Tensor, dweight: Tensor, x: Tensor, dy: Tensor) -> None:
        x, dy = self._narrowed(like, x.movedim(3, 1), dy.movedim(3, 1))
        shape = _square(dweight).shape
        found = conv2d_weight(x, shape, dy, padding=shape[2] // 2)
        dweight.copy_(found.reshape(dweight.shape))

    def conv3x3(
        self,
        out: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        relu: bool,
        flipped: bool,
    ) -> None:
        weight = weight.flip(2) if flipped else weight
        if self.kernels.has("finish_convolution"):
            self.kernels.finish_convolution(out, self._convolve(x, x, weight), bias, residual, relu)
        else:
            _finish(out, self._convolve(x, x, weight, bias), residual, relu)

    def conv3x3_backward(
        self, dweight: Tensor, dbias: Tensor | None, x: Tensor, dy: Tensor
    ) -> None:
        self._weight_gradient(x, dweight, x, dy)
        if dbias is not None and dbias.dtype == torch.float32:
            torch.sum(dy, (0, 1, 2), dtype=torch.float32, out=dbias)
        elif dbias is not None:
            dbias.copy_(dy.sum((0, 1, 2), dtype=torch.float32))

    def pointwise(
        self, out: Tensor, terms: list[Term], residual: Tensor | None, relu: bool
    ) -> None:
        y, *more = (self._convolve(terms[0].x, _gated(t.x, t), t.weight) for t in terms)
        _finish(out, y, more[0] if more else residual, relu)

    def pointwise_backward(self, grads: list[Term], terms: list[Term], dy: Tensor) -> None:
        for grad, term in zip(grads, terms, strict=True):
            self._weight_gradient(terms[0].x, grad.weight, _gated(term.x, term), dy)
            dgated = self._convolve(terms[0].x, dy, term.weight.transpose(0, 1))
            if grad.by_channel is not None:
                torch.sum(dgated * term.x, (1, 2), dtype=torch.float32, out=grad.by_channel)
            grad.x.copy_(_gated(dgated, term))
