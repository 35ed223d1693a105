"""The norm, gate and projection that close a state-space layer."""

import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import GateWeights, Norm
from scanfuse.dispatch.checks import check, check_beside, check_map, check_matrix
from scanfuse.dispatch.layout import matrix, new_map, pixel_count, pixels
from scanfuse.dispatch.precision import in_full_precision
from scanfuse.dispatch.registry import (
    given,
    gradients_like,
    recomputed,
    register,
    register_gradient,
    spread,
)
from scanfuse.ops.conv.pointwise import pointwise
from scanfuse.ops.norm.channel import channel_norm, check_norm
from scanfuse.reference import norm as reference

_INPUTS = (
    "Tensor y, Tensor x, Tensor? shift, Tensor norm_weight, Tensor norm_bias, Tensor gate_weight,"
    " Tensor? gate_bias, Tensor out_weight, Tensor? out_bias"
)


def _kernel_view(parameters: Any, eps: float) -> tuple[Norm, GateWeights]:
    shift, norm_weight, norm_bias, gate, gate_bias, out, out_bias = parameters
    weights = GateWeights(shift, matrix(gate), gate_bias, matrix(out), out_bias)
    return Norm(norm_weight, norm_bias, True, eps), weights


def _check(y: Any, x: Any, *parameters: Any) -> int:
    """Returns the number of outputs."""
    shift, norm_weight, norm_bias, gate, gate_bias, out, out_bias = parameters
    check_map("y", y)
    check_map("x", x)
    check_beside("x", x, y, x.shape[1])
    check_norm("the norm", norm_weight, norm_bias, y)
    wide = y.shape[1]
    check("shift", shift, (wide,), like=y, optional=True)
    check_matrix("gate_weight", gate, wide, x.shape[1], y)
    check("gate_bias", gate_bias, (wide,), like=y, optional=True)
    outputs = check_matrix("out_weight", out, "outputs", wide, y)
    check("out_bias", out_bias, (outputs,), like=y, optional=True)
    return outputs


def _multiply_adds(y: Any, *rest: Any) -> int:
    return pixel_count(y) * (math.prod(rest[4]) + math.prod(rest[6]))


@register(
    "norm_gate", f"({_INPUTS}, Tensor? residual, float eps, str backend) -> Tensor", _multiply_adds
)
def _norm_gate(*arguments: Any) -> Tensor:
    y, x, *parameters, residual, eps, kernels, launch = arguments
    outputs = _check(y, x, *parameters)
    check_beside("residual", residual, y, outputs)
    out = new_map(x, outputs)
    if launch and x.shape[0] > 0:
        weights = _kernel_view(parameters, eps)
        kernels.norm_gate(pixels(out), pixels(y), pixels(x), *weights, pixels(residual))
    return out


@register(
    "norm_gate_backward",
    f"({_INPUTS}, Tensor dout, float eps, str backend) -> Tensor[]",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _norm_gate_backward(*arguments: Any) -> list[Tensor]:
    y, x, *parameters, dout, eps, kernels, launch = arguments
    outputs = _check(y, x, *parameters)
    check("dout", dout, (y.shape[0], outputs, *y.shape[2:]), like=y)
    dy, dx = new_map(y, y.shape[1]), new_map(x, x.shape[1])
    grads = gradients_like(parameters, zeroed=x.shape[0] == 0)
    if launch and x.shape[0] > 0:
        results = pixels(dy), pixels(dx), *_kernel_view(grads, eps)
        inputs = pixels(y), pixels(x), *_kernel_view(parameters, eps)
        kernels.norm_gate_backward(*results, *inputs, pixels(dout))
    return given([dy, dx, *grads])


def _gradient(inputs: Any, kept: Any, dout: Tensor) -> Any:
    """Without a kernel it runs the steps again as separate ops, and differentiates those."""
    *tensors, residual, eps, backend = inputs
    if backends.has_kernel(backend, "norm_gate_backward"):
        grads = spread(_norm_gate_backward(*tensors, dout, eps, backend), tensors)
        return [*grads, None if residual is None else dout]

    def steps(y: Tensor, x: Tensor, shift: Any, *rest: Any) -> Tensor:
        y = y if shift is None else y + shift[:, None, None]
        normed = channel_norm(y, *rest[:2], centred=True, eps=eps, prefer=backend)
        gated = normed * F.silu(pointwise(x, *rest[2:4], prefer=backend))
        return pointwise(gated, *rest[4:6], residual=rest[6], prefer=backend)

    return recomputed(steps)(inputs, kept, dout)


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
