"""The Fourier unit. Its spectrum is mixed where the transform leaves it, and is not kept."""

import math
from typing import Any

from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.checks import are_tensors, check, check_map, check_matrix
from scanfuse.dispatch.layout import matrix, new_map, pixels
from scanfuse.dispatch.precision import in_full_precision
from scanfuse.dispatch.registry import given, gradients_like, register, register_gradient, spread
from scanfuse.reference import fourier as reference


def _check(x: Any, weight: Any, bias: Any) -> int:
    """Returns the number of output channels."""
    check_map("x", x)
    rows = check_matrix("weight", weight, "2·C_out", 2 * x.shape[1], x)
    if rows % 2:
        raise ValueError(f"weight must have an even number of rows, got {rows}")
    check("bias", bias, (rows,), like=x, optional=True)
    return rows // 2


def multiply_adds(x: Any, weight: Any, *_: Any) -> int:
    """A real transform of P points counts as 1.25·P·log₂P."""
    batch, channels, height, width = map(int, x)
    transform = 1.25 * height * width * math.log2(height * width)
    mix = height * (width // 2 + 1) * math.prod(weight)
    return batch * (mix + round(transform * (channels + weight[0] // 2)))


_INPUTS = "Tensor x, Tensor weight, Tensor? bias"


@register("spectral", f"({_INPUTS}, str backend) -> Tensor", multiply_adds)
def _fourier_unit(x: Tensor, weight: Tensor, bias: Any, kernels: Kernels, launch: bool) -> Tensor:
    y = new_map(x, _check(x, weight, bias))
    if launch and x.shape[0] > 0:
        kernels.fourier_forward(pixels(y), pixels(x), matrix(weight), bias)
    return y


@register(
    "spectral",
    f"({_INPUTS}, Tensor dy, str backend) -> Tensor[]",
    lambda *shapes: 2 * multiply_adds(*shapes),
)
def _fourier_unit_backward(*arguments: Any) -> list[Tensor]:
    x, weight, bias, dy, kernels, launch = arguments
    outputs = _check(x, weight, bias)
    check("dy", dy, (x.shape[0], outputs, *x.shape[2:]), like=x)
    dx, grads = new_map(x, x.shape[1]), gradients_like([weight, bias], zeroed=x.shape[0] == 0)
    if launch and x.shape[0] > 0:
        inputs = pixels(x), matrix(weight), bias
        kernels.fourier_backward(pixels(dx), matrix(grads[0]), grads[1], *inputs, pixels(dy))
    return given([dx, *grads])


register_gradient(
    _fourier_unit,
    lambda inputs, _, dy: spread(_fourier_unit_backward(*inputs[:3], dy, inputs[3]), inputs[:3]),
)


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
        (batch, C_out, H, W), in x's dtype.
    """
    if not are_tensors(x, weight, bias):
        _check(x, weight, bias)
    backend = backends.choose("spectral", x, backend)
    if backend != backends.REFERENCE:
        return _fourier_unit(x, weight, bias, backend)
    _check(x, weight, bias)
    return in_full_precision(reference.fourier_unit, x, weight, bias).to(x.dtype)
