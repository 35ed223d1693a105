"""The scans that people run today. Each peer is used only if it is installed."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.dispatch.torch_private import associative_scan, sequential_scan
from scanfuse.reference import scan as reference

Scan = Callable[..., Tensor]  # of (u, delta, A, B, C, D, z, delta_bias), with a softplus
ASSOCIATIVE, SEQUENTIAL = "compiled associative_scan", "compiled scan"


def _loop(*arguments: Any) -> Tensor:
    return reference.selective_scan(*arguments, delta_softplus=True)[0]  # type: ignore[misc]


def _mambapy(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Any, bias: Tensor
) -> Tensor:
    """Its parallel scan, with each group of B and C as a batch item."""
    groups, pscan = B.shape[1], importlib.import_module("mambapy.pscan").pscan
    step, x = (
        t.unflatten(1, (groups, -1)).mT[..., None] for t in (F.softplus(delta + bias[:, None]), u)
    )
    decays = torch.exp(step * A.unflatten(0, (groups, 1, -1)))
    states = pscan(decays.flatten(0, 1), (step * x * B.mT[:, :, :, None]).flatten(0, 1))
    y = (states @ C.mT.flatten(0, 1)[..., None])[..., 0].mT.reshape(u.shape) + D[:, None] * u
    return y if z is None else y * F.silu(z)


def _compose(first: tuple[Tensor, Tensor], then: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Two steps `h ← decay·h + drive`, as one."""
    return first[0] * then[0], first[1] * then[0] + then[1]


def associative(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Any, bias: Tensor
) -> Tensor:
    """torch's own parallel scan, which inductor makes one kernel of on a GPU."""
    groups = B.shape[1]
    step, x = (
        t.unflatten(1, (groups, -1))[:, :, :, None] for t in (F.softplus(delta + bias[:, None]), u)
    )
    steps = torch.exp(step * A.unflatten(0, (groups, -1))[..., None]), step * x * B[:, :, None]
    _, states = associative_scan(_compose, steps, 4, "pointwise" if u.is_cuda else "generic")
    y = (states * C[:, :, None]).sum(3).flatten(1, 2) + D[:, None] * u
    return y if z is None else y * F.silu(z)


def sequential(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, z: Any, bias: Tensor
) -> Tensor:
    """torch's own loop over time, whose step inductor makes one kernel of."""
    groups = B.shape[1]
    rates = A.unflatten(0, (groups, -1))

    def step(h: Tensor, now: list[Tensor]) -> tuple[Tensor, Tensor]:
        dt, x, b, c = now
        h = torch.exp(dt[..., None] * rates) * h + (dt * x)[..., None] * b[:, :, None]
        return h.clone(), (h * c[:, :, None]).sum(3)

    grouped = (t.unflatten(1, (groups, -1)) for t in (F.softplus(delta + bias[:, None]), u))
    steps = [t.permute(3, 0, 1, 2).contiguous() for t in (*grouped, B, C)]
    _, y = sequential_scan(step, u.new_zeros(u.shape[0], *rates.shape), steps)
    y = y.flatten(2).permute(1, 2, 0) + D[:, None] * u
    return y if z is None else y * F.silu(z)


def _compiled_form(device: torch.device) -> tuple[str, Scan]:
    return (ASSOCIATIVE, associative) if device.type == "cuda" else (SEQUENTIAL, sequential)


def _compiled(function: Scan) -> Scan:
    """The compiler is imported at the first call."""
    made = functools.cache(lambda: torch.compile(function, dynamic=False, fullgraph=True))
    return lambda *arguments, **named: made()(*arguments, **named)


def _mamba_ssm(*arguments: Any) -> Tensor:
    interface = importlib.import_module("mamba_ssm.ops.selective_scan_interface")
    return interface.selective_scan_fn(*arguments, delta_softplus=True)


def _installed(module: str) -> bool:
    spec = importlib.util.find_spec(module)
    return spec is not None and spec.has_location  # not a stand-in from scanfuse.compat


def scans(device: torch.device) -> dict[str, Scan]:
    found: dict[str, Scan] = {"loop": _loop}
    if _installed("mambapy"):
        found["mambapy"] = _mambapy
    name, form = _compiled_form(device)
    found[name] = _compiled(form)
    if device.type == "cuda" and _installed("mamba_ssm"):
        found["mamba_ssm"] = _mamba_ssm
    return found


def as_1d(scan: Scan) -> Callable[..., Tensor]:
    names = "u", "delta", "A", "B", "C", "D", "z", "delta_bias"
    return lambda **given: scan(*[given[n].float() if n in given else None for n in names])


def _stack(x: Tensor) -> Tensor:
    forwards = torch.stack([x.flatten(2), x.mT.flatten(2)], 1)
    return torch.cat([forwards, forwards.flip(-1)], 1)


def _merge(y: Tensor) -> Tensor:
    batch, _, channels, height, width = y.shape
    rows, columns = (y[:, :2].flatten(3) + y[:, 2:].flatten(3).flip(-1)).unbind(1)
    return (
        rows.reshape(batch, channels, height, width)
        + columns.reshape(batch, channels, width, height).mT
    )


def four_copies(
    scan: Scan,
    x: Tensor,
    x_proj_weight: Tensor,
    dt_proj_weight: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor,
    stack: Callable[[Tensor], Tensor] = _stack,
    merge: Callable[[Tensor], Tensor] = _merge,
    orders: None = None,
) -> Tensor:
    """The usual pipeline: stack four directions, project, scan in float32, and merge."""
    copies = stack(x.to(x_proj_weight.dtype))
    r, B, C = (x_proj_weight @ copies).split([dt_proj_weight.shape[2], A.shape[1], A.shape[1]], 2)
    sequences = copies.flatten(1, 2), (dt_proj_weight @ r).flatten(1, 2), A, B, C, D
    y = scan(*[t.float() for t in sequences], None, dt_bias.flatten().float())
    return merge(y.reshape(x.shape[0], 4, *x.shape[1:])).reshape(x.shape).to(x.dtype)


class _Oflex(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Any) -> Tensor:
        ctx.kernels = importlib.import_module("selective_scan_cuda_oflex")
        inputs = [t.contiguous() for t in tensors if t is not None]
        y, states = ctx.kernels.fwd(*inputs, True, 1, True)
        ctx.save_for_backward(*inputs, states)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Any) -> Any:
        *inputs, states = ctx.saved_tensors
        grads = ctx.kernels.bwd(*inputs, dy.contiguous(), states, True, 1)
        return *grads[:6], None, grads[6]


def pipelines(device: torch.device) -> dict[str, Callable[..., Tensor]]:
    """VMamba's is its extension, with the Triton cross-scan in its vmamba.py or csm_triton.py."""
    found: dict[str, Callable[..., Tensor]] = {
        name: functools.partial(four_copies, scan) for name, scan in scans(device).items()
    }
    name, form = _compiled_form(device)
    found[name] = _compiled(functools.partial(four_copies, form))  # with its copies and projections
    files = [name for name in ("csm_triton", "vmamba") if _installed(name)]
    if device.type == "cuda" and files and _installed("selective_scan_cuda_oflex"):
        cross = importlib.import_module(files[0])
        found["vmamba"] = functools.partial(
            four_copies, _Oflex.apply, stack=cross.cross_scan_fn, merge=cross.cross_merge_fn
        )
    return found
