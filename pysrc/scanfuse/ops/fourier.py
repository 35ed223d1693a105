"""The Fourier unit. Its spectrum is mixed where the transform leaves it, and is not kept."""

import math
from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Kernels
from scanfuse.ops.checks import are_tensors, check, check_map, check_matrix
from scanfuse.ops.layout import matrix, new_map, pixels
from scanfuse.ops.precision import in_full_precision
from scanfuse.ops.registry import given, gradients_like, register, register_gradient, spread
from scanfuse.reference import fourier as reference

CACHED_VALUES = 1 << 20  # a CPU takes a batch in parts whose spectra stay in its cache


class _Transforms:
    """The back end's own transforms at the size of x where it has them, or else PyTorch's."""

    def __init__(self, x: Tensor, kernels: Kernels) -> None:
        self.x, self.kernels, self.own = x, kernels, kernels.has_fft(x.shape[2], x.shape[3])

    def _new_spectrum(self, channels: int) -> Tensor:
        batch, _, height, width = self.x.shape
        if not self.own:
            shape = batch, channels, height, width // 2 + 1, 2
            return self.x.new_empty(shape, dtype=torch.float32).movedim(1, 3)
        # Column by column. An odd pitch keeps a row's entries out of one cache set.
        shape, pitch = (batch, height, width // 2 + 1, channels, 2), (height | 1) * 2 * channels
        strides = shape[2] * pitch, 2 * channels, pitch, 1, channels
        return self.x.new_empty_strided(shape, strides, dtype=torch.float32)

    def successor(self, spectrum: Tensor, channels: int) -> Tensor:
        """Room for a spectrum that is made from this one, which is then done with."""
        reusable = self.own and spectrum.shape[3] == channels
        return spectrum if reusable else self._new_spectrum(channels)

    def forward(self, x: Tensor) -> Tensor:
        if not self.own:
            return torch.view_as_real(torch.fft.rfft2(x.float(), norm="ortho")).movedim(1, 3)
        spectrum = self._new_spectrum(x.shape[1])
        self.kernels.rfft_rows(spectrum, pixels(x))
        return spectrum

    def inverse(self, out: Tensor, spectrum: Tensor) -> None:
        if self.own:
            self.kernels.irfft_rows(pixels(out), spectrum)
        else:
            planes = torch.view_as_complex(spectrum.movedim(3, 1))
            out.copy_(torch.fft.irfft2(planes, s=out.shape[2:], norm="ortho"))


def _check(x: Any, weight: Any, bias: Any) -> int:
    """Returns the number of output channels."""
    check_map("x", x)
    rows = check_matrix("weight", weight, "2·C_out", 2 * x.shape[1], x)
    if rows % 2:
        raise ValueError(f"weight must have an even number of rows, got {rows}")
    check("bias", bias, (rows,), like=x, optional=True)
    return rows // 2


def _multiply_adds(x: Any, weight: Any, *_: Any) -> int:
    """A real transform of P points counts as 1.25·P·log₂P."""
    batch, channels, height, width = map(int, x)
    transform = 1.25 * height * width * math.log2(height * width)
    mix = height * (width // 2 + 1) * math.prod(weight)
    return batch * (mix + round(transform * (channels + weight[0] // 2)))


_INPUTS = "Tensor x, Tensor weight, Tensor? bias"


@register("spectral", f"({_INPUTS}, str backend) -> Tensor", _multiply_adds)
def _fourier_unit(x: Tensor, weight: Tensor, bias: Any, kernels: Kernels, launch: bool) -> Tensor:
    y = new_map(x, _check(x, weight, bias))
    if launch and (batch := x.shape[0]) > 0:
        items = max(1, CACHED_VALUES // math.prod(x.shape[1:])) if x.is_cpu else batch
        parts = zip(x.split(items), y.split(items), strict=True) if items < batch else [(x, y)]
        for source, target in parts:
            transforms = _Transforms(source, kernels)
            spectrum = transforms.forward(source)
            mixed = transforms.successor(spectrum, y.shape[1])
            kernels.spectral_mix(mixed, spectrum, matrix(weight), bias, x.shape[3])
            del spectrum
            transforms.inverse(target, mixed)
    return y


@register(
    "spectral",
    f"({_INPUTS}, Tensor dy, str backend) -> Tensor[]",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _fourier_unit_backward(*arguments: Any) -> list[Tensor]:
    x, weight, bias, dy, kernels, launch = arguments
    outputs = _check(x, weight, bias)
    check("dy", dy, (x.shape[0], outputs, *x.shape[2:]), like=x)
    dx, grads = new_map(x, x.shape[1]), gradients_like([weight, bias], zeroed=x.shape[0] == 0)
    if launch and x.shape[0] > 0:
        transforms = _Transforms(x, kernels)
        spectrum, dmixed = transforms.forward(x), transforms.forward(dy)
        dspectrum = transforms.successor(spectrum, x.shape[1])
        outputs = dspectrum, matrix(grads[0]), grads[1]
        kernels.spectral_mix_backward(*outputs, spectrum, dmixed, matrix(weight), bias, x.shape[3])
        transforms.inverse(dx, dspectrum)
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
