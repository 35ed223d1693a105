"""The models' dense convolutions, each with its bias, residual and ReLU in the same pass.

Without a kernel they are PyTorch's own, in the input's dtype or autocast's.
"""

import math
from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.ops.checks import check, check_beside, check_choice, check_map, check_positive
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


def _check_gradient(x: Any, dy: Any) -> None:
    check_map("x", x)
    check_map("dy", dy)
    check_beside("dy", dy, x, "outputs")


@register(
    "pointwise",
    "(Tensor dy, Tensor x, bool per_item, int taps, bool biased, str backend) -> (Tensor, Tensor)",
    lambda dy, x, _, taps, *__: math.prod(dy) * x[1] * taps,
)
def _weight_backward(
    dy: Tensor, x: Tensor, per_item: bool, taps: int, biased: bool, kernels: Any, launch: bool
) -> tuple[Tensor, Tensor]:
    """The float32 gradients of a 1×1 or 3×3 convolution's flattened weight, and of its bias."""
    _check_gradient(x, dy)
    check_choice("taps", taps, (1,) if per_item else (1, 9))
    make = dy.new_empty if x.shape[0] > 0 else dy.new_zeros
    dweight = make((*x.shape[:per_item], dy.shape[1], x.shape[1] * taps), dtype=torch.float32)
    dbias = make(dy.shape[1] * biased, dtype=torch.float32)
    if launch and x.shape[0] > 0:
        if taps == 1:
            kernels.outer_sum(dweight, pixels(dy), pixels(x))
        else:
            kernels.conv3x3_backward(dweight, pixels(x), pixels(dy))
        if biased:
            kernels.pixel_sum(dbias, pixels(dy))
    return dweight, dbias


def weight_gradients(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, prefer: str
) -> tuple[Tensor, Tensor | None]:
    """Of a convolution of x. A weight of three axes is one matrix per item."""
    backend, taps = (
        backends.choose("pointwise", x, preferred=prefer),
        math.prod(weight.shape[2:]) if weight.ndim == 4 else 1,
    )
    if backend == backends.REFERENCE:  # where only the clusters' 1×1 convolutions ask
        rows = pixels(dy).flatten(0, 2).float()
        dweight, dbias = rows.T @ pixels(x).flatten(0, 2).float(), rows.sum(0)
    else:
        dweight, dbias = _weight_backward(dy, x, weight.ndim == 3, taps, bias is not None, backend)
    return dweight.view(weight.shape), None if bias is None else dbias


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
    dweight, dbias = weight_gradients(dy, x, weight[..., :channels], bias, backend)
    dother = dscale = None
    if other is not None:
        dother = pointwise(dy, weight[..., channels:].mT, prefer=backend)
        if scale is not None:
            dscale = (dother * other).sum(1, keepdim=True)
            dother, other = dother * scale, other * scale
        rest = weight_gradients(dy, other, weight[..., channels:], None, backend)[0]
        dweight = torch.cat([dweight, rest], -1)
    return [dx, dweight, dbias, dother, dscale, None if residual is None else dy]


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


def gated_pointwise(
    x: Tensor, gate: Tensor, weight: Tensor, other_weight: Tensor, **rest: Any
) -> Tensor:
    """`pointwise` on `gate · x` and another map, for a gate of (batch, 1, channels). It is folded
    into the weight, unless x is the smaller of the two."""
    if not torch.compiler.is_compiling() and x.shape[2] * x.shape[3] < 2 * len(weight):
        return pointwise(x * gate.mT[..., None], torch.cat([weight, other_weight], 1), **rest).to(
            x.dtype
        )
    return pointwise(
        x, torch.cat([weight * gate, other_weight.expand(x.shape[0], -1, -1)], 2), **rest
    )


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
    dy, dx, dweight, dbias = _before_relu(dy, kept[0]), None, None, None
    if x.requires_grad:
        dx = conv3x3(dy, weight.transpose(0, 1).flip(2, 3), prefer=backend)
    if weight.requires_grad or (bias is not None and bias.requires_grad):
        dweight, dbias = weight_gradients(dy, x, weight, bias, backend)
    return [dx, dweight, dbias, None if residual is None else dy]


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
