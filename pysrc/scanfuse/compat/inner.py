"""Mamba's layer between its two projections, as the functions that mamba_ssm and Vim export."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from scanfuse.dispatch.checks import check
from scanfuse.dispatch.precision import like
from scanfuse.ops.conv.causal import causal_conv
from scanfuse.ops.scan.scan_1d import Inputs, scan_as
from scanfuse.reference.paths import BACKWARDS

Maybe = Tensor | None


def _inputs(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Maybe,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    A: Tensor,
    B: Maybe = None,
    C: Maybe = None,
    D: Maybe = None,
    delta_bias: Maybe = None,
    B_proj_bias: Maybe = None,
    C_proj_bias: Maybe = None,
    delta_softplus: bool = True,
) -> tuple[Inputs, bool]:
    """A B or C that is not given is projected from the sequence, as r is."""
    check("xz", xz, ("batch", "2·D", "L"))
    check("A", A, (xz.shape[1] // 2, "N"), like=xz)
    (x, z), rank, states = xz.chunk(2, 1), delta_proj_weight.shape[1], A.shape[1]
    u = causal_conv(x, conv1d_weight.flatten(1), conv1d_bias)
    projected = F.linear(*like(u, u.mT, x_proj_weight))

    def matrix(given: Maybe, columns: Tensor, bias: Maybe) -> Tensor:
        return (columns if bias is None else columns + bias).mT if given is None else given

    B = matrix(B, projected[..., rank : rank + states], B_proj_bias)
    C = matrix(C, projected[..., -states:], C_proj_bias)
    r = projected[..., :rank].mT
    return Inputs(u, r, A, B, C, D, z, delta_bias, None, delta_proj_weight), delta_softplus


def _linear(y: Tensor, weight: Tensor, bias: Maybe) -> Tensor:
    return F.linear(y.mT, *like(y, weight, bias))


def mamba_inner_fn_no_out_proj(*arguments: Any, **keywords: Any) -> Tensor:
    """From xz (batch, 2·D, L) to (batch, D, L)."""
    given, softplus = _inputs(*arguments, **keywords)
    return scan_as(given.u.dtype, given, softplus)[0]


def mamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Maybe,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Maybe,
    *rest: Any,
    checkpoint_lvl: int = 1,
    **keywords: Any,
) -> Tensor:
    """From xz (batch, 2·D, L) to (batch, L, d_model). Δ is never kept, at any `checkpoint_lvl`."""
    first = xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    y = mamba_inner_fn_no_out_proj(*first, *rest, **keywords)
    return _linear(y, out_proj_weight, out_proj_bias)


def bimamba_inner_fn(
    xz: Tensor,
    conv1d_weight: Tensor,
    conv1d_bias: Maybe,
    x_proj_weight: Tensor,
    delta_proj_weight: Tensor,
    out_proj_weight: Tensor,
    out_proj_bias: Maybe,
    A: Tensor,
    A_b: Tensor,
    *rest: Any,
    **keywords: Any,
) -> Tensor:
    """`mamba_inner_fn`, with a backward scan under A_b added before the last projection."""
    first = xz, conv1d_weight, conv1d_bias, x_proj_weight, delta_proj_weight
    given, softplus = _inputs(*first, A, *rest, **keywords)
    y = scan_as(given.u.dtype, given, softplus)[0]
    y = y + scan_as(y.dtype, given._replace(A=A_b), softplus, path=BACKWARDS)[0]
    return _linear(y, out_proj_weight, out_proj_bias)
