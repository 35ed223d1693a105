"""What the scan over centroids is given at each step: a projection, and 7 taps along the steps.

Steps are numbered through the sequences. A program projects 32 of them, and owns the 26 whose taps
lie among those. It is float32 throughout, as it makes the scan's Δ.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.products import dot
from ..core.sums import add_up
from ..core.tiles import bare, dot_side, launch, origin, power_of_2, read_matrix, read_vector
from .products import read_rows, write_rows

SEEN, REACH, OWNED = tl.constexpr(32), tl.constexpr(3), tl.constexpr(26)
TAPS = tl.constexpr(7)
RATES = tl.constexpr(512)  # at a time


def _sizes(u: Tensor, weights: Any) -> tuple[int, tuple[int, ...]]:
    """The number of programs, and the kernels' last arguments."""
    (sequences, length, depth), width = u.shape, len(weights.taps)
    block_j = max(16, power_of_2(width))
    sizes = sequences * length, length, depth, width, dot_side(depth, 32 if block_j <= 32 else 16)
    return triton.cdiv(sequences * length, OWNED.value), (*sizes, block_j)


@triton.jit
def _seen(u: tl.tuple, count: tl.tensor, K: tl.constexpr) -> tl.tuple:
    """The steps' numbers, their rows of u, and which are this program's."""
    line = tl.arange(0, SEEN)
    i = tl.program_id(0).to(tl.int64) * OWNED + line - REACH
    real = (i >= 0) & (i < count)
    i = tl.maximum(i, 0)
    return (
        i,
        (origin(u, (i // K, i % K)), real, u[3]),
        real & (line >= REACH) & (line < SEEN - REACH),
    )


@triton.jit
def _project(
    rows: tl.tuple,
    projection: tl.tuple,
    j: tl.tensor,
    DEPTH: tl.constexpr,
    J: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((SEEN, j.shape[0]), tl.float32)
    for first in range(0, DEPTH, BLOCK_D):
        d = first + tl.arange(0, BLOCK_D)
        matrix = read_matrix(projection, (), j, J, d, DEPTH)
        total = dot(read_rows(rows, d, DEPTH), tl.trans(matrix), "float32", total)
    return total


@triton.jit
def _later(tile: tl.tensor, k: tl.tensor, by: tl.tensor, K: tl.constexpr) -> tl.tensor:
    """Each step's value `by` steps on, or zero outside its sequence."""
    lines = ((tl.arange(0, SEEN) + by) & (SEEN - 1))[:, None] + tl.zeros(tile.shape, tl.int32)
    return tl.where(((k + by >= 0) & (k + by < K))[:, None], tl.gather(tile, lines, 0), 0.0)


@triton.jit
def _tap(taps: tl.tuple, j: tl.tensor, t: tl.tensor, J: tl.constexpr) -> tl.tensor:
    return read_vector((taps[0] + t * taps[2], taps[1]), j, J)


@triton.jit(do_not_specialize=["count"])
def _steps_kernel(
    steps: tl.tuple,
    A: tl.tuple,
    u: tl.tuple,
    projection: tl.tuple,
    taps: tl.tuple,
    bias: tl.tuple,
    log_rates: tl.tuple,
    count: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    J: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_J: tl.constexpr,
    N: tl.constexpr,
) -> None:
    i, rows, own = _seen(u, count, K)
    j, k = tl.arange(0, BLOCK_J), (i % K).to(tl.int32)
    projected = _project(rows, projection, j, DEPTH, J, BLOCK_D)
    total = tl.zeros((SEEN, BLOCK_J), tl.float32) + read_vector(bias, j, J)
    for t in range(TAPS):
        total += _later(projected, k, t - REACH, K) * _tap(taps, j, t, J)
    write_rows((steps[0] + i * J, own, 1), j, J, total)
    if tl.program_id(0) == 0:
        for first in range(0, DEPTH * N, RATES):
            n = first + tl.arange(0, RATES)
            logs = tl.load(origin(log_rates, (n // N, n % N)), n < DEPTH * N, other=0.0)
            tl.store(A[0] + n, -tl.exp(logs.to(tl.float32)), n < DEPTH * N)


def centroid_steps(steps: Tensor, A: Tensor, u: Tensor, weights: Any) -> None:
    programs, sizes = _sizes(u, weights)
    launch(_steps_kernel, programs, *bare(steps, A), u, *weights, *sizes, A.shape[1])


@triton.jit(do_not_specialize=["count"])
def _steps_backward_kernel(
    du: tl.tuple,
    dprojection: tl.tuple,
    dtaps: tl.tuple,
    dbias: tl.tuple,
    dsteps: tl.tuple,
    extra: tl.tuple,
    u: tl.tuple,
    projection: tl.tuple,
    taps: tl.tuple,
    count: tl.tensor,
    K: tl.constexpr,
    DEPTH: tl.constexpr,
    J: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_J: tl.constexpr,
) -> None:
    """Each program writes its part of the weights' gradients."""
    i, rows, own = _seen(u, count, K)
    j, k = tl.arange(0, BLOCK_J), (i % K).to(tl.int32)
    part = tl.program_id(0).to(tl.int64) * J + j
    projected = tl.where(own[:, None], _project(rows, projection, j, DEPTH, J, BLOCK_D), 0.0)
    incoming = read_rows((dsteps[0] + i * J, rows[1], 1), j, J)
    tl.store(dbias[0] + part, tl.sum(tl.where(own[:, None], incoming, 0.0), 0), j < J)
    dprojected = tl.zeros((SEEN, BLOCK_J), tl.float32)
    for t in range(TAPS):
        moved = tl.where(own[:, None], _later(incoming, k, -(t - REACH), K), 0.0)
        dprojected += moved * _tap(taps, j, t, J)
        tl.store(dtaps[0] + part * TAPS + t, tl.sum(moved * projected, 0), j < J)
    for first in range(0, DEPTH, BLOCK_D):
        d = first + tl.arange(0, BLOCK_D)
        total = read_rows((extra[0] + i * DEPTH, own, 1), d, DEPTH)
        total = dot(dprojected, read_matrix(projection, (), j, J, d, DEPTH), "float32", total)
        write_rows((origin(du, (i // K, i % K)), own, du[3]), d, DEPTH, total)
        total = dot(tl.trans(dprojected), read_rows(rows, d, DEPTH), "float32")
        write_rows((dprojection[0] + part * DEPTH, j < J, 1), d, DEPTH, total)


def centroid_steps_backward(
    du: Tensor, grads: Any, u: Tensor, weights: Any, dsteps: Tensor, extra: Tensor
) -> None:
    programs, sizes = _sizes(u, weights)
    parts = [dsteps.new_empty(programs, *grad.shape) for grad in grads[:3]]
    tensors = du, *bare(*parts, dsteps, extra), u, weights.projection, weights.taps
    launch(_steps_backward_kernel, programs, *tensors, *sizes)
    add_up(*zip(grads[:3], parts, strict=True))
