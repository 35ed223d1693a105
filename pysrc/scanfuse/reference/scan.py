"""The selective scan, one step at a time."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.reference.onnx import has_onnx_form

# Time goes by in chunks of about this many states, so no tensor holds them all.
CHUNK_STATES = 1 << 20


def _per_step(matrix: Tensor, channels: int, steps: slice) -> Tensor:
    """Some steps of B or C, in a shape that broadcasts to (steps, batch, channels, N)."""
    if matrix.ndim == 2:
        return matrix
    chunk = matrix[..., steps].permute(3, 0, 1, 2)
    return chunk.repeat_interleave(channels // chunk.shape[2], dim=2)


@has_onnx_form
def recurrence(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h: Tensor
) -> tuple[Tensor, Tensor]:
    """`Σₙ C·h` at each step, and the last h. B and C are (batch, groups, N, L) or (D, N)."""
    _, channels, length = u.shape
    chunk = max(16, CHUNK_STATES // max(1, h.numel()))
    deltas, inputs = (t.permute(2, 0, 1)[..., None].split(chunk) for t in (delta, u))
    outputs = []
    for start, step, value in zip(range(0, length, chunk), deltas, inputs, strict=False):
        steps = slice(start, start + chunk)
        drives = step * _per_step(B, channels, steps) * value
        states = []
        for decay, drive in zip(torch.exp(step * A).unbind(), drives.unbind(), strict=True):
            h = torch.addcmul(drive, decay, h)
            states.append(h)
        outputs.append((torch.stack(states) * _per_step(C, channels, steps)).sum(-1))
    y = torch.cat(outputs).permute(1, 2, 0) if outputs else u * delta
    return y, h


def selective_scan(
    u: Tensor,
    delta: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    initial_state: Tensor | None = None,
    delta_softplus: bool = False,
) -> tuple[Tensor, Tensor]:
    if delta_bias is not None:
        delta = delta + delta_bias[:, None]
    if delta_softplus:
        delta = F.softplus(delta, threshold=40)
    h = u.new_zeros(u.shape[0], *A.shape) if initial_state is None else initial_state.clone()
    B, C = (matrix[:, None] if matrix.ndim == 3 else matrix for matrix in (B, C))
    y, h = recurrence(u, delta, A, B, C, h)
    if D is not None:
        y = y + D[:, None] * u
    return (y if z is None else y * F.silu(z)), h


def four_directions(height: int, width: int, device: torch.device) -> Tensor:
    pixels = torch.arange(height * width, device=device)
    forwards = torch.stack([pixels, pixels.view(height, width).T.flatten()])
    return torch.cat([forwards, forwards.flip(1)])


def selective_scan_2d(
    x: Tensor,
    x_proj_weight: Tensor,
    dt_proj_weight: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor | None = None,
    orders: Tensor | None = None,
    merge: bool = True,
) -> Tensor:
    batch, channels, height, width = x.shape
    rank, states = dt_proj_weight.shape[2], A.shape[1]
    if orders is None:
        orders = four_directions(height, width, x.device)
    pixels = x.flatten(2)
    total, apart = torch.zeros_like(pixels), []
    for k, order in enumerate(orders.unbind(-2)):
        index = order[..., None, :].expand(batch, channels, height * width)
        u = pixels.gather(2, index)
        r, B, C = (x_proj_weight[k] @ u).split([rank, states, states], dim=1)
        own = slice(k * channels, (k + 1) * channels)
        skip = None if D is None else D[own]
        y, _ = selective_scan(
            u, dt_proj_weight[k] @ r, A[own], B, C, skip, None, dt_bias[k], delta_softplus=True
        )
        if merge:
            total = total.scatter_add(2, index, y)
        else:
            apart.append(total.scatter_add(2, index, y))
    return (total if merge else torch.stack(apart, 1)).unflatten(-1, (height, width))
