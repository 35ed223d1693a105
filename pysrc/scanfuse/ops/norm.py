"""Norms over channels, and the norm, gate and projection that close a state-space layer."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import GateWeights, Norm
from scanfuse.ops.checks import check, check_beside, check_map, check_positive
from scanfuse.ops.conv import pointwise
from scanfuse.ops.layout import new_map, pixel_count, pixels
from scanfuse.ops.precision import in_full_precision
from scanfuse.ops.registry import gradients_like, recomputed, register, register_gradient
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


@register(
    "norm_gate",
    "(Tensor y, Tensor x, Tensor? shift, Tensor norm_weight, Tensor norm_bias, Tensor gate_weight,"
    " Tensor? gate_bias, Tensor out_weight, Tensor? out_bias, Tensor? residual, float eps,"
    " str backend) -> Tensor",
    lambda y, *rest: pixel_count(y) * (math.prod(rest[4]) + math.prod(rest[6])),
)
def _norm_gate(*arguments: Any) -> Tensor:
    y, x, shift, norm_weight, norm_bias, *matrices, residual, eps, kernels, launch = arguments
    weights = GateWeights(shift, *matrices)
    check_map("y", y)
    check_map("x", x)
    check_beside("x", x, y, "channels")
    check_norm("the norm", norm_weight, norm_bias, y)
    wide = y.shape[1]
    check("shift", shift, (wide,), like=y, optional=True)
    check("gate_weight", weights.gate_weight, (wide, x.shape[1]), like=y)
    check("gate_bias", weights.gate_bias, (wide,), like=y, optional=True)
    check("out_weight", weights.out_weight, ("outputs", wide), like=y)
    outputs = weights.out_weight.shape[0]
    check_positive("the first axis of out_weight", outputs)
    check("out_bias", weights.out_bias, (outputs,), like=y, optional=True)
    check_beside("residual", residual, y, outputs)
    out = new_map(x, outputs)
    if launch and x.shape[0] > 0:
        norm = Norm(norm_weight, norm_bias, True, eps)
        kernels.norm_gate(pixels(out), pixels(y), pixels(x), norm, weights, pixels(residual))
    return out


def _gradient(inputs: Any, kept: Any, dy: Tensor) -> Any:
    """Runs the steps again as separate ops, and differentiates those."""
    backend = inputs[-1]

    def steps(y: Tensor, x: Tensor, shift: Any, *rest: Any) -> Tensor:
        y = y if shift is None else y + shift[:, None, None]
        normed = channel_norm(y, *rest[:2], centred=True, eps=rest[7], prefer=backend)
        gated = normed * F.silu(pointwise(x, *rest[2:4], prefer=backend))
        return pointwise(gated, *rest[4:6], residual=rest[6], prefer=backend)

    return recomputed(steps)(inputs, kept, dy)


register_gradient(_norm_gate, _gradient)


def norm_gate(
    y: Tensor,
    x: Tensor,
    norm: tuple[Tensor, Tensor, float],
    gate: tuple[Tensor, Tensor | None],
    out: tuple[Tensor, Tensor | None],
    *,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`out(norm(y + shift) · SiLU(gate(x))) + residual`, in x's dtype. The norm is a LayerNorm's
    (weight, bias, eps), and gate and out are 1×1."""
    arguments = y, x, shift, *norm[:2], *gate, *out, residual, norm[2]
    backend = backends.choose("norm_gate", y)
    if backend == backends.REFERENCE:
        return in_full_precision(reference.norm_gate, *arguments).to(x.dtype)
    return _norm_gate(*arguments, backend)
