"""Norms over channels."""

from collections.abc import Iterator

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels, Norm
from scanfuse.dispatch.checks import check, check_map
from scanfuse.dispatch.layout import new_map, pixels
from scanfuse.dispatch.precision import as_reference
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.reference import norm as reference


def check_norm(name: str, norm: Norm, x: Tensor) -> None:
    check(f"{name}'s weight", norm.weight, (x.shape[1],), like=x)
    check(f"{name}'s bias", norm.bias, (x.shape[1],), like=x)


def new_norm_gradients(norm: Norm) -> tuple[Tensor, Tensor]:
    assert norm.weight is not None and norm.bias is not None
    return torch.empty_like(norm.weight), torch.empty_like(norm.bias)


@register(Kernels.channel_norm, lambda: 0)
def _channel_norm(kernels: Kernels, x: Tensor, norm: Norm) -> Iterator[Tensor]:
    check_map("x", x)
    check_norm("the norm", norm, x)
    yield (y := new_map(x, x.shape[1]))
    kernels.channel_norm(pixels(y), pixels(x), norm)


@_channel_norm.backward(Kernels.channel_norm_backward)
def _channel_norm_backward(
    kernels: Kernels, x: Tensor, norm: Norm, dy: Tensor
) -> Iterator[Gradients]:
    check_map("x", x)
    check_norm("the norm", norm, x)
    check("dy", dy, x.shape, like=x)
    dx, dnorm = new_map(x, x.shape[1]), new_norm_gradients(norm)
    yield dx, *dnorm
    kernels.channel_norm_backward(pixels(dx), *dnorm, pixels(x), norm, pixels(dy), None)


@_channel_norm.gradient()
def _gradient(route: Route, x: Tensor, norm: Norm, dy: Tensor) -> Gradients:
    return _channel_norm_backward(route, x, norm, dy)


def channel_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, centred: bool, eps: float, prefer: str | None = None
) -> Tensor:
    """LayerNorm over the channels of a map if centred, else RMS norm with a bias."""
    route, norm = _channel_norm.choose(x, prefer=prefer), Norm(weight, bias, centred, eps)
    if route.is_reference:
        return as_reference(reference.channel_norm, x, *norm).to(x.dtype)
    return _channel_norm(route, x, norm)
