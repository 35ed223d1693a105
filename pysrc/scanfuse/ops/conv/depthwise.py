"""The gated FFN, and the opening of a state-space layer: a 1×1, a depthwise 3×3 and an activation.

One kernel does both, on a window of rows, so that the wide tensor is never stored. The backward
pass recomputes it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import DepthwiseWeights, Norm
from scanfuse.dispatch.checks import are_tensors, as_affine, check, check_map, check_matrix
from scanfuse.dispatch.layout import matrix, new_map, pixel_count, pixels
from scanfuse.dispatch.precision import in_full_precision
from scanfuse.dispatch.registry import given, gradients_like, register, register_gradient, spread
from scanfuse.ops.norm.channel import check_norm
from scanfuse.reference import depthwise as reference
from scanfuse.reference.norm import RMS_EPS

_INPUTS = (
    "Tensor x, Tensor in_weight, Tensor? in_bias, Tensor depthwise, Tensor? depthwise_bias, "
    "Tensor? out_weight, Tensor? norm_weight, Tensor? norm_bias, bool residual"
)


def _check(x: Any, weights: DepthwiseWeights, norm: Norm, residual: bool) -> int:
    """Returns the number of output channels."""
    check_map("x", x)
    wide = check_matrix("in_weight", weights.in_weight, "2·E", x.shape[1], x)
    check("in_bias", weights.in_bias, (wide,), like=x, optional=True)
    check("depthwise_weight", weights.depthwise, (wide, 1, 3, 3), like=x)
    check("depthwise_bias", weights.depthwise_bias, (wide,), like=x, optional=True)
    if norm.weight is not None or norm.bias is not None:
        check_norm("norm", norm.weight, norm.bias, x)
    if weights.out_weight is None:
        if residual:
            raise ValueError("residual needs an out_weight, got None")
        return wide
    if wide % 2:
        raise ValueError(f"in_weight must have an even number of rows, got {wide}")
    outputs = x.shape[1] if residual else "C_out"
    return check_matrix("out_weight", weights.out_weight, outputs, wide // 2, x)


def _kernel_view(weights: Any) -> DepthwiseWeights:
    expand, bias, taps, taps_bias, project = weights
    return DepthwiseWeights(matrix(expand), bias, matrix(taps), taps_bias, matrix(project))


def _multiply_adds(x: Any, expand: Any, _: Any, taps: Any, __: Any, out: Any, *___: Any) -> int:
    return pixel_count(x) * sum(math.prod(w) for w in (expand, taps, out) if w is not None)


@register("window", f"({_INPUTS}, str backend) -> Tensor", _multiply_adds)
def _window(*arguments: Any) -> Tensor:
    x, *tensors, norm_weight, norm_bias, residual, kernels, launch = arguments
    weights, norm = DepthwiseWeights(*tensors), Norm(norm_weight, norm_bias, False, RMS_EPS)
    y = new_map(x, _check(x, weights, norm, residual))
    if launch and x.shape[0] > 0:
        kernels.depthwise_forward(pixels(y), pixels(x), norm, _kernel_view(weights), residual)
    return y


@register(
    "window",
    f"({_INPUTS}, Tensor dy, str backend) -> Tensor[]",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _depthwise_backward(*arguments: Any) -> list[Tensor]:
    x, *tensors, residual, dy, kernels, launch = arguments
    weights, norm = DepthwiseWeights(*tensors[:5]), Norm(tensors[5], tensors[6], False, RMS_EPS)
    outputs = _check(x, weights, norm, residual)
    check("dy", dy, (x.shape[0], outputs, *x.shape[2:]), like=x)
    dx = new_map(x, x.shape[1])
    grads = gradients_like(tensors, x.shape[0] == 0, torch.contiguous_format)
    if launch and x.shape[0] > 0:
        x, dy, result = pixels(x), pixels(dy), pixels(dx)
        weights, dweights = _kernel_view(weights), _kernel_view(grads[:5])
        if norm.weight is None:
            kernels.depthwise_backward(result, dweights, x, weights, dy)
            if residual:
                result += dy
        else:
            normed, dnormed = (torch.empty_like(result, dtype=torch.float32) for _ in range(2))
            kernels.channel_norm(normed, x, norm)
            kernels.depthwise_backward(dnormed, dweights, normed, weights, dy)
            extra = dy if residual else None
            kernels.channel_norm_backward(result, *grads[5:], x, norm, dnormed, extra)
    return given([dx, *grads])


register_gradient(
    _window,
    lambda inputs, _, dy: spread(_depthwise_backward(*inputs[:-1], dy, inputs[-1]), inputs[:-2]),
)


def depthwise_silu(
    x: Tensor, in_weight: Tensor, in_bias: Tensor | None, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """`SiLU(depthwise(conv1×1(x)))`. The kernel is for 3×3; other sizes run in plain PyTorch."""
    backend = backends.choose("window", x)
    if backend == backends.REFERENCE or weight.shape[-1] != 3:
        y = in_full_precision(reference.depthwise_silu, x, in_weight, in_bias, weight, bias)
        return y.to(x.dtype)
    return _window(x, in_weight, in_bias, weight, bias, None, None, None, False, backend)


def gated_ffn(
    x: Tensor,
    in_weight: Tensor,
    depthwise_weight: Tensor,
    out_weight: Tensor,
    *,
    norm: tuple[Tensor, Tensor] | None = None,
    residual: bool = False,
    backend: str | None = None,
) -> Tensor:
    """1×1 to 2·E channels, depthwise 3×3, `GELU(first half) · second half`, and 1×1 back.

    Args:
        x: (batch, C, H, W).
        in_weight: (2·E, C) or (2·E, C, 1, 1).
        depthwise_weight: (2·E, 1, 3, 3).
        out_weight: (C_out, E) or (C_out, E, 1, 1).
        norm: the (weight, bias), each (C,), of `x / sqrt(mean(x²) + 1e-6) · weight + bias`, which
            then comes first.
        residual: adds x to the result.
        backend: "reference", "cpu" or "triton"; the best for the device if None.

    Returns:
        (batch, C_out, H, W), in x's dtype.
    """
    weights = DepthwiseWeights(in_weight, None, depthwise_weight, None, out_weight)
    affine, residual = as_affine("norm", norm), bool(residual)
    if out_weight is None:  # which the op would take for its other form
        raise TypeError("out_weight must be a tensor, got None")
    if not are_tensors(x, *weights, *affine):
        _check(x, weights, Norm(*affine), residual)
    backend = backends.choose("window", x, backend)
    if backend != backends.REFERENCE:
        return _window(x, *weights, *affine, residual, backend)
    _check(x, weights, Norm(*affine), residual)
    arguments = x, in_weight, depthwise_weight, out_weight, *affine, residual
    return in_full_precision(reference.gated_ffn, *arguments).to(x.dtype)
