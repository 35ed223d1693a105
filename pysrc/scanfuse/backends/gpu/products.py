"""Plain products are left to cuBLAS. A sum over pixels is made in parts by a kernel, and torch
adds those up, so that it repeats bit for bit."""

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


class GpuProducts(Kernels):
    def copy(self, out: Tensor, x: Tensor) -> None:
        out.copy_(x)

    def matmul(self, out: Tensor, x: Tensor, weight: Tensor, add: bool) -> None:
        out.view(-1, out.shape[-1]).addmm_(as_rows(x), weight.float(), beta=int(add))

    def outer_sum(self, out: Tensor, x: Tensor, y: Tensor) -> None:
        out.copy_(as_rows(x).T @ as_rows(y))
