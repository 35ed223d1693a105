"""The models' dense convolutions, each with its bias, residual and ReLU in the same pass.

Without a kernel they are PyTorch's own, in the input's dtype or autocast's.
"""

import math
from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.ops.checks import check, check_beside, check_map, check_positive
from scanfuse.ops.layout import new_map, pixel_count, pixels
from scanfuse.ops.precision import like
from scanfuse.ops.registry import register, register_gradient
from scanfuse.reference import conv as reference


def _new_output(x: Tensor, outputs: int, bias: Any, residual: Any) -> Tensor:
    check_positive("the number of outputs of weight", outputs)
    check("bias", bias, (outputs,), like=x, optional=True)
    check_beside("residual", residual, x, outputs)
    return new_map(x, outputs)


def _before_relu(dy: Tensor, y: Tensor | None) -> Tensor:
    return dy if y is None else torch.ops.aten.threshold_backward(dy, y, 0)


def _bias_gradient(dy: Tensor, bias: Tensor | None) -> Tensor | None:
    return None if bias is None else pixels(dy).float().flatten(0, 2).sum(0)


def weight_gradients(dy: Tensor, x: Tensor) -> Tensor:
    """(batch, outputs, inputs): each item's gradient of a 1×1 convolution's weight."""
    return pixels(dy).flatten(1, 2).float().mT @ pixels(x).flatten(1, 2).float()


@register(
    "pointwise",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? other, Tensor? other_scale, Tensor? residual,"
    " bool relu, str backend) -> Tensor",
    lambda x, weight, *_: pixel_count(x) * weight[-2] * weight[-1],
)
def _pointwise(*arguments: Any) -> Tensor:
    x, weight, bias, other, other_scale, residual, relu, kernels, launch = arguments
    check_map("x", x)
    check_beside("other", other, x, "channels")
    check_beside("other_scale", other_scale, x, 1)
    inputs = x.shape[1] + (0 if other is None else other.shape[1])
    check("weight", weight, ("outputs", inputs), (x.shape[0], "outputs", inputs), like=x)
    y = _new_output(x, weight.shape[-2], bias, residual)
    if launch and x.shape[0] > 0:
        maps = pixels(y), pixels(x), pixels(other), pixels(other_scale)
        matrices = (weight if weight.ndim == 3 else weight[None]).mT
        kernels.pointwise(*maps, matrices, bias, pixels(residual), relu)
    return y


def _pointwise_gradient(inputs: Any, kept: Any, dy: Any) -> list[Tensor | None]:
    x, weight, bias, other, scale, residual, _, backend = inputs
    dy, channels = _before_relu(dy, kept[0]), x.shape[1]
    dx = pointwise(dy, weight[..., :channels].mT, prefer=backend) if x.requires_grad else None
    dweight, dother, dscale = weight_gradients(dy, x), None, None
    if other is not None:
        dother = pointwise(dy, weight[..., channels:].mT, prefer=backend)
        if scale is not None:
            dscale = (dother * other).sum(1, keepdim=True)
            dother, other = dother * scale, other * scale
        dweight = torch.cat([dweight, weight_gradients(dy, other)], 2)
    dweight = dweight if weight.ndim == 3 else dweight.sum(0)
    return [dx, dweight, _bias_gradient(dy, bias), dother, dscale, None if residual is None else dy]


def _output_if_relu(inputs: Any, y: Tensor) -> list[Tensor | None]:
    return [y if inputs[-2] else None]


register_gradient(_pointwise, _pointwise_gradient, keep=_output_if_relu)


def pointwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    other: Tensor | None = None,
    other_scale: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    prefer: str | None = None,
) -> Tensor:
    """`relu(conv1×1([x, other_scale · other]) + residual)`, with no joined tensor.

    The weight is (outputs, inputs), with or without (1, 1), or per item (batch, outputs, inputs).
    """
    weight = weight.flatten(1) if weight.ndim == 4 else weight
    arguments = weight, bias, other, other_scale, residual, relu
    backend = backends.choose("pointwise", x, preferred=prefer)
    if backend == backends.REFERENCE:
        return reference.pointwise(x, *like(x, *arguments))
    return _pointwise(x, *arguments, backend)


@register(
    "conv3x3",
    "(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, bool relu, str backend) -> Tensor",
    lambda x, weight, *_: pixel_count(x) * math.prod(weight),
)
def _conv3x3(*arguments: Any) -> Tensor:
    x, weight, bias, residual, relu, kernels, launch = arguments
    check_map("x", x)
    check("weight", weight, ("outputs", x.shape[1], 3, 3), like=x)
    y = _new_output(x, weight.shape[0], bias, residual)
    if launch and x.shape[0] > 0:
        kernels.conv3x3(pixels(y), pixels(x), weight.contiguous(), bias, pixels(residual), relu)
    return y


def _conv3x3_gradient(inputs: Any, kept: Any, dy: Any) -> list[Tensor | None]:
    x, weight, bias, residual, _, backend = inputs
    dy, dx, dweight = _before_relu(dy, kept[0]), None, None
    if x.requires_grad:
        dx = conv3x3(dy, weight.transpose(0, 1).flip(2, 3), prefer=backend)
    if weight.requires_grad:
        dweight = torch.nn.grad.conv2d_weight(x.float(), weight.shape, dy.float(), padding=1)
    return [dx, dweight, _bias_gradient(dy, bias), None if residual is None else dy]


register_gradient(_conv3x3, _conv3x3_gradient, keep=_output_if_relu)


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
