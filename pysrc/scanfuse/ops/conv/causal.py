"""Mamba's depthwise causal convolution, with its SiLU."""

from collections.abc import Iterator

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.checks import are_tensors, check, check_positive
from scanfuse.dispatch.precision import as_reference
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.reference import conv as reference
from scanfuse.reference.paths import FORWARDS, Path


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, path: Path) -> None:
    check("x", x, ("batch", "D", "L"))
    check("weight", weight, (x.shape[1], "width"), like=x)
    check("bias", bias, (x.shape[1],), like=x, optional=True)
    for name, size in (("D", x.shape[1]), ("L", x.shape[2]), ("the width", weight.shape[1])):
        check_positive(name, size)
    path.check(x.shape[2])


@register(Kernels.causal_conv, lambda x, weight: x.numel() * weight.shape[1])
def _causal_conv(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, path: Path
) -> Iterator[Tensor]:
    _check(x, weight, bias, path)
    yield (y := torch.empty_like(x))
    kernels.causal_conv(y.mT, x.mT, weight, bias, path.order(x), silu)


@_causal_conv.backward(Kernels.causal_conv_backward)
def _causal_conv_backward(
    kernels: Kernels,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    silu: bool,
    path: Path,
    dy: Tensor,
) -> Iterator[Gradients]:
    _check(x, weight, bias, path)
    check("dy", dy, x.shape, like=x)
    dx, dweight = torch.empty_like(x), torch.empty_like(weight)
    dbias = None if bias is None else torch.empty_like(bias)
    yield dx, dweight, dbias
    order = path.order(x)
    kernels.causal_conv_backward(dx.mT, dweight, dbias, x.mT, weight, bias, order, silu, dy.mT)


@_causal_conv.gradient()
def _gradient(
    route: Route, x: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, path: Path, dy: Tensor
) -> Gradients:
    return _causal_conv_backward(route, x, weight, bias, silu, path, dy)


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, silu: bool = True, path: Path = FORWARDS
) -> Tensor:
    """x is (batch, D, L), and the weight (D, width). Its last tap is for the step itself, and the
    others for those before it on the path. The result has x's order, dtype and layout."""
    if not are_tensors(x, weight, bias):
        _check(x, weight, bias, path)
    route = _causal_conv.choose(x)
    if not route.is_reference:
        return _causal_conv(route, x, weight, bias, silu, path)
    _check(x, weight, bias, path)
    return as_reference(reference.causal_conv, x, weight, bias, silu, path).to(x.dtype)
