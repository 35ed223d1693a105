"""The 1D selective scan, with the arguments of mamba_ssm's selective_scan_fn."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels, ScanTensors, Walk
from scanfuse.dispatch.checks import are_tensors, check, check_positive
from scanfuse.dispatch.gradients import gradients_like, needs_grad
from scanfuse.dispatch.precision import in_full_precision, is_autocast
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.reference import scan as reference
from scanfuse.reference.paths import FORWARDS, Path

# Δ·A, the update of h, and its term of y.
MULTIPLY_ADDS_PER_UPDATE = 3


class Inputs(NamedTuple):
    u: Tensor
    delta: Tensor
    A: Tensor
    B: Tensor
    C: Tensor
    D: Tensor | None
    z: Tensor | None
    delta_bias: Tensor | None
    initial_state: Tensor | None
    dt_weight: Tensor | None = None  # (D, R). With it delta is (batch, R, L), and is projected


class Form(NamedTuple):
    """Of the result."""

    dtype: torch.dtype
    like_delta: bool = False  # as in mamba_ssm, whose rows of delta are contiguous; else like u


class Result(NamedTuple):
    y: Tensor
    last: Tensor
    saved: Tensor  # empty, unless it was asked for


def result_dtype(x: Tensor) -> torch.dtype:
    """Under autocast float32, as a scan can exceed float16's range until it is normalised."""
    return torch.float32 if is_autocast(x) and x.dtype != torch.float64 else x.dtype


def _groups(matrix: Tensor) -> int:
    return matrix.shape[1] if matrix.ndim == 4 else 1


def _check(given: Inputs) -> None:
    u, delta, A, B, C, D, z, bias, h, dt_weight = given
    check("u", u, ("batch", "D", "L"))
    batch, channels, length = u.shape
    check("dt_weight", dt_weight, (channels, "R"), like=u, optional=True)
    rank = channels if dt_weight is None else dt_weight.shape[1]
    check("delta", delta, (batch, rank, length), like=u)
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


@overload
def _by_group(tensor: Tensor, axis: int, groups: int) -> Tensor: ...
@overload
def _by_group(tensor: None, axis: int, groups: int) -> None: ...
def _by_group(tensor: Tensor | None, axis: int, groups: int) -> Tensor | None:
    return None if tensor is None else torch.unflatten(tensor, axis, (groups, -1))


def _sequence(tensor: Tensor, groups: int) -> Tensor:
    """(batch, D, L) as the kernel's (batch, groups, L, D / groups)."""
    return _by_group(tensor, 1, groups).mT


def _kernel_view(tensors: Inputs, groups: int, constant: Any) -> ScanTensors:
    """A B or C that is constant in time becomes a scale on the sequence `constant`."""
    u, delta, A, B, C, D, z, bias, initial, dt_weight = tensors
    steps = [constant if m.ndim == 2 else (m if m.ndim == 4 else m[:, None]).mT for m in (B, C)]
    scales = [_by_group(m, 0, groups) if m.ndim == 2 else None for m in (B, C)]
    return ScanTensors(
        u=_sequence(u, groups),
        delta=_sequence(delta, groups),
        dt_weight=_by_group(dt_weight, 0, groups),
        dt_bias=_by_group(bias, 0, groups),
        A=_by_group(A, 0, groups),
        B=steps[0],
        C=steps[1],
        B_scale=scales[0],
        C_scale=scales[1],
        D=_by_group(D, 0, groups),
        z=None if z is None else _sequence(z, groups),
        initial=_by_group(initial, 1, groups),
    )


def _kernel_inputs(tensors: Inputs, groups: int) -> ScanTensors:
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


def _multiply_adds(given: Inputs) -> int:
    return MULTIPLY_ADDS_PER_UPDATE * given.u.numel() * given.A.shape[1]


def _check_for_kernels(given: Inputs, path: Path) -> int:
    """Returns the number of groups."""
    _check(given)
    check_positive("D, the number of channels,", given.u.shape[1])
    check_positive("L, the number of steps,", given.u.shape[2])
    B, C = given.B, given.C
    if B.ndim > 2 and C.ndim > 2 and _groups(B) != _groups(C):
        raise ValueError(f"C must have B's {_groups(B)} groups, got {_groups(C)}")
    path.check(given.u.shape[2])
    groups = _groups(B if B.ndim > 2 else C)
    if given.dt_weight is not None:
        check_positive("R", given.delta.shape[1])
        r = given.delta
        is_packed = r.stride(1) == 1 or r.shape[1] == 1 or r.shape[0] == 0
        if groups > 1 or r.dtype != torch.float32 or not is_packed:
            raise ValueError("a low-rank delta must be float32 with stride 1 along R, in one group")
    return groups


