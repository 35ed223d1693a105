"""Plain products are left to cuBLAS. A sum over pixels is made in parts by a kernel, and torch
adds those up, so that it repeats bit for bit."""

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


def as_rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2).float()


def add_up(parts: Tensor, axis: int, matrix: Tensor, last_column: Tensor | None) -> None:
    total = parts.sum(axis)
    matrix.copy_(total[..., :-1])
    if last_column is not None:
        last_column.copy_(total[..., -1])


def _wide_product(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor:
    """In float32, from half operands as they are where torch has such a product."""
    is_old = a.is_cuda and (torch.version.hip or torch.cuda.get_device_capability(a.device)[0] < 8)
    if a.dtype == b.dtype != torch.float32 and not (a.is_cpu or is_old):
        return torch.mm(a, b, out_dtype=torch.float32, out=out)
    return torch.mm(a.float(), b.float(), out=out)


class GpuProducts(Kernels):
    def copy(self, out: Tensor, x: Tensor) -> None:
        out.copy_(x)

    def matmul(self, out: Tensor, x: Tensor, weight: Tensor, add: bool) -> None:
        rows, x, weight = out.view(-1, out.shape[-1]), x.flatten(0, -2), weight.to(x.dtype)
        if out.dtype == x.dtype:
            rows.addmm_(x, weight, beta=int(add))
        elif add:
            rows += _wide_product(x, weight)
        else:
            _wide_product(x, weight, rows)

    def outer_sum(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        pair = x.flatten(0, -2).T, y.flatten(0, -2)
        if out.dtype == torch.float32:
            _wide_product(*pair, out)
        else:
            out.copy_(_wide_product(*pair))
