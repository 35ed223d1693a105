"""The 1D selective scan, with the arguments of mamba_ssm's selective_scan_fn."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Kernels, ScanTensors, Walk
from scanfuse.dispatch.checks import are_tensors, check, check_positive
from scanfuse.dispatch.precision import in_full_precision, is_autocast
from scanfuse.dispatch.registry import (
    given,
    gradients_like,
    needs_grad,
    register,
    register_gradient,
    spread,
)
from scanfuse.reference import scan as reference

# Δ·A, the update of h, and its term of y.
MULTIPLY_ADDS_PER_UPDATE = 3

_INPUTS = (
    "Tensor u, Tensor delta, Tensor A, Tensor B, Tensor C, Tensor? D, Tensor? z, "
    "Tensor? delta_bias, Tensor? initial_state"
)


def result_dtype(x: Tensor) -> torch.dtype:
    """Under autocast float32, as a scan can exceed float16's range until it is normalised."""
    return torch.float32 if is_autocast(x) and x.dtype != torch.float64 else x.dtype


def _groups(matrix: Tensor) -> int:
    return matrix.shape[1] if matrix.ndim == 4 else 1


def _check(u: Any, delta: Any, A: Any, B: Any, C: Any, D: Any, z: Any, bias: Any, h: Any) -> None:
    check("u", u, ("batch", "D", "L"))
    batch, channels, length = u.shape
    check("delta", delta, (batch, channels, length), like=u)
    check("A", A, (channels, "N"), like=u)
    states = A.shape[1]
    check_positive("N, the last axis of A,", states)
    for name, matrix in (("B", B), ("C", C)):
        shapes = (batch, "groups", states, length), (batch, states, length), (channels, states)
        check(name, matrix, *shapes, like=u)
        if _groups(matrix) == 0 or channels % _groups(matrix):
            raise ValueError(f"{name}'s groups must divide D = {channels}, got {_groups(matrix)}")
    check("D", D, (channels,), like=u, optional=True)
    check("z", z, (batch, channels, length), like=u, optional=True)
    check("delta_bias", bias, (channels,), like=u, optional=True)
    check("initial_state", h, (batch, channels, states), like=u, optional=True)


def _common_groups(B: Tensor, C: Tensor) -> int:
    if B.ndim > 2 and C.ndim > 2 and _groups(B) != _groups(C):
        raise ValueError(f"C must have B's {_groups(B)} groups, got {_groups(C)}")
    return _groups(B if B.ndim > 2 else C)


def _by_group(tensor: Any, axis: int, groups: int) -> Any:
    return None if tensor is None else torch.unflatten(tensor, axis, (groups, -1))


def _sequence(tensor: Any, groups: int) -> Any:
    """(batch, D, L) as the kernel's (batch, groups, L, D / groups)."""
    return None if tensor is None else _by_group(tensor, 1, groups).mT


def _kernel_view(tensors: Sequence[Any], groups: int, constant: Any) -> ScanTensors:
    """A B or C that is constant in time becomes a scale on the sequence `constant`."""
    u, delta, A, B, C, D, z, bias, initial = tensors
    steps = [constant if m.ndim == 2 else (m if m.ndim == 4 else m[:, None]).mT for m in (B, C)]
    scales = [_by_group(m, 0, groups) if m.ndim == 2 else None for m in (B, C)]
    return ScanTensors(
        u=_sequence(u, groups),
        delta=_sequence(delta, groups),
        dt_weight=None,
        dt_bias=_by_group(bias, 0, groups),
        A=_by_group(A, 0, groups),
        B=steps[0],
        C=steps[1],
        B_scale=scales[0],
        C_scale=scales[1],
        D=_by_group(D, 0, groups),
        z=_sequence(z, groups),
        initial=_by_group(initial, 1, groups),
    )


def _kernel_inputs(tensors: Sequence[Any], groups: int) -> ScanTensors:
    u, _, A, B, C = tensors[:5]
    ones = None
    if B.ndim == 2 or C.ndim == 2:
        ones = A.new_ones(A.shape[1]).expand(u.shape[0], groups, u.shape[2], -1)
    return _kernel_view(tensors, groups, ones)


