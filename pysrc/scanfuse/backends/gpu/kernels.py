"""What the Triton and CUDA back ends share. Plain products are left to cuBLAS. A sum over pixels
is made in parts by a kernel, and torch adds those up, so that it repeats bit for bit."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.backends.gpu.scan import GpuScan, cdiv

PIXELS_PER_PART = 1024
WEIGHT_PART_VALUES = 1 << 20  # in all the parts of a weight's gradient


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2).float()


def _add_up(parts: Tensor, axis: int, matrix: Tensor, last_column: Tensor | None) -> None:
    total = parts.sum(axis)
    matrix.copy_(total[..., :-1])
    if last_column is not None:
        last_column.copy_(total[..., -1])


def _shares(spans: Tensor, size: int) -> Tensor:
    """(fold, K, size): each position's weight in each span's mean."""
    start, end = spans.split(1, 2)
    position = torch.arange(size, device=spans.device)
    return ((position >= start) & (position < end)).float() / (end - start).clamp(min=1)


def _transform(x: Tensor) -> Tensor:
    """A spectrum is float32, (batch, H, W // 2 + 1, C, 2), and lies as cuFFT leaves it."""
    return torch.view_as_real(torch.fft.rfft2(x.movedim(3, 1).float(), norm="ortho")).movedim(1, 3)


def _new_spectrum(x: Tensor) -> Tensor:
    batch, height, width, channels = x.shape
    planes = x.new_empty(batch, channels, height, width // 2 + 1, 2, dtype=torch.float32)
    return planes.movedim(1, 3)


class GpuKernels(GpuScan):
    def __getattr__(self, kernel: str) -> Any:
        return getattr(self.launchers, kernel)

    def copy(self, out: Tensor, x: Tensor) -> None:
        out.copy_(x)

    def matmul(self, out: Tensor, x: Tensor, weight: Tensor, add: bool) -> None:
        out.view(-1, out.shape[-1]).addmm_(_rows(x), weight.float(), beta=int(add))

    def outer_sum(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        out.copy_(_rows(x).T @ _rows(y))

    def box_means(self, means: Tensor, x: Tensor, rows: Tensor, columns: Tensor) -> None:
        strips = _shares(rows, x.shape[1]).flatten(0, 1)[None] @ x.flatten(2).float()
        strips = strips.view(x.shape[0], *rows.shape[:2], *x.shape[2:])
        boxes = torch.einsum("bikxc,jkx->bijkc", strips, _shares(columns, x.shape[2]))
        means.copy_(boxes.flatten(1, 2))

    def box_means_backward(self, dx: Tensor, dmeans: Tensor, rows: Tensor, columns: Tensor) -> None:
        boxes = dmeans.unflatten(1, (rows.shape[0], -1))
        strips = torch.einsum("bijkc,jkx->bikxc", boxes, _shares(columns, dx.shape[2]))
        shares = _shares(rows, dx.shape[1]).flatten(0, 1).T.expand(dx.shape[0], -1, -1)
        dx.flatten(2).baddbmm_(shares, strips.flatten(3).flatten(1, 2))

    def cluster_keys_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Tensor,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        factors: Tensor,
    ) -> None:
        x = x.float()
        dkeys = F.linear(x, weight.float(), None if bias is None else bias.float())
        dkeys.unflatten(3, (factors.shape[3], -1)).mul_(factors[..., None])
        self.matmul(dx, dkeys, weight, True)
        self.outer_sum(dweight, dkeys, x)
        dbias.copy_(_rows(dkeys).sum(0))

    def cluster_gather(
        self, sums: Tensor, totals: Tensor, x: Tensor, scores: Tensor, indices: Any, fold: int
    ) -> None:
        batch, regions, rows, channels = sums.shape
        count = cdiv(cdiv(x.shape[1], fold) * cdiv(x.shape[2], fold), PIXELS_PER_PART)
        parts = sums.new_empty(batch, regions, count, rows, channels + 1)
        self.launchers.cluster_gather_parts(parts, x, scores, indices, fold)
        _add_up(parts, 2, sums, totals)

    def _invert(self, out: Tensor, spectrum: Tensor) -> None:
        width = out.shape[2]
        self.launchers.hermitian_step(spectrum[:, :, :: width if width % 2 else width // 2])
        planes = torch.view_as_complex(spectrum.movedim(3, 1))
        out.copy_(torch.fft.irfft2(planes, s=out.shape[1:3], norm="ortho").movedim(1, 3))

    def fourier_forward(self, out: Tensor, x: Tensor, weight: Tensor, bias: Any) -> None:
        mixed = _new_spectrum(out)
        self.launchers.spectral_product(mixed, _transform(x), weight, bias, True, False)
        self._invert(out, mixed)

    def fourier_backward(
        self,
        dx: Tensor,
        dweight: Tensor,
        dbias: Any,
        x: Tensor,
        weight: Tensor,
        bias: Any,
        dy: Tensor,
    ) -> None:
        spectrum, dmixed = _transform(x), _transform(dy)
        # As a mask, the product zeroes what `dmixed` holds wherever the ReLU gives zero.
        self.launchers.spectral_product(dmixed, spectrum, weight, bias, True, True)
        points = spectrum.shape[:3].numel()
        count = min(cdiv(points, 128), cdiv(WEIGHT_PART_VALUES, max(2048, weight.numel())))
        parts = spectrum.new_empty(count, weight.shape[0], weight.shape[1] + 1)
        self.launchers.spectral_weight_parts(parts, spectrum, dmixed, x.shape[2])
        _add_up(parts, 0, dweight, dbias)
        self.launchers.spectral_product(spectrum, dmixed, weight.T, None, False, False)
        self._invert(dx, spectrum)
