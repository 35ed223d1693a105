"""Plain products are left to cuBLAS, in float32."""

import torch
from torch import Tensor


def _rows(x: Tensor) -> Tensor:
    return x.flatten(0, -2).float()


def copy(out: Tensor, x: Tensor) -> None:
    out.copy_(x)


def matmul(out: Tensor, x: Tensor, weight: Tensor, add: bool) -> None:
    out.view(-1, out.shape[-1]).addmm_(_rows(x), weight.float(), beta=int(add))


def outer_sum(out: Tensor, x: Tensor, y: Tensor) -> None:
    out.copy_(torch.mm(_rows(x).T, _rows(y)))
