"""A 3×3 convolution with its bias, residual and ReLU in the same pass. Without a kernel it is
PyTorch's own, in the input's dtype or autocast's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.checks import check, check_beside, check_map, check_positive
from scanfuse.dispatch.gradients import before_relu
from scanfuse.dispatch.layout import new_map, pixel_count, pixels
from scanfuse.dispatch.precision import as_autocast_would, like
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.reference import conv as reference


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> int:
    """Returns the number of outputs."""
    check_map("x", x)
    check("weight", weight, ("outputs", x.shape[1], 3, 3), like=x)
    check_positive("the number of outputs of weight", outputs := weight.shape[0])
    check("bias", bias, (outputs,), like=x, optional=True)
    return outputs


@register(Kernels.conv3x3, lambda x, weight: pixel_count(x) * weight.numel())
def _conv3x3(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    relu: bool,
) -> Iterator[Tensor]:
    outputs = _check(x, weight, bias)
    check_beside("residual", residual, x, outputs)
    yield (y := new_map(x, outputs))
    kernels.conv3x3(pixels(y), pixels(x), weight.flatten(2), bias, pixels(residual), relu, False)


def input_gradient(
    dx: Tensor, dy: Tensor, weight: Tensor, more: Tensor | None, kernels: Kernels
) -> None:
    """On a kernel's maps. `more` is added to it, and may be dx."""
    kernels.conv3x3(dx, dy, weight.flatten(2).transpose(0, 1), None, more, False, True)


@_conv3x3.backward(
    Kernels.conv3x3_backward,
    lambda x, weight, of_x, of_weights: (of_x + of_weights) * pixel_count(x) * weight.numel(),
)
def _conv3x3_backward(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    dy: Tensor,
    of_x: bool,
    of_weights: bool,
) -> Iterator[Gradients]:
    outputs = _check(x, weight, bias)
    check("dy", dy, (x.shape[0], outputs, *x.shape[2:]), like=x)
    dx = new_map(x, x.shape[1]) if of_x else None
    dweight = weight.new_empty(weight.shape) if of_weights else None
    dbias = torch.empty_like(bias) if of_weights and bias is not None else None
    yield dx, dweight, dbias
    if dx is not None:
        input_gradient(pixels(dx), pixels(dy), weight, None, kernels)
    if dweight is not None:
        kernels.conv3x3_backward(dweight.flatten(2), dbias, pixels(x), pixels(dy))


@_conv3x3.gradient(keep_if="relu")
def _gradient(
    route: Route, x: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor | None, dy: Tensor
) -> Gradients:
    dy, of_weights = (
        before_relu(dy, y),
        weight.requires_grad or (bias is not None and bias.requires_grad),
    )
    return *_conv3x3_backward(route, x, weight, bias, dy, x.requires_grad, of_weights), dy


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
    route = _conv3x3.choose(x, prefer=prefer)
    if route.is_reference:
        return reference.conv3x3(x, *like(x, weight, bias, residual, relu))
    return _conv3x3(route, as_autocast_would(x), weight, bias, residual, relu)
