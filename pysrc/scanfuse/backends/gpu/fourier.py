"""The Fourier unit on a GPU: cuFFT, around a kernel that mixes the spectrum."""

import torch
from torch import Tensor

from scanfuse.backends.gpu.products import GpuProducts, add_up, cdiv

WEIGHT_PART_VALUES = 1 << 20  # in all the parts of a weight's gradient


def _transform(x: Tensor) -> Tensor:
    """A spectrum is float32, (batch, H, W // 2 + 1, C, 2), in contiguous planes as cuFFT leaves it.
    The transforms are not normalised, which would be a pass more."""
    planes = x.movedim(3, 1)
    if planes.dtype != torch.float32:
        planes = planes.to(torch.float32, memory_format=torch.contiguous_format)
    return torch.view_as_real(torch.fft.rfft2(planes).contiguous()).movedim(1, 3)


def _new_spectrum(x: Tensor) -> Tensor:
    batch, height, width, channels = x.shape
    planes = x.new_empty(batch, channels, height, width // 2 + 1, 2, dtype=torch.float32)
    return planes.movedim(1, 3)


def _scale(x: Tensor) -> float:
    return (x.shape[1] * x.shape[2]) ** -0.5


class GpuFourier(GpuProducts):
    def spectral_product(
        self,
        out: Tensor,
        spectrum: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        relu: bool,
        passed: Tensor | None,
        extra: Tensor | None,
        scale: float,
        /,
    ) -> None:
        """`scale·(y + scale·extra)`, for a 1×1 convolution y over the real and imaginary parts.
        With `relu`, y is `ReLU(scale·y + bias)`; or `passed` wherever that is not zero."""

    def spectral_weight_parts(
        self, parts: Tensor, spectrum: Tensor, passed: Tensor, width: int, scale: float, /
    ) -> None:
        """Parts of the weight's gradient, times `scale`, with the bias's as a last column."""

    def hermitian_step(self, edges: Tensor, /) -> None:
        """Replaces X[h] with `(X[h] + conj(X[−h])) / 2`."""

    def _invert(self, out: Tensor, spectrum: Tensor) -> None:
        width = out.shape[2]
        self.hermitian_step(spectrum[:, :, :: width if width % 2 else width // 2])
        planes = torch.view_as_complex(spectrum.movedim(3, 1))
        result = torch.fft.irfft2(planes, s=out.shape[1:3], norm="forward").movedim(1, 3)
        if (out.dtype, out.stride()) == (result.dtype, result.stride()):
            out.set_(result)  # as `out=` would copy it
        else:
            out.copy_(result)

    def fourier_forward(
        self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, residual: bool
    ) -> None:
        spectrum, mixed = _transform(x), _new_spectrum(out)
        extra = spectrum if residual else None
        self.spectral_product(mixed, spectrum, weight, bias, True, None, extra, _scale(x))
        del spectrum, extra
        self._invert(out, mixed)

    def fourier_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        residual: bool,
        dy: Tensor,
    ) -> None:
        spectrum, incoming, dmixed = _transform(x), _transform(dy), _new_spectrum(dy)
        self.spectral_product(dmixed, spectrum, weight, bias, True, incoming, None, _scale(x))
        points = spectrum.shape[:3].numel()
        count = min(cdiv(points, 128), cdiv(WEIGHT_PART_VALUES, max(2048, weight.numel())))
        parts = spectrum.new_empty(count, weight.shape[0], weight.shape[1] + 1)
        self.spectral_weight_parts(parts, spectrum, dmixed, x.shape[2], _scale(x))
        add_up(parts, 0, dweight, dbias)
        extra = incoming if residual else None
        self.spectral_product(spectrum, dmixed, weight.T, None, False, None, extra, _scale(x))
        del incoming, dmixed, extra
        self._invert(dx, spectrum)
