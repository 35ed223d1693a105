"""The scan's forward pass; steps.py says how the work is divided."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.tiles import LOG2E, fresh, origin, read, read_row, sigmoid, write
from .steps import (
    SIZES,
    STEPS,
    find_job,
    launch_jobs,
    positions,
    raw_delta,
    scaled,
    stage_states,
    staged,
    states_at,
    step_size,
)


@triton.jit(do_not_specialize=SIZES)
def _sweep_kernel(
    inputs: tl.tuple,
    order: tl.tuple,
    scratch: tl.tuple,
    jobs: tl.tensor,
    first_k: tl.tensor,
    directions: tl.tensor,
    spans: tl.tensor,
    span: tl.tensor,
    length: tl.tensor,
    width: tl.tensor,
    channels: tl.tensor,
    starts: tl.tuple,
    ends: tl.tuple,
    elapsed: tl.tuple,
    y: tl.tuple,
    N: tl.constexpr,
    R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    """With y, the scan itself. Without, each span's end state from zero, and its ΣΔ."""
    deltas = origin(scratch, (tl.program_id(0),))
    xs = deltas + STEPS * BLOCK_D
    ys = deltas + 2 * STEPS * BLOCK_D
    Bs = deltas + 3 * STEPS * BLOCK_D
    Cs = Bs + STEPS * BLOCK_N
    lane, n = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_N)
    job = tl.program_id(0)
    while job < jobs:
        b, k, s, block = find_job(job, directions, spans, channels, BLOCK_D)
        k += first_k
        d = block * BLOCK_D + lane
        rate = tl.load(states_at(inputs.A, (k,), d, BLOCK_N)) * LOG2E
        B_scale = (
            None if inputs.B_scale is None else tl.load(states_at(inputs.B_scale, (k,), d, BLOCK_N))
        )
        C_scale = (
            None if inputs.C_scale is None else tl.load(states_at(inputs.C_scale, (k,), d, BLOCK_N))
        )
        h = (
            tl.zeros_like(rate)
            if starts is None
            else tl.load(states_at(starts, (b, k, s), d, BLOCK_N))
        )
        total = tl.zeros((BLOCK_D,), tl.float32)
        first = s * span
        while first < tl.minimum((s + 1) * span, length):
            steps = first + tl.arange(0, STEPS)
            c = fresh(d, first, BLOCK_D)
            m = fresh(n, first, BLOCK_N)
            live, at = steps < length, positions(order, b, k, steps, length, width)
            mask = live[:, None] & (c < channels)[None, :]
            delta = step_size(raw_delta(inputs, b, k, at, live, c, channels, R), live, SOFTPLUS)
            u = read(inputs.u, (b, k), at, c, mask)
            tl.store(staged(deltas, BLOCK_D), delta)
            tl.store(staged(xs, BLOCK_D), delta * u)
            stage_states(Bs, inputs.B, b, k, at, live, N, m)
            if y is None:
                total += tl.sum(delta, 0)
            else:
                stage_states(Cs, inputs.C, b, k, at, live, N, m)
            tl.debug_barrier()
            for t in tl.range(STEPS, loop_unroll_factor=4):
                step, x = tl.load(deltas + t * BLOCK_D + lane), tl.load(xs + t * BLOCK_D + lane)
                B = scaled(tl.load(Bs + t * BLOCK_N + n)[None, :], B_scale)
                h = tl.exp2(step[:, None] * rate) * h + B * x[:, None]
                if y is not None:
                    C = scaled(tl.load(Cs + t * BLOCK_N + n)[None, :], C_scale)
                    tl.store(ys + t * BLOCK_D + lane, tl.sum(h * C, 1))
            tl.debug_barrier()
            if y is not None:
                out = tl.load(staged(ys, BLOCK_D))
                if inputs.D is not None:
                    out += read_row(inputs.D, k, c, c < channels) * u
                if inputs.z is not None:
                    z = read(inputs.z, (b, k), at, c, mask)
                    out *= z * sigmoid(z)
                if SUMMED and k > 0:
                    out += read(y, (b, k), at, c, mask)
                write(y, (b, k), at, c, mask, out)
            first += STEPS
        if y is None:
            tl.store(states_at(ends, (b, k, s), d, BLOCK_N), h)
            tl.store(states_at(elapsed, (b, k, s), d, 1), total[:, None])
        elif ends is not None and s == spans - 1:
            tl.store(states_at(ends, (b, k), d, BLOCK_N), h)
        job += tl.num_programs(0)


def scan_sweep(
    jobs: Any, starts: Tensor | None, ends: Tensor | None, elapsed: Tensor | None, y: Tensor | None
) -> None:
    launch_jobs(_sweep_kernel, jobs, starts, ends, elapsed, y, SUMMED=jobs.summed)
