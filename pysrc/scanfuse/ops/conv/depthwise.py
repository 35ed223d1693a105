"""The gated FFN, and the opening of a state-space layer: a 1×1, a depthwise 3×3 and an activation.

One kernel does both, on a window of rows, so that the wide tensor is never stored. The backward
pass recomputes it.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from scanfuse.backends.signatures import DepthwiseWeights, Kernels, Norm
from scanfuse.dispatch.checks import are_tensors, as_affine, check, check_map, check_matrix
from scanfuse.dispatch.gradients import gradients_like
from scanfuse.dispatch.layout import matrix, new_map, pixel_count, pixels
from scanfuse.dispatch.precision import as_reference
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.ops.norm.channel import check_norm, new_norm_gradients
from scanfuse.reference import depthwise as reference
from scanfuse.reference.norm import RMS_EPS


def _check(x: Tensor, weights: DepthwiseWeights, norm: Norm, residual: bool) -> int:
    """Returns the number of output channels."""
    check_map("x", x)
    wide = check_matrix("in_weight", weights.in_weight, "2·E", x.shape[1], x)
    check("in_bias", weights.in_bias, (wide,), like=x, optional=True)
    check("depthwise_weight", weights.depthwise, (wide, 1, 3, 3), like=x)
    check("depthwise_bias", weights.depthwise_bias, (wide,), like=x, optional=True)
    if norm.weight is not None or norm.bias is not None:
        check_norm("norm", norm, x)
    if weights.out_weight is None:
        if residual:
            raise ValueError("residual needs an out_weight, got None")
        return wide
    if wide % 2:
        raise ValueError(f"in_weight must have an even number of rows, got {wide}")
    outputs = x.shape[1] if residual else "C_out"
    return check_matrix("out_weight", weights.out_weight, outputs, wide // 2, x)


def _kernel_view(weights: DepthwiseWeights) -> DepthwiseWeights:
    expand, bias, taps, taps_bias, project = weights
    return DepthwiseWeights(matrix(expand), bias, matrix(taps), taps_bias, matrix(project))


def _multiply_adds(x: Tensor, weights: DepthwiseWeights) -> int:
    matrices = weights.in_weight, weights.depthwise, weights.out_weight
    return pixel_count(x) * sum(w.numel() for w in matrices if w is not None)


@register(Kernels.depthwise_forward, _multiply_adds)
def _depthwise(
    kernels: Kernels, x: Tensor, weights: DepthwiseWeights, norm: Norm, residual: bool
) -> Iterator[Tensor]:
    yield (y := new_map(x, _check(x, weights, norm, residual)))
    kernels.depthwise_forward(pixels(y), pixels(x), norm, _kernel_view(weights), residual)


@_depthwise.backward(Kernels.depthwise_backward)
def _depthwise_backward(
    kernels: Kernels, x: Tensor, weights: DepthwiseWeights, norm: Norm, residual: bool, dy: Tensor
) -> Iterator[Gradients]:
    outputs = _check(x, weights, norm, residual)
    check("dy", dy, (x.shape[0], outputs, *x.shape[2:]), like=x)
    dx, dweights = new_map(x, x.shape[1]), gradients_like(weights, torch.contiguous_format)
    dnorm = None if norm.weight is None else new_norm_gradients(norm)
    yield dx, *dweights, *(dnorm or ())
    x, dy, dx = pixels(x), pixels(dy), pixels(dx)
    weights, dweights = _kernel_view(weights), _kernel_view(dweights)
    if dnorm is None:
        kernels.depthwise_backward(dx, dweights, x, weights, dy)
        if residual:
            dx += dy
    else:
        dtype = x.dtype if kernels.keeps_half else torch.float32
        normed, dnormed = (torch.empty_like(dx, dtype=dtype) for _ in range(2))
        kernels.channel_norm(normed, x, norm)
        kernels.depthwise_backward(dnormed, dweights, normed, weights, dy)
        kernels.channel_norm_backward(dx, *dnorm, x, norm, dnormed, dy if residual else None)


@_depthwise.gradient()
def _gradient(
    route: Route, x: Tensor, weights: DepthwiseWeights, norm: Norm, residual: bool, dy: Tensor
) -> Gradients:
    return _depthwise_backward(route, x, weights, norm, residual, dy)


def depthwise_silu(
    x: Tensor, in_weight: Tensor, in_bias: Tensor | None, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """`SiLU(depthwise(conv1×1(x)))`. The kernel is for 3×3; other sizes run in plain PyTorch."""
    route = _depthwise.choose(x)
    if route.is_reference or weight.shape[-1] != 3:
        y = as_reference(reference.depthwise_silu, x, in_weight, in_bias, weight, bias)
        return y.to(x.dtype)
    return _depthwise(
        route, x, DepthwiseWeights(in_weight, in_bias, weight, bias, None), Norm(), False
    )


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
    route = _depthwise.choose(x, backend)
    if not route.is_reference:
        return _depthwise(route, x, weights, Norm(*affine, False, RMS_EPS), residual)
    _check(x, weights, Norm(*affine), residual)
    arguments = x, in_weight, depthwise_weight, out_weight, *affine, residual
    return as_reference(reference.gated_ffn, *arguments).to(x.dtype)
