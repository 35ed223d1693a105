"""The scan under the interfaces of mamba_ssm, of its extension, and of VMamba's two extensions."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.compat.extensions import recomputed_gradients
from scanfuse.ops.scan.scan_1d import scan_as

Maybe = Tensor | None


def selective_scan_fn(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Maybe = None,
    z: Maybe = None,
    delta_bias: Maybe = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
) -> Any:
    """`scanfuse.selective_scan`, but in u's dtype under autocast too, and with delta's strides."""
    tensors = u, delta, A, B, C, D, z, delta_bias, None
    y, last = scan_as(getattr(u, "dtype", None), tensors, delta_softplus, like_delta=True)
    return (y, last) if return_last_state else y


def _scan(tensors: Sequence[Any], softplus: bool, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """VMamba's kernels let a run of channels share one Δ."""
    u, delta, A, B, C, D, z, bias = tensors
    if u.ndim == delta.ndim == 3 and 0 < delta.shape[1] < u.shape[1]:
        run = u.shape[1] // delta.shape[1]
        delta = delta.repeat_interleave(run, 1)
        bias = None if bias is None else bias.repeat_interleave(run)
    return scan_as(dtype, (u, delta, A, B, C, D, z, bias, None), softplus, like_delta=True)


def packed_state(last: Tensor) -> Tensor:
    """Callers read the last state at `[:, :, -1, 1::2]` of an extension's second result."""
    return F.pad(last[..., None], (1, 0)).flatten(2)[:, :, None]


@torch.no_grad()
def _forward(tensors: Sequence[Any], softplus: bool, dtype: torch.dtype) -> list[Tensor]:
    y, last = _scan(tensors, softplus, dtype)
    return [y, packed_state(last)]


@torch.no_grad()
def forward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Maybe,
    z: Maybe,
    delta_bias: Maybe,
    delta_softplus: bool,
) -> list[Tensor]:
    """The ungated result and the states; and with z, the gated result."""
    y, states = _forward(
        (u, delta, A, B, C, D, None, delta_bias),
        delta_softplus,
        u.dtype if z is None else torch.float32,
    )
    return (
        [y, states] if z is None else [y.to(u.dtype), states, (y * F.silu(z.float())).to(z.dtype)]
    )


@torch.no_grad()
def backward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Maybe,
    z: Maybe,
    delta_bias: Maybe,
    dout: Tensor,
    states: Maybe,
    out: Maybe,
    dz: Maybe,
    delta_softplus: bool,
    recompute_out_z: bool,
) -> list[Any]:
    """The gradients of all but z; then z's, written to `dz` if that is given; then the result."""
    y, grads = recomputed_gradients(
        lambda *given: _scan(given, delta_softplus, dout.dtype)[0],
        (u, delta, A, B, C, D, z, delta_bias),
        dout,
    )
    of_z = grads.pop(6)
    if z is not None:
        grads.append(of_z if dz is None else dz.copy_(of_z))
    return [*grads, y] if recompute_out_z else grads


def oflex_forward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Maybe,
    delta_bias: Maybe,
    delta_softplus: bool,
    nrows: int,
    out_float: bool,
) -> list[Tensor]:
    return _forward(
        (u, delta, A, B, C, D, None, delta_bias),
        delta_softplus,
        torch.float32 if out_float else u.dtype,
    )


def core_forward(*arguments: Any) -> list[Tensor]:
    return oflex_forward(*arguments, out_float=False)  # type: ignore[misc]


def core_backward(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Maybe,
    delta_bias: Maybe,
    dout: Tensor,
    states: Maybe,
    delta_softplus: bool,
    nrows: int,
) -> list[Any]:
    return backward(
        u, delta, A, B, C, D, None, delta_bias, dout, None, None, None, delta_softplus, False
    )
