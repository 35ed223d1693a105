"""Norms over channels."""

from typing import Any

from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Norm
from scanfuse.dispatch.checks import check, check_map
from scanfuse.dispatch.layout import new_map, pixels
from scanfuse.dispatch.precision import in_full_precision
from scanfuse.dispatch.registry import gradients_like, register, register_gradient
from scanfuse.reference import norm as reference

_NORM = "Tensor x, Tensor weight, Tensor bias, bool centred, float eps"


def check_norm(name: str, weight: Any, bias: Any, x: Tensor) -> None:
    check(f"{name}'s weight", weight, (x.shape[1],), like=x)
    check(f"{name}'s bias", bias, (x.shape[1],), like=x)


@register("norm", f"({_NORM}, str backend) -> Tensor", lambda *_: 0)
def _channel_norm(*arguments: Any) -> Tensor:
    x, *norm, kernels, launch = arguments
    check_map("x", x)
    check_norm("the norm", norm[0], norm[1], x)
    y = new_map(x, x.shape[1])
    if launch and x.shape[0] > 0:
        kernels.channel_norm(pixels(y), pixels(x), Norm(*norm))
    return y


@register("norm", f"({_NORM}, Tensor dy, str backend) -> Tensor[]", lambda *_: 0)
def _channel_norm_backward(*arguments: Any) -> list[Tensor]:
    x, *norm, dy, kernels, launch = arguments
    check_map("x", x)
    check_norm("the norm", norm[0], norm[1], x)
    check("dy", dy, x.shape, like=x)
    dx, grads = new_map(x, x.shape[1]), gradients_like(norm[:2], zeroed=x.shape[0] == 0)
    if launch and x.shape[0] > 0:
        kernels.channel_norm_backward(pixels(dx), *grads, pixels(x), Norm(*norm), pixels(dy), None)
    return [dx, *grads]


register_gradient(
    _channel_norm, lambda inputs, _, dy: _channel_norm_backward(*inputs[:-1], dy, inputs[-1])
)


def channel_norm(
    x: Tensor, weight: Tensor, bias: Tensor, *, centred: bool, eps: float, prefer: str | None = None
) -> Tensor:
    """LayerNorm over the channels of a map if centred, else RMS norm with a bias."""
    backend = backends.choose("norm", x, preferred=prefer)
    if backend == backends.REFERENCE:
        return in_full_precision(reference.channel_norm, x, weight, bias, centred, eps).to(x.dtype)
    return _channel_norm(x, weight, bias, centred, eps, backend)
