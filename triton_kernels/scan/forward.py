"""The scan's forward sweep, and the summaries of spans for both passes. See worker.py."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.tiles import fresh, launch
from .rows import LANES, STEPS, multiply_add, rows_of, shared_rows, tile_of, times
from .worker import (
    B_SCALE,
    C_SCALE,
    CHUNKS,
    RATE,
    SEGMENT,
    SIZES,
    STATE,
    advance,
    afresh,
    chunk_at,
    chunks_in,
    deliver,
    enter,
    gated,
    held,
    kept,
    launch_jobs,
    leave,
    make_delta,
    raw_delta,
    read_channels,
    read_row,
    scaled,
    stage,
    stage_positions,
    start,
)

COUNTS = ("first_count", "second_count")


@triton.jit
def _clear(vector: tl.tuple, count: tl.tensor) -> None:
    """Whole tiles need no mask, and so go four floats at a time."""
    SIZE: tl.constexpr = STEPS * LANES
    tile = tl.program_id(0).to(tl.int64)
    while tile < count // SIZE:
        tl.store(vector[0] + tile * SIZE + tl.arange(0, SIZE), 0.0)
        tile += tl.num_programs(0)
    if tile == count // SIZE:
        rest = tile * SIZE + tl.arange(0, SIZE)
        tl.store(vector[0] + rest, 0.0, rest < count)


@triton.jit(do_not_specialize=COUNTS)
def _clear_kernel(
    first: tl.tuple, first_count: tl.tensor, second: tl.tuple, second_count: tl.tensor
) -> None:
    _clear(first, first_count)
    _clear(second, second_count)


@triton.jit
def _keep(
    w: tl.tuple,
    tensor: tl.tuple,
    b: tl.tensor,
    index: tl.tensor,
    form: tl.tuple,
    elapsed: tl.tensor = None,
) -> None:
    """Copies the states out of their records. In a summary, the span's ΣΔ follows them."""
    if elapsed is not None:
        tl.store(kept(w, tensor, b, index, tl.arange(0, 1) + form.states), elapsed[:, None])
    tl.debug_barrier()
    for first in range(0, form.states, form.group):
        n, h = first + tl.arange(0, form.group), tl.load(held(w, first, STATE, form))
        tl.store(kept(w, tensor, b, index, n), h, (n < form.states)[None, :])


@triton.jit
def _summarise_chunk(
    w: tl.tuple, chunk: tl.tuple, inputs: tl.tuple, dy: tl.tuple, elapsed: tl.tensor, form: tl.tuple
) -> tl.tensor:
    """A step adds B·Δ·u to the state at its span's end, and C·dy to the gradient at its start, each
    decayed by the ΣΔ in between. So both are one sum, taken from that edge inwards."""
    if dy is None:
        values = read_channels(chunk, inputs.u)
        stage(w, chunk, inputs, inputs.B, None, form)
    else:
        values = gated(chunk, inputs.z, read_channels(chunk, dy))
        stage(w, chunk, inputs, inputs.C, None, form)
        values = tl.where(chunk.live[:, None], values, 0.0)
    deltas = make_delta(chunk, raw_delta(w, chunk, inputs, form), form)
    xs = rows_of(values)
    within, distances = tl.zeros((LANES,), tl.float32), ()
    if dy is None:
        xs = times(deltas, xs)
        for t in tl.static_range(STEPS):
            distances = (elapsed + within,) + distances  # type: ignore[assignment]  # noqa: RUF005
            within += deltas[STEPS - 1 - t]
    else:
        for t in tl.static_range(STEPS):
            within += deltas[t]
            distances += (elapsed + within,)  # type: ignore[assignment]
    for n in range(form.states):
        record = w.records + n * form.record
        own, matrix = record + tl.arange(0, LANES), shared_rows(record)
        rate, total = tl.load(own + RATE), tl.zeros((LANES,), tl.float32)
        for t in tl.static_range(STEPS):
            total += tl.exp2(distances[t] * rate) * (matrix[t] * xs[t])
        if dy is None and inputs.B_scale is not None:
            total *= tl.load(own + form.record + B_SCALE)
        if dy is not None and inputs.C_scale is not None:
            total *= tl.load(own + form.record + C_SCALE)
        tl.store(own + STATE, tl.load(own + STATE) + total)
    return elapsed + within


