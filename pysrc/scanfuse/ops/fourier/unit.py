"""The Fourier unit. Its spectrum is mixed where the transform leaves it, and is not kept."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from scanfuse.backends.gpu.fourier import GpuFourier
from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.checks import are_tensors, check, check_map, check_matrix
from scanfuse.dispatch.layout import matrix, new_map, pixels
from scanfuse.dispatch.precision import as_reference
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.reference import fourier as reference


def _check(x: Tensor, weight: Tensor, bias: Tensor | None) -> int:
    """Returns the number of output channels."""
    check_map("x", x)
    rows = check_matrix("weight", weight, "2·C_out", 2 * x.shape[1], x)
    if rows % 2:
        raise ValueError(f"weight must have an even number of rows, got {rows}")
    check("bias", bias, (rows,), like=x, optional=True)
    return rows // 2


def multiply_adds(shape: Sequence[int], weight: Tensor) -> int:
    """A real transform of P points counts as 1.25·P·log₂P."""
    batch, channels, height, width = map(int, shape)
    transform = 1.25 * height * width * math.log2(height * width)
    mix = height * (width // 2 + 1) * weight.numel()
    return batch * (mix + round(transform * (channels + weight.shape[0] // 2)))


def new_transformed(kernels: Kernels, like: Tensor, channels: int, dtype: torch.dtype) -> Tensor:
    """A map in the transforms' own layout: planes for cuFFT, and else channels-last."""
    if isinstance(kernels, GpuFourier):
        return like.new_empty(like.shape[0], channels, *like.shape[2:], dtype=dtype)
    return new_map(like, channels, dtype)


def fill(y: Tensor, kernel: Callable[..., None], *arguments: object) -> None:
    """By a kernel that may point its result at other memory."""
    kernel(view := pixels(y), *arguments)
    if view.untyped_storage() is not y.untyped_storage():
        y.set_(view.movedim(3, 1))  # type: ignore[call-overload]


@register(Kernels.fourier_forward, lambda x, weight: multiply_adds(x.shape, weight))
def _fourier_unit(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None
) -> Iterator[Tensor]:
    yield (y := new_transformed(kernels, x, _check(x, weight, bias), x.dtype))
    fill(y, kernels.fourier_forward, pixels(x), matrix(weight), bias, False)


@_fourier_unit.backward(Kernels.fourier_backward)
def _fourier_unit_backward(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor | None, dy: Tensor
) -> Iterator[Gradients]:
    outputs = _check(x, weight, bias)
    check("dy", dy, (x.shape[0], outputs, *x.shape[2:]), like=x)
    dx, dweight = new_transformed(kernels, x, x.shape[1], x.dtype), torch.empty_like(weight)
    dbias = None if bias is None else torch.empty_like(bias)
    yield dx, dweight, dbias
    inputs = pixels(x), matrix(weight), bias
    fill(dx, kernels.fourier_backward, matrix(dweight), dbias, *inputs, False, pixels(dy))


@_fourier_unit.gradient()
def _gradient(
    route: Route, x: Tensor, weight: Tensor, bias: Tensor | None, dy: Tensor
) -> Gradients:
    return _fourier_unit_backward(route, x, weight, bias, dy)


def fourier_unit(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, backend: str | None = None
) -> Tensor:
    """Orthonormal rfft2, a 1×1 convolution and ReLU on the spectrum, and the inverse transform.

    Args:
        x: (batch, C, H, W), of any size.
        weight: (2·C_out, 2·C) or (2·C_out, 2·C, 1, 1), over channels ordered
            (c₀.re, c₀.im, c₁.re, …).
        bias: (2·C_out,).
        backend: "reference", "cpu", "triton" or "cuda"; the best for the device if None.

    Returns:
        (batch, C_out, H, W), in x's dtype. On a GPU it is contiguous, as cuFFT leaves it.
    """
    if not are_tensors(x, weight, bias):
        _check(x, weight, bias)
    route = _fourier_unit.choose(x, backend)
    if not route.is_reference:
        return _fourier_unit(route, x, weight, bias)
    _check(x, weight, bias)
    return as_reference(reference.fourier_unit, x, weight, bias).to(x.dtype)