def _saved_size(kernels: Kernels, u: Tensor, A: Tensor, groups: int) -> int:
    batch, channels, length = u.shape
    if u.numel() == 0:
        return 0
    return kernels.scan_saved_size(batch, groups, length, channels // groups, A.shape[1], False)


def new_saved(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.float32)


def check_saved(saved: Tensor, like: Tensor, size: int) -> None:
    check("saved", saved, (size,), like=like, dtypes=(torch.float32,))
    if not saved.is_contiguous():
        raise ValueError(f"saved must be contiguous, got the stride {saved.stride(0)}")


def _multiply_adds(u: torch.Size, delta: torch.Size, A: torch.Size, *_: Any) -> int:
    return MULTIPLY_ADDS_PER_UPDATE * math.prod(u) * A[1]


@register(
    "scan",
    f"({_INPUTS}, bool softplus, ScalarType dtype, bool keep, str backend)"
    " -> (Tensor, Tensor, Tensor)",
    _multiply_adds,
)
def _scan(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, softplus, dtype, keep, kernels, launch = arguments
    _check(*tensors)
    u, _, A, B, C, *_, initial = tensors
    groups = _common_groups(B, C)
    y = torch.empty_like(u, dtype=dtype)
    check("dtype", y, u.shape, like=u)
    last = u.new_empty(u.shape[0], *A.shape, dtype=torch.float32)
    saved = new_saved(u, _saved_size(kernels, u, A, groups) if keep else 0)
    if launch and u.numel() > 0:
        outputs = _sequence(y, groups), _by_group(last, 1, groups), saved if keep else None
        kernels.scan_forward(_kernel_inputs(tensors, groups), Walk(), softplus, *outputs)
    elif launch:
        last[:] = 0 if initial is None else initial
    return y, last, saved


@register(
    "scan",
    f"({_INPUTS}, Tensor saved, Tensor dy, Tensor? dlast, bool softplus, str backend) -> Tensor[]",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _scan_backward(*arguments: Any) -> list[Tensor]:
    *tensors, saved, dy, dlast, softplus, kernels, launch = arguments
    _check(*tensors)
    u, _, A, B, C = tensors[:5]
    groups = _common_groups(B, C)
    check_saved(saved, u, _saved_size(kernels, u, A, groups))
    check("dy", dy, u.shape, like=u)
    check("dlast", dlast, (u.shape[0], *A.shape), like=u, optional=True)
    grads = gradients_like(tensors, zeroed=u.numel() == 0)
    if launch and u.numel() > 0:
        inputs, outputs = _kernel_inputs(tensors, groups), _kernel_view(grads, groups, None)
        incoming = _sequence(dy, groups), _by_group(dlast, 1, groups)
        kernels.scan_backward(inputs, Walk(), softplus, saved, *incoming, outputs)
    elif launch and dlast is not None and grads[-1] is not None:
        grads[-1].copy_(dlast)
    return given(grads)


def _gradient(inputs: Any, kept: Any, dy: Any, dlast: Any, _: Any) -> list[Tensor | None]:
    *tensors, softplus, dtype, keep, backend = inputs
    saved = kept[0] if keep else _scan(*tensors, softplus, dtype, True, backend)[2]
    if dy is None:
        dy = torch.zeros_like(tensors[0])
    return spread(_scan_backward(*tensors, saved.detach(), dy, dlast, softplus, backend), tensors)


register_gradient(_scan, _gradient, keep=lambda _, output: output[2:])


def _regroup(matrix: Tensor, groups: int) -> Tensor:
    grouped = matrix if matrix.ndim == 4 else matrix[:, None]
    return grouped.repeat_interleave(groups // grouped.shape[1], dim=1)


def scan_as(
    dtype: torch.dtype | None, tensors: Sequence[Any], softplus: bool, backend: str | None = None
) -> tuple[Tensor, Tensor]:
    """`selective_scan`'s result in a dtype of the caller's choice, and its last state."""
    u, delta, A, B, C, *rest = tensors
    if not are_tensors(*tensors) or B is None or C is None or B.shape != C.shape:
        _check(*tensors)
    backend, dtype = backends.choose("scan", u, backend), dtype or result_dtype(u)
    if backend == backends.REFERENCE:
        _check(*tensors)
        y, last = in_full_precision(reference.selective_scan, *tensors, softplus)
        return y.to(dtype), last
    if B.ndim > 2 and C.ndim > 2 and _groups(B) != _groups(C):
        groups = math.lcm(_groups(B), _groups(C))
        B, C = _regroup(B, groups), _regroup(C, groups)
    return _scan(u, delta, A, B, C, *rest, bool(softplus), dtype, needs_grad(*tensors), backend)[:2]


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    *,
    initial_state: Tensor | None = None,
    backend: str | None = None,
) -> Any:
    """Runs `h ← exp(Δ·A)·h + Δ·B·u` along L, and returns `(Σₙ C·h + D·u) · SiLU(z)`.

    Args:
        u: (batch, D, L).
        delta: (batch, D, L). Δ is `delta + delta_bias`, after a softplus if `delta_softplus`.
        A: (D, N), real.
        B: (batch, N, L); or (batch, groups, N, L), a group per run of channels; or (D, N).
        C: any of the shapes of B.
        D: (D,).
        z: (batch, D, L).
        delta_bias: (D,).
        return_last_state: also return the final h, (batch, D, N) in float32.
        initial_state: (batch, D, N); zeros if None.
        backend: "reference", "cpu", "triton" or "cuda"; the best for the device if None.

    Returns:
        (batch, D, L), in u's dtype, or in float32 under autocast.
    """
    tensors = u, delta, A, B, C, D, z, delta_bias, initial_state
    y, last = scan_as(None, tensors, delta_softplus, backend)
    return (y, last) if return_last_state else y
