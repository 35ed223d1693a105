"""A 3×3 convolution with its bias, residual and ReLU in the same pass. Without a kernel it is
PyTorch's own, in the input's dtype or autocast's."""

import math
from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.checks import check, check_beside, check_map, check_positive
from scanfuse.dispatch.layout import new_map, pixel_count, pixels
from scanfuse.dispatch.precision import like
from scanfuse.dispatch.registry import given, gradients_like, register, register_gradient, spread
from scanfuse.ops.conv.pointwise import before_relu, output_if_relu
from scanfuse.reference import conv as reference

_INPUTS = "Tensor x, Tensor weight, Tensor? bias"


def _check(x: Any, weight: Any, bias: Any) -> int:
    """Returns the number of outputs."""
    check_map("x", x)
    check("weight", weight, ("outputs", x.shape[1], 3, 3), like=x)
    check_positive("the number of outputs of weight", outputs := weight.shape[0])
    check("bias", bias, (outputs,), like=x, optional=True)
    return outputs


def _multiply_adds(x: Any, weight: Any, *_: Any) -> int:
    return pixel_count(x) * math.prod(weight)


@register(
    "conv3x3", f"({_INPUTS}, Tensor? residual, bool relu, str backend) -> Tensor", _multiply_adds
)
def _conv3x3(*arguments: Any) -> Tensor:
    x, weight, bias, residual, relu, kernels, launch = arguments
    outputs = _check(x, weight, bias)
    check_beside("residual", residual, x, outputs)
    y = new_map(x, outputs)
    if launch and x.shape[0] > 0:
        kernels.conv3x3(
            pixels(y), pixels(x), weight.flatten(2), bias, pixels(residual), relu, False
        )
    return y


def input_gradient(dx: Tensor, dy: Tensor, weight: Tensor, more: Any, kernels: Kernels) -> None:
    """On a kernel's maps. `more` is added to it, and may be dx."""
    kernels.conv3x3(dx, dy, weight.flatten(2).transpose(0, 1), None, more, False, True)


@register(
    "conv3x3",
    f"({_INPUTS}, Tensor dy, bool of_x, bool of_weights, str backend) -> Tensor[]",
    lambda x, weight, bias, dy, of_x, of_weights, _: (
        (of_x + of_weights) * _multiply_adds(x, weight)
    ),
)
def _conv3x3_backward(*arguments: Any) -> list[Tensor]:
    x, weight, bias, dy, of_x, of_weights, kernels, launch = arguments
    outputs = _check(x, weight, bias)
    check("dy", dy, (x.shape[0], outputs, *x.shape[2:]), like=x)
    dx, dweight, dbias = new_map(x, x.shape[1]) if of_x else None, None, None
    if of_weights:
        dweight, dbias = gradients_like([weight, bias], x.shape[0] == 0, torch.contiguous_format)
    if launch and x.shape[0] > 0 and dx is not None:
        input_gradient(pixels(dx), pixels(dy), weight, None, kernels)
    if launch and x.shape[0] > 0 and dweight is not None:
        kernels.conv3x3_backward(dweight.flatten(2), dbias, pixels(x), pixels(dy))
    return given([dx, dweight, dbias])


def _gradient(inputs: Any, kept: Any, dy: Tensor) -> list[Tensor | None]:
    x, weight, bias, residual, _, backend = inputs
    dy, of_weights = before_relu(dy, kept[0]), any(t.requires_grad for t in given([weight, bias]))
    grads = _conv3x3_backward(x, weight, bias, dy, x.requires_grad, of_weights, backend)
    wanted = [x if x.requires_grad else None, *([weight, bias] if of_weights else [None, None])]
    return [*spread(grads, wanted), None if residual is None else dy]


register_gradient(_conv3x3, _gradient, keep=output_if_relu)


def conv3x3(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    relu: bool = False,
    prefer: str | None = None,
) -> Tensor:
    """`relu(conv3×3(x) + residual)`, padded with zeros."""
    backend = backends.choose("conv3x3", x, preferred=prefer)
    if backend == backends.REFERENCE:
        return reference.conv3x3(x, *like(x, weight, bias, residual, relu))
    return _conv3x3(x, weight, bias, residual, relu, backend)
