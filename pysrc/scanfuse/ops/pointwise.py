"""A 1×1 convolution with its gate, bias, residual and ReLU in the same pass. Without a kernel it is
PyTorch's own, in the input's dtype or autocast's."""

from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Term
from scanfuse.ops.checks import check, check_beside, check_map, check_matrix, check_positive
from scanfuse.ops.layout import new_map, pixel_count, pixels
from scanfuse.ops.precision import like
from scanfuse.ops.registry import given, gradients_like, register, register_gradient, spread
from scanfuse.reference import conv as reference

_TERMS = "Tensor x, Tensor weight, Tensor? bias, Tensor? gate, Tensor? other, Tensor? other_weight"


def _check(x: Any, weight: Any, bias: Any, gate: Any, other: Any, other_weight: Any) -> int:
    """Returns the number of outputs."""
    check_map("x", x)
    batch, channels, _, _ = x.shape
    if weight.ndim == 3:
        check("weight", weight, (batch, "outputs", channels), like=x)
        check_positive("the number of outputs of weight", outputs := weight.shape[1])
    else:
        outputs = check_matrix("weight", weight, "outputs", channels, x)
    check("bias", bias, (outputs,), like=x, optional=True)
    check("gate", gate, (batch, channels), like=x, optional=True)
    if other is not None or other_weight is not None:
        check_map("other", other)
        check_beside("other", other, x, other.shape[1])
        shape = (*weight.shape[: weight.ndim == 3], outputs, other.shape[1])
        check("other_weight", other_weight, shape, (*shape, 1, 1)[: weight.ndim], like=x)
    return outputs


def _terms(x: Any, weight: Any, bias: Any, gate: Any, other: Any, other_weight: Any) -> list[Term]:
    first = Term(pixels(x), weight, bias, gate)
    return [first] if other is None else [first, Term(pixels(other), other_weight)]


def _multiply_adds(x: Any, weight: Any, bias: Any, gate: Any, other: Any, *_: Any) -> int:
    return pixel_count(x) * weight[len(weight) == 3] * (x[1] + (other[1] if other else 0))


@register(
    "pointwise", f"({_TERMS}, Tensor? residual, bool relu, str backend) -> Tensor", _multiply_adds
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
    f"({_TERMS}, Tensor dy, str backend) -> Tensor[]",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _pointwise_backward(*arguments: Any) -> list[Tensor]:
    *tensors, dy, kernels, launch = arguments
    x, other = tensors[0], tensors[4]
    check_beside("dy", dy, x, _check(*tensors))
    dother = None if other is None else new_map(other, other.shape[1])
    *grads, dother_weight = gradients_like([*tensors[1:4], tensors[5]], zeroed=x.shape[0] == 0)
    grads = [new_map(x, x.shape[1]), *grads, dother, dother_weight]
    if launch and x.shape[0] > 0:
        kernels.pointwise_backward(_terms(*grads), _terms(*tensors), pixels(dy))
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
    gate: Tensor | None = None,
    other: tuple[Tensor, Tensor] | None = None,
    residual: Tensor | None = None,
    relu: bool = False,
    prefer: str | None = None,
) -> Tensor:
    """`relu(conv1×1(gate · x) + conv1×1(other) + residual)`

    Args:
        weight: (outputs, inputs), with or without (1, 1), or per item (batch, outputs, inputs).
        gate: (batch, inputs).
        other: a second map, and its weight, of the same kind.
    """
    arguments = weight, bias, gate, *(other or (None, None)), residual, relu
    backend = backends.choose("pointwise", x, preferred=prefer)
    if backend == backends.REFERENCE:
        return reference.pointwise(x, *like(x, *arguments))
    return _pointwise(x, *arguments, backend)
