"""A 1×1 convolution with its bias, residual and ReLU in the same pass. Without a kernel it is
PyTorch's own, in the input's dtype or autocast's."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels, Term
from scanfuse.dispatch.checks import check, check_beside, check_map, check_matrix, check_positive
from scanfuse.dispatch.gradients import before_relu
from scanfuse.dispatch.layout import new_map, pixel_count, pixels
from scanfuse.dispatch.precision import as_autocast_would, like
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.reference import conv as reference


class Inputs(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    other: Tensor | None  # more channels of x


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, other: Tensor | None) -> int:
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


def _terms(x: Tensor, weight: Tensor, bias: Tensor | None, other: Tensor | None) -> list[Term]:
    if other is None:
        return [Term(pixels(x), weight, bias)]
    first, second = weight.split([x.shape[1], other.shape[1]], 2 if weight.ndim == 3 else 1)
    return [Term(pixels(x), first, bias), Term(pixels(other), second)]


def _multiply_adds(given: Inputs) -> int:
    return pixel_count(given.x) * given.weight.shape[given.weight.ndim == 3 :].numel()


@register(Kernels.pointwise, _multiply_adds)
def _pointwise(
    kernels: Kernels, given: Inputs, residual: Tensor | None, relu: bool
) -> Iterator[Tensor]:
    outputs = _check(*given)
    check_beside("residual", residual, given.x, outputs)
    yield (y := new_map(given.x, outputs))
    kernels.pointwise(pixels(y), _terms(*given), pixels(residual), relu)


@_pointwise.backward(Kernels.pointwise_backward)
def _pointwise_backward(kernels: Kernels, given: Inputs, dy: Tensor) -> Iterator[Gradients]:
    (x, weight, bias, other), outputs = given, _check(*given)
    check("dy", dy, (x.shape[0], outputs, *x.shape[2:]), like=x)
    grads = Inputs(
        new_map(x, x.shape[1]),
        torch.empty_like(weight),
        None if bias is None else torch.empty_like(bias),
        None if other is None else new_map(other, other.shape[1]),
    )
    yield grads
    kernels.pointwise_backward(_terms(*grads), _terms(*given), pixels(dy))


@_pointwise.gradient(keep_if="relu")
def _gradient(route: Route, given: Inputs, y: Tensor | None, dy: Tensor) -> Gradients:
    dy = before_relu(dy, y)
    return *_pointwise_backward(route, given, dy), dy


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
    route = _pointwise.choose(x, prefer=prefer)
    if route.is_reference:
        return reference.pointwise(x, *like(x, weight, bias, other, residual, relu))
    return _pointwise(route, Inputs(as_autocast_would(x), weight, bias, other), residual, relu)
