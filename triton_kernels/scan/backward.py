"""The scan's backward pass; steps.py says how the work is divided.

A first sweep goes forward through each span. It notes the state every STEPS steps, and sums what
the span's outputs make of the gradient of its first state; that is carried from span to span. The
second sweep goes backward, recomputing STEPS states at a time into scratch. Each program writes
its own part of the sums over channels and over time, and PyTorch adds the parts up.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.tiles import LN2, LOG2E, fresh, origin, product, read, read_row, sigmoid, write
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


@triton.jit
def _stage(
    scratch: tl.tuple,
    inputs: tl.tuple,
    dy: tl.tuple,
    sequence: tl.tuple,
    at: tl.tensor,
    live: tl.tensor,
    d: tl.tensor,
    n: tl.tensor,
    channels: tl.tensor,
    N: tl.constexpr,
    R: tl.constexpr,
    SOFTPLUS: tl.constexpr,
) -> tl.tensor:
    """Stages Δ, Δ·u, the gradient of the ungated y, B and C. Returns Δ before its softplus."""
    b, k = sequence
    BLOCK_D: tl.constexpr = d.shape[0]
    mask = live[:, None] & (d < channels)[None, :]
    raw = raw_delta(inputs, b, k, at, live, d, channels, R)
    delta = step_size(raw, live, SOFTPLUS)
    incoming = read(dy, sequence, at, d, mask)
    if inputs.z is not None:
        z = read(inputs.z, sequence, at, d, mask)
        incoming *= z * sigmoid(z)
    deltas, xs, dys, Bs, Cs = scratch
    tl.store(staged(deltas, BLOCK_D), delta)
    tl.store(staged(xs, BLOCK_D), delta * read(inputs.u, sequence, at, d, mask))
    tl.store(staged(dys, BLOCK_D), incoming)
    stage_states(Bs, inputs.B, b, k, at, live, N, n)
    stage_states(Cs, inputs.C, b, k, at, live, N, n)
    tl.debug_barrier()
    return raw


@triton.jit
def _areas(first: tl.tensor, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr) -> tl.tuple:
    """Three tiles of channels, two of states, and the end of those."""
    states = first + 3 * STEPS * BLOCK_D
    channels = first, first + STEPS * BLOCK_D, first + 2 * STEPS * BLOCK_D
    return channels + (states, states + STEPS * BLOCK_N), states + 2 * STEPS * BLOCK_N  # noqa: RUF005


@triton.jit
def _step(areas: tl.tuple, t: tl.tensor, lane: tl.tensor, n: tl.tensor) -> tl.tuple:
    """Step t of the staged Δ, Δ·u, dy, B and C."""
    down, across = t * lane.shape[0] + lane, t * n.shape[0] + n
    return (
        tl.load(areas[0] + down)[:, None],
        tl.load(areas[1] + down)[:, None],
        tl.load(areas[2] + down)[:, None],
        tl.load(areas[3] + across)[None, :],
        tl.load(areas[4] + across)[None, :],
    )


@triton.jit(do_not_specialize=SIZES)
def _checkpoint_kernel(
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
    dy: tl.tuple,
    starts: tl.tuple,
    checkpoints: tl.tuple,
    carries: tl.tuple,
    elapsed: tl.tuple,
    N: tl.constexpr,
    R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SOFTPLUS: tl.constexpr,
) -> None:
    areas, _ = _areas(origin(scratch, (tl.program_id(0),)), BLOCK_D, BLOCK_N)
    lane, n = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_N)
    job = tl.program_id(0)
    while job < jobs:
        b, slot, s, block = find_job(job, directions, spans, channels, BLOCK_D)
        k, d = first_k + slot, block * BLOCK_D + lane
        rate = tl.load(states_at(inputs.A, (k,), d, BLOCK_N)) * LOG2E
        B_scale = (
            None if inputs.B_scale is None else tl.load(states_at(inputs.B_scale, (k,), d, BLOCK_N))
        )
        C_scale = (
            None if inputs.C_scale is None else tl.load(states_at(inputs.C_scale, (k,), d, BLOCK_N))
        )
        h = tl.load(states_at(starts, (b, k, s), d, BLOCK_N))
        carry, reach = tl.zeros_like(h), tl.full(h.shape, 1.0, tl.float32)
        total = tl.zeros((BLOCK_D, 1), tl.float32)
        first = s * span
        while first < tl.minimum((s + 1) * span, length):
            tl.store(states_at(checkpoints, (b, slot, first // STEPS), d, BLOCK_N), h)
            steps = first + tl.arange(0, STEPS)
            c = fresh(d, first, BLOCK_D)
            m = fresh(n, first, BLOCK_N)
            live, at = steps < length, positions(order, b, k, steps, length, width)
            _stage(areas, inputs, dy, (b, k), at, live, c, m, channels, N, R, SOFTPLUS)
            for t in tl.range(STEPS, loop_unroll_factor=2):
                step, x, incoming, B, C = _step(areas, t, lane, n)
                decay = tl.exp2(step * rate)
                h = decay * h + scaled(B, B_scale) * x
                reach *= decay
                carry += reach * (scaled(C, C_scale) * incoming)
                total += step
            tl.debug_barrier()
            first += STEPS
        tl.store(states_at(carries, (b, slot, s), d, BLOCK_N), carry)
        tl.store(states_at(elapsed, (b, slot, s), d, 1), total)
        job += tl.num_programs(0)


@triton.jit
def _add_to(
    tensor: tl.tuple,
    leading: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
) -> None:
    values += read(tensor, leading, rows, columns, mask)
    tl.debug_barrier()
    write(tensor, leading, rows, columns, mask, values)


@triton.jit(do_not_specialize=SIZES)
def _reverse_kernel(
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
    dy: tl.tuple,
    checkpoints: tl.tuple,
    carries: tl.tuple,
    du: tl.tuple,
    ddelta: tl.tuple,
    dz: tl.tuple,
    by_step: tl.tuple,
    by_channel: tl.tuple,
    by_state: tl.tuple,
    N: tl.constexpr,
    R: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    SOFTPLUS: tl.constexpr,
    SUMMED: tl.constexpr,
) -> None:
    """Each span's entry in `carries` becomes the gradient of its first state."""
    areas, rest = _areas(origin(scratch, (tl.program_id(0),)), BLOCK_D, BLOCK_N)
    results, slopes = _areas(rest, BLOCK_D, BLOCK_N)
    ys, dxs, dsteps, dBs, dCs = results
    lane, n, one = tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_N), tl.arange(0, 1)
    history = slopes + STEPS * BLOCK_D + lane[:, None] * BLOCK_N + n[None, :]
    job = tl.program_id(0)
    while job < jobs:
        b, slot, s, block = find_job(job, directions, spans, channels, BLOCK_D)
        k, d = first_k + slot, block * BLOCK_D + lane
        real = (d < channels)[:, None]
        mine = b, slot, s
        B_scale = (
            None if inputs.B_scale is None else tl.load(states_at(inputs.B_scale, (k,), d, BLOCK_N))
        )
        C_scale = (
            None if inputs.C_scale is None else tl.load(states_at(inputs.C_scale, (k,), d, BLOCK_N))
        )
        carry = tl.load(states_at(carries, mine, d, BLOCK_N))
        dA, dB_scale, dC_scale = tl.zeros_like(carry), tl.zeros_like(carry), tl.zeros_like(carry)
        dD, dbias = tl.zeros((BLOCK_D,), tl.float32), tl.zeros((BLOCK_D,), tl.float32)
        first = (tl.minimum((s + 1) * span, length) - 1) // STEPS * STEPS
        while first >= s * span:
            steps = first + tl.arange(0, STEPS)
            c = fresh(d, first, BLOCK_D)
            m = fresh(n, first, BLOCK_N)
            live, at = steps < length, positions(order, b, k, steps, length, width)
            sequence = fresh(b, first, 1), fresh(k, first, 1)
            raw = _stage(areas, inputs, dy, sequence, at, live, c, m, channels, N, R, SOFTPLUS)
            if SOFTPLUS:
                tl.store(staged(slopes, BLOCK_D), sigmoid(raw))

            rate = tl.load(states_at(inputs.A, (k,), c, BLOCK_N)) * LOG2E
            h = tl.load(states_at(checkpoints, (b, slot, first // STEPS), d, BLOCK_N))
            for t in tl.range(STEPS):
                step, x, incoming, B, C = _step(areas, t, lane, n)
                tl.store(history + t * BLOCK_D * BLOCK_N, h)
                h = tl.exp2(step * rate) * h + scaled(B, B_scale) * x
                tl.store(dCs + t * BLOCK_N + n, tl.sum(h * scaled(incoming, C_scale), 0))
                if C_scale is not None:
                    dC_scale += h * incoming * C
                if dz is not None:
                    tl.store(ys + t * BLOCK_D + lane, tl.sum(h * scaled(C, C_scale), 1))
            tl.debug_barrier()
            for done in tl.range(STEPS):
                t = STEPS - 1 - done
                step, x, incoming, B, C = _step(areas, t, lane, n)
                dh = carry + scaled(C, C_scale) * incoming
                carry = dh * tl.exp2(step * rate)
                dexponent = carry * tl.load(history + t * BLOCK_D * BLOCK_N)
                dA += dexponent * step
                tl.store(dBs + t * BLOCK_N + n, tl.sum(dh * scaled(x, B_scale), 0))
                tl.store(dxs + t * BLOCK_D + lane, tl.sum(dh * scaled(B, B_scale), 1))
                tl.store(dsteps + t * BLOCK_D + lane, tl.sum(dexponent * rate, 1))
                if B_scale is not None:
                    dB_scale += dh * x * B
            tl.debug_barrier()

            c, at = fresh(d, length - first, BLOCK_D), fresh(at, length - first, 1)
            item = fresh(b, length - first, 1)
            here = item, fresh(k, length - first, 1)
            theirs = fresh(block, length - first, 1), item, fresh(slot, length - first, 1)
            mask = live[:, None] & (c < channels)[None, :]
            some = live[:, None] & (m < N)[None, :]
            write(by_step, theirs, at, m, some, tl.load(staged(dBs, BLOCK_N)))
            write(by_step, theirs, at, N + m, some, tl.load(staged(dCs, BLOCK_N)))
            u, dx = read(inputs.u, here, at, c, mask), tl.load(staged(dxs, BLOCK_D))
            ungated = tl.load(staged(areas[2], BLOCK_D))
            draw = tl.where(mask, tl.load(staged(dsteps, BLOCK_D)) * LN2 + dx * u, 0.0)
            if SOFTPLUS:
                draw *= tl.load(staged(slopes, BLOCK_D))
            dx *= tl.load(staged(areas[0], BLOCK_D))
            if inputs.D is not None:
                dx += read_row(inputs.D, k, c, c < channels) * ungated
                dD += tl.sum(ungated * u, 0)
            if SUMMED and k > 0:
                dx += read(du, here, at, c, mask)
            write(du, here, at, c, mask, dx)
            if dz is not None:
                y = tl.load(staged(ys, BLOCK_D))
                if inputs.D is not None:
                    y += read_row(inputs.D, k, c, c < channels) * u
                z = read(inputs.z, here, at, c, mask)
                gate = sigmoid(z)
                y *= read(dy, here, at, c, mask) * gate * (1.0 + z * (1.0 - gate))
                write(dz, here, at, c, mask, y)
            dbias += tl.sum(draw, 0)
            if R == 0:
                write(ddelta, here, at, c, mask, draw)
            else:
                tl.debug_barrier()
                tl.store(staged(dxs, BLOCK_D), draw)
                tl.debug_barrier()
                for start in range(0, R, 16):  # in 16×16 squares, which fit in registers
                    r = fresh(start + tl.arange(0, 16), first, 16)
                    ranks = live[:, None] & (r < R)[None, :]
                    low = read(inputs.delta, here, at, r, ranks)
                    dlow = tl.zeros_like(low)
                    for offset in tl.range(0, BLOCK_D, 16):
                        part = offset + tl.arange(0, 16)
                        square = tl.load(
                            dxs + tl.arange(0, STEPS)[:, None] * BLOCK_D + part[None, :]
                        )
                        part += block * BLOCK_D
                        weights = (part < channels)[:, None] & (r < R)[None, :]
                        dlow += product(square, read(inputs.dt_weight, (k,), part, r, weights))
                        _add_to(
                            by_channel, mine, part, 2 + r, weights, product(tl.trans(square), low)
                        )
                    write(by_step, theirs, at, 2 * N + r, ranks, dlow)
            tl.debug_barrier()
            first -= STEPS
        write(by_channel, mine, d, one, real, dD[:, None])
        write(by_channel, mine, d, 1 + one, real, dbias[:, None])
        tl.store(states_at(by_state, (b, slot, s, 0), d, BLOCK_N), dA)
        if B_scale is not None:
            tl.store(states_at(by_state, (b, slot, s, 1), d, BLOCK_N), dB_scale)
        if C_scale is not None:
            tl.store(states_at(by_state, (b, slot, s, 2), d, BLOCK_N), dC_scale)
        tl.store(states_at(carries, mine, d, BLOCK_N), carry)
        job += tl.num_programs(0)


def scan_checkpoint(
    jobs: Any, dy: Tensor, starts: Tensor, checkpoints: Tensor, carries: Tensor, elapsed: Tensor
) -> None:
    launch_jobs(_checkpoint_kernel, jobs, dy, starts, checkpoints, carries, elapsed)


def scan_reverse(jobs: Any, dy: Tensor, checkpoints: Tensor, carries: Tensor, results: Any) -> None:
    launch_jobs(
        _reverse_kernel,
        jobs,
        dy,
        checkpoints,
        carries,
        *results,
        reversing=True,
        SUMMED=jobs.summed,
    )