def _walk(u: Tensor, groups: int, path: Path) -> Walk:
    order = path.order(u)
    return Walk(None if order is None else order.expand(u.shape[0], groups, -1))


def _new_result(given: Inputs, form: Form) -> Tensor:
    if not form.like_delta or given.dt_weight is not None:
        return torch.empty_like(given.u, dtype=form.dtype)
    layout = torch.preserve_format if given.delta.stride(2) == 1 else torch.contiguous_format
    return torch.empty_like(given.delta, dtype=form.dtype, memory_format=layout)


@register(Kernels.scan_forward, _multiply_adds)
def _scan(
    kernels: Kernels, given: Inputs, softplus: bool, path: Path, form: Form, keep: bool
) -> Iterator[Result]:
    u, groups = given.u, _check_for_kernels(given, path)
    y = _new_result(given, form)
    check("dtype", y, u.shape, like=u)
    last = u.new_empty(u.shape[0], *given.A.shape, dtype=torch.float32)
    saved = new_saved(u, _saved_size(kernels, u, given.A, groups) if keep else 0)
    yield Result(y, last, saved)
    outputs = _sequence(y, groups), _by_group(last, 1, groups), saved if keep else None
    kernels.scan_forward(_kernel_inputs(given, groups), _walk(u, groups, path), softplus, *outputs)


@_scan.backward(Kernels.scan_backward)
def _scan_backward(
    kernels: Kernels,
    given: Inputs,
    softplus: bool,
    path: Path,
    saved: Tensor,
    dy: Tensor,
    dlast: Tensor | None,
) -> Iterator[Gradients]:
    u, groups = given.u, _check_for_kernels(given, path)
    check_saved(saved, u, _saved_size(kernels, u, given.A, groups))
    check("dy", dy, u.shape, like=u)
    check("dlast", dlast, (u.shape[0], *given.A.shape), like=u, optional=True)
    yield (grads := gradients_like(given))
    inputs, outputs = _kernel_inputs(given, groups), _kernel_view(grads, groups, None)
    incoming = _sequence(dy, groups), _by_group(dlast, 1, groups)
    kernels.scan_backward(inputs, _walk(u, groups, path), softplus, saved, *incoming, outputs)


@_scan.gradient()
def _gradient(
    route: Route,
    given: Inputs,
    softplus: bool,
    path: Path,
    keep: bool,
    saved: Tensor,
    dy: Tensor | None,
    dlast: Tensor | None,
) -> Gradients:
    if not keep:
        saved = _scan(route, given, softplus, path, Form(given.u.dtype), True).saved
    dy = torch.zeros_like(given.u) if dy is None else dy
    return _scan_backward(route, given, softplus, path, saved.detach(), dy, dlast)


def _regroup(matrix: Tensor, groups: int) -> Tensor:
    grouped = matrix if matrix.ndim == 4 else matrix[:, None]
    return grouped.repeat_interleave(groups // grouped.shape[1], dim=1)


def _plain(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    z: Tensor | None,
    bias: Tensor | None,
    h: Tensor | None,
    dt_weight: Tensor | None,
    softplus: bool,
    path: Path,
) -> tuple[Tensor, Tensor]:
    delta = delta if dt_weight is None else dt_weight @ delta
    u, delta, B, C = (path.along(t) if t.ndim > 2 else t for t in (u, delta, B, C))
    z = None if z is None else path.along(z)
    y, last = reference.selective_scan(u, delta, A, B, C, D, z, bias, h, softplus)
    return path.back(y), last


def scan_as(
    dtype: torch.dtype | None,
    tensors: Sequence[Any],
    softplus: bool,
    backend: str | None = None,
    path: Path = FORWARDS,
    like_delta: bool = False,
) -> tuple[Tensor, Tensor]:
    """The scan of some `Inputs` along a path, in the caller's dtype; and its last state."""
    given = Inputs(*tensors)
    u, B, C = given.u, given.B, given.C
    if not are_tensors(*given) or B is None or C is None or B.shape != C.shape:
        _check(given)
    route, dtype = _scan.choose(u, backend), dtype or result_dtype(u)
    if route.is_reference or 0 in u.shape[1:]:
        _check(given)
        path.check(u.shape[2])
        y, last = in_full_precision(_plain, *given, softplus, path)
        return (y.contiguous() if like_delta else y).to(dtype), last
    if given.dt_weight is not None:
        r = given.delta.mT.float()
        given = given._replace(delta=(r if r.stride(2) == 1 else r.contiguous()).mT)
    if B.ndim > 2 and C.ndim > 2 and _groups(B) != _groups(C):
        groups = math.lcm(_groups(B), _groups(C))
        given = given._replace(B=_regroup(B, groups), C=_regroup(C, groups))
    return _scan(route, given, bool(softplus), path, Form(dtype, like_delta), needs_grad(*given))[
        :2
    ]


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
