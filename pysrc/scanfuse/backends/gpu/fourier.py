"""The Fourier unit on a GPU: cuFFT, around a kernel that mixes the spectrum."""

import torch
from torch import Tensor

from scanfuse.backends.gpu.products import GpuProducts, add_up, cdiv

WEIGHT_PART_VALUES = 1 << 20  # in all the parts of a weight's gradient


def _transform(x: Tensor) -> Tensor:
    """A spectrum is float32, (batch, H, W // 2 + 1, C, 2), and lies as cuFFT leaves it."""
    return torch.view_as_real(torch.fft.rfft2(x.movedim(3, 1).float(), norm="ortho")).movedim(1, 3)


def _new_spectrum(x: Tensor) -> Tensor:
    batch, height, width, channels = x.shape
    planes = x.new_empty(batch, channels, height, width // 2 + 1, 2, dtype=torch.float32)
    return planes.movedim(1, 3)


class GpuFourier(GpuProducts):
    def spectral_product(
        self,
        out: Tensor,
        spectrum: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        relu: bool,
        mask: bool,
        /,
    ) -> None:
        """A 1×1 convolution over the channels' real and imaginary parts."""

    def spectral_weight_parts(
        self, parts: Tensor, spectrum: Tensor, passed: Tensor, width: int, /
    ) -> None:
        """Parts of the weight's gradient, with the bias's as a last column."""

    def hermitian_step(self, edges: Tensor, /) -> None:
        """Replaces X[h] with `(X[h] + conj(X[−h])) / 2`."""

    def _invert(self, out: Tensor, spectrum: Tensor) -> None:
        width = out.shape[2]
        self.hermitian_step(spectrum[:, :, :: width if width % 2 else width // 2])
        planes = torch.view_as_complex(spectrum.movedim(3, 1))
        out.copy_(torch.fft.irfft2(planes, s=out.shape[1:3], norm="ortho").movedim(1, 3))

    def fourier_forward(self, out: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        mixed = _new_spectrum(out)
        self.spectral_product(mixed, _transform(x), weight, bias, True, False)
        self._invert(out, mixed)

    def fourier_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor | None,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dy: Tensor,
    ) -> None:
        spectrum, dmixed = _transform(x), _transform(dy)
        # As a mask, the product zeroes what `dmixed` holds wherever the ReLU gives zero.
        self.spectral_product(dmixed, spectrum, weight, bias, True, True)
        points = spectrum.shape[:3].numel()
        count = min(cdiv(points, 128), cdiv(WEIGHT_PART_VALUES, max(2048, weight.numel())))
        parts = spectrum.new_empty(count, weight.shape[0], weight.shape[1] + 1)
        self.spectral_weight_parts(parts, spectrum, dmixed, x.shape[2])
        add_up(parts, 0, dweight, dbias)
        self.spectral_product(spectrum, dmixed, weight.T, None, False, False)
        self._invert(dx, spectrum)