@triton.jit(do_not_specialize=SIZES + COUNTS)
def _summary_kernel(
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
    summaries: tl.tuple,
    first: tl.tuple,
    first_count: tl.tensor,
    second: tl.tuple,
    second_count: tl.tensor,
    form: tl.tuple,
) -> None:
    _clear(first, first_count)
    _clear(second, second_count)
    w, job, stride = start(inputs, scratch, first_k, directions, length, channels, form)
    while job < jobs:
        b, s = job // spans, job % spans
        if s != (spans - 1 if dy is None else 0):  # which nothing comes after
            enter(afresh(w, job), None, summaries, b, s, s, form)
            elapsed = tl.zeros((LANES,), tl.float32)
            done = 0
            while done < tl.minimum(span, tl.cdiv(length, SEGMENT) - s * span):
                segment = s * span + (span - 1 - done if dy is None else done)
                stage_positions(afresh(w, done), order, width, b, segment, form)
                i = 0
                while i < chunks_in(w, segment):
                    c = segment * CHUNKS + (CHUNKS - 1 - i if dy is None else i)
                    chunk = chunk_at(w, fresh(b, c, 1), c, form)
                    elapsed = _summarise_chunk(afresh(w, c), chunk, inputs, dy, elapsed, form)
                    i += 1
                done += 1
            _keep(afresh(w, done), summaries, b, fresh(s, done, 1), form, elapsed)
        job += stride


@triton.jit
def _sweep_chunk(w: tl.tuple, chunk: tl.tuple, inputs: tl.tuple, form: tl.tuple) -> tl.tensor:
    u = read_channels(chunk, inputs.u)
    stage(w, chunk, inputs, inputs.B, inputs.C, form)
    deltas = make_delta(chunk, raw_delta(w, chunk, inputs, form), form)
    us, D = rows_of(u), read_row(w, inputs.D, chunk.d)
    xs, ys = times(deltas, us), [row * D for row in us]
    for n in range(form.states):
        record = w.records + n * form.record
        own = record + tl.arange(0, LANES)
        rate, h = tl.load(own + RATE), tl.load(own + STATE)
        B = scaled(shared_rows(record), inputs.B_scale, own + form.record + B_SCALE)
        C = scaled(shared_rows(record + STEPS), inputs.C_scale, own + form.record + C_SCALE)
        history, _decays = advance(h, rate, deltas, xs, B)
        tl.store(own + STATE, history[STEPS])
        ys = multiply_add(C, history[1:], ys)
    return gated(chunk, inputs.z, tile_of(ys))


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
    summaries: tl.tuple,
    even: tl.tuple,
    odd: tl.tuple,
    last: tl.tuple,
    saved: tl.tuple,
    form: tl.tuple,
    SUMMED: tl.constexpr,
) -> None:
    w, job, stride = start(inputs, scratch, first_k, directions, length, channels, form)
    while job < jobs:
        b, s = job // spans, job % spans
        enter(w, inputs.initial, summaries, b, 0, s, form)
        segment = s * span
        while segment < tl.minimum((s + 1) * span, tl.cdiv(length, SEGMENT)):
            stage_positions(w, order, width, b, segment, form)
            if saved is not None and segment > 0:
                _keep(w, saved, b, segment - 1, form)
            c = segment * CHUNKS
            while c < segment * CHUNKS + chunks_in(w, segment):
                y = _sweep_chunk(w, chunk_at(w, b, c, form), inputs, form)
                deliver(chunk_at(w, b, c, form), even, odd, y, SUMMED)
                c += 1
            segment += 1
        if last is not None and s == spans - 1:
            leave(w, last, b, form)
        job += stride


def scan_clear(first: Tensor, second: Tensor) -> None:
    programs = triton.cdiv(max(len(first), len(second)), 4 * STEPS.value * LANES.value)
    launch(_clear_kernel, programs, first, len(first), second, len(second), warps=1)


def scan_summarise(
    jobs: Any, dy: Tensor | None, summaries: Tensor, first: Tensor, second: Tensor
) -> None:
    launch_jobs(_summary_kernel, jobs, dy, summaries, first, len(first), second, len(second))


def scan_sweep(
    jobs: Any, summaries: Tensor, y: Any, last: Tensor | None, saved: Tensor | None
) -> None:
    launch_jobs(_sweep_kernel, jobs, summaries, y.even, y.odd, last, saved, SUMMED=y.summed)
