"""What the scan's forward and backward kernels share. scanfuse.backends.gpu.scan divides the work.

A program keeps the states of its block of channels in registers and walks time in order. It takes
STEPS steps at once: gathers them, makes Δ, and stages them in its own scratch, from which the step
loop reads float32 rows whatever the inputs' dtypes and strides.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.tiles import (
    LOG2E,
    launch,
    origin,
    packed,
    power_of_2,
    product,
    read,
    read_row,
    softplus,
)

SCAN_STEPS = 16
STEPS = tl.constexpr(SCAN_STEPS)


def scan_tiling(states: int) -> tuple[int, int, int]:
    """A program's channels, its states per channel, and its warps."""
    block_n = power_of_2(states)
    block_d = min(64, max(16, 512 // block_n))
    return block_d, block_n, min(16, max(block_d // 16, block_d * block_n // 512))


def launch_jobs(
    kernel: Any, jobs: Any, *tensors: Any, reversing: bool = False, **flags: bool
) -> None:
    inputs = jobs.inputs
    (length, channels), states = inputs.u.shape[2:], inputs.B.shape[3]
    block_d, block_n, warps = scan_tiling(states)
    per_step = 3 * block_d + 2 * block_n
    if reversing:  # the results too, the softplus's slopes, and the states
        per_step = 2 * per_step + block_d * (1 + block_n)
    scratch = inputs.A.new_empty(jobs.programs, SCAN_STEPS * per_step)
    sizes = (
        jobs.total,
        jobs.first_k,
        jobs.directions,
        jobs.spans,
        jobs.span,
        length,
        jobs.walk.width,
    )
    rank = 0 if inputs.dt_weight is None else inputs.dt_weight.shape[2]
    constants = states, rank, block_d, block_n, jobs.softplus
    arguments = inputs, jobs.walk.order, scratch, *sizes, channels, *tensors, *constants
    launch(kernel, jobs.programs, *arguments, warps=warps, **flags)


# Specialising on these would compile a kernel anew for each kind of image size.
SIZES = ("jobs", "first_k", "directions", "spans", "span", "length", "width")


@triton.jit
def find_job(
    job: tl.tensor,
    directions: tl.tensor,
    spans: tl.tensor,
    channels: tl.tensor,
    BLOCK_D: tl.constexpr,
) -> tl.tuple:
    """(batch item, direction within the launch, span, block of channels)"""
    blocks = tl.cdiv(channels, BLOCK_D)
    sequence = job // blocks // spans
    return sequence // directions, sequence % directions, job // blocks % spans, job % blocks


@triton.jit
def positions(
    order: tl.tuple,
    b: tl.tensor,
    k: tl.tensor,
    steps: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    steps = tl.minimum(steps, length - 1)
    if order is not None:
        offset = b.to(tl.int64) * order[1] + k.to(tl.int64) * order[2]
        found = tl.load(order[0] + offset + steps.to(tl.int64) * order[3])
    else:
        found = tl.where((width > 0) & (k >= 2), length - 1 - steps, steps)
        if (width > 0) & (k % 2 == 1):
            height = length // width
            found = found % height * width + found // height
    return found


@triton.jit
def raw_delta(
    inputs: tl.tuple,
    b: tl.tensor,
    k: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    d: tl.tensor,
    channels: tl.tensor,
    R: tl.constexpr,
) -> tl.tensor:
    """(STEPS, BLOCK_D): Δ before its softplus."""
    if R == 0:
        raw = read(inputs.delta, (b, k), at, d, live[:, None] & (d < channels)[None, :])
    else:
        raw = tl.zeros((STEPS, d.shape[0]), tl.float32)
        for first in range(0, R, 16):
            r = first + tl.arange(0, 16)
            low = read(inputs.delta, (b, k), at, r, live[:, None] & (r < R)[None, :])
            weight = read(inputs.dt_weight, (k,), d, r, (d < channels)[:, None] & (r < R)[None, :])
            raw += product(low, tl.trans(weight))
    if inputs.dt_bias is not None:
        raw += read_row(inputs.dt_bias, k, d, d < channels)
    return raw


@triton.jit
def step_size(raw: tl.tensor, live: tl.tensor, SOFTPLUS: tl.constexpr) -> tl.tensor:
    """Past the end Δ is 0, which leaves the state as it is."""
    if SOFTPLUS:
        raw = softplus(raw)
    return tl.where(live[:, None], raw, 0.0)


@triton.jit
def staged(area: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The addresses of a (STEPS, WIDTH) tile in scratch."""
    return packed(area, tl.arange(0, STEPS), WIDTH)


@triton.jit
def states_at(tensor: tl.tuple, leading: tl.tuple, d: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """The addresses of rows d in a padded (..., D, WIDTH) tensor."""
    return packed(origin(tensor, leading), d, WIDTH)


@triton.jit
def stage_states(
    area: tl.tensor,
    tensor: tl.tuple,
    b: tl.tensor,
    k: tl.tensor,
    at: tl.tensor,
    live: tl.tensor,
    N: tl.constexpr,
    n: tl.tensor,
) -> None:
    values = read(tensor, (b, k), at, n, live[:, None] & (n < N)[None, :])
    tl.store(staged(area, n.shape[0]), values)


@triton.jit
def scaled(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    if scale is not None:
        values = values * scale
    return values


@triton.jit(do_not_specialize=("directions", "spans"))
def _carry_kernel(
    sums: tl.tuple,
    elapsed: tl.tuple,
    A: tl.tuple,
    first: tl.tuple,
    directions: tl.tensor,
    spans: tl.tensor,
    channels: tl.tensor,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    REVERSE: tl.constexpr,
) -> None:
    b, k, _, block = find_job(tl.program_id(0), directions, 1, channels, BLOCK_D)
    d = block * BLOCK_D + tl.arange(0, BLOCK_D)
    rate = tl.load(states_at(A, (k,), d, BLOCK_N)) * LOG2E
    h = tl.zeros_like(rate)
    if first is not None:
        h = tl.load(states_at(first, (b, k), d, BLOCK_N))
    done = 0
    while done < spans:
        s = spans - 1 - done if REVERSE else done
        added = tl.load(states_at(sums, (b, k, s), d, BLOCK_N))
        decay = tl.exp2(rate * tl.load(states_at(elapsed, (b, k, s), d, 1)))
        tl.debug_barrier()
        tl.store(states_at(sums, (b, k, s), d, BLOCK_N), h)
        h = decay * h + added
        done += 1


def scan_carry(
    sums: Tensor, elapsed: Tensor, A: Tensor, first: Tensor | None, reverse: bool
) -> None:
    """Turns what each span adds to the state into the state at its start, in place."""
    batch, directions, spans, channels, states = sums.shape
    block_d, block_n, warps = scan_tiling(states)
    arguments = sums, elapsed, A, first, directions, spans, channels, block_d, block_n, reverse
    launch(_carry_kernel, batch * directions * channels // block_d, *arguments, warps=warps)
