"""A 1×1 convolution with its bias, residual and ReLU in the same pass. Without a kernel it is
PyTorch's own, in the input's dtype or autocast's."""

import math
from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Term
from scanfuse.dispatch.checks import check, check_beside, check_map, check_matrix, check_positive
from scanfuse.dispatch.layout import new_map, pixel_count, pixels
from scanfuse.dispatch.precision import like
from scanfuse.dispatch.registry import given, gradients_like, register, register_gradient, spread
from scanfuse.reference import conv as reference

_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? other"


def _check(x: Any, weight: Any, bias: Any, other: Any) -> int:
    """Returns the number of outputs."""
    check_map("x", x)
    batch, inputs, _, _ = x.shape
    if other is not None:
        check_map("other", other)
        check_beside("other", other, x, other.shape[1])
        inputs += other.shape[1]
    if weight.ndim == 3:
        check("weight", weight, (batch, "outputs", inputs), like=x)
        check_positive("the number of outputs of weight", outputs := weight.shape[1])
    else:
        outputs = check_matrix("weight", weight, "outputs", inputs, x)
    check("bias", bias, (outputs,), like=x, optional=True)
    return outputs


def _terms(x: Tensor, weight: Tensor, bias: Any, other: Any) -> list[Term]:
    if other is None:
        return [Term(pixels(x), weight, bias)]
    first, second = weight.split([x.shape[1], other.shape[1]], 2 if weight.ndim == 3 else 1)
    return [Term(pixels(x), first, bias), Term(pixels(other), second)]


def _multiply_adds(x: Any, weight: Any, *_: Any) -> int:
    return pixel_count(x) * math.prod(weight[1:] if len(weight) == 3 else weight)


@register(
    "pointwise", f"({_INPUTS}, Tensor? residual, bool relu, str backend) -> Tensor", _multiply_adds
)
def _pointwise(*arguments: Any) -> Tensor:
    *tensors, residual, relu, kernels, launch = arguments
    x, outputs = tensors[0], _check(*tensors)
    check_beside("residual", residual, x, outputs)
    y = new_map(x, outputs)
    if launch and x.shape[0] > 0:
        kernels.pointwise(pixels(y), _terms(*tensors), pixels(residual), relu)
    return y


@register(
    "pointwise",
    f"({_INPUTS}, Tensor dy, str backend) -> Tensor[]",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _pointwise_backward(*arguments: Any) -> list[Tensor]:
    x, weight, bias, other, dy, kernels, launch = arguments
    outputs = _check(x, weight, bias, other)
    check("dy", dy, (x.shape[0], outputs, *x.shape[2:]), like=x)
    dx, dother = (None if t is None else new_map(t, t.shape[1]) for t in (x, other))
    grads: Any = [dx, *gradients_like([weight, bias], zeroed=x.shape[0] == 0), dother]
    if launch and x.shape[0] > 0:
        kernels.pointwise_backward(_terms(*grads), _terms(x, weight, bias, other), pixels(dy))
    return given(grads)


def before_relu(dy: Tensor, y: Tensor | None) -> Tensor:
    return dy if y is None else torch.ops.aten.threshold_backward.default(dy, y, 0)


def output_if_relu(inputs: Any, y: Tensor) -> list[Tensor | None]:
    return [y if inputs[-2] else None]


def _gradient(inputs: Any, kept: Any, dy: Tensor) -> list[Tensor | None]:
    *tensors, residual, _, backend = inputs
    dy = before_relu(dy, kept[0])
    grads = spread(_pointwise_backward(*tensors, dy, backend), tensors)
    return [*grads, None if residual is None else dy]


register_gradient(_pointwise, _gradient, keep=output_if_relu)


def pointwise(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    other: Tensor | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    prefer: str | None = None,
) -> Tensor:
    """`relu(conv1×1([x, other]) + residual)`, with no joined tensor.

    The weight is (outputs, inputs), with or without (1, 1), or per item (batch, outputs, inputs).
    """
    arguments = weight, bias, other, residual, relu
    backend = backends.choose("pointwise", x, preferred=prefer)
    if backend == backends.REFERENCE:
        return reference.pointwise(x, *like(x, *arguments))
    return _pointwise(x, *arguments, backend)
