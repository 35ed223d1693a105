"""The scan's sweep back in time. See worker.py.

A segment is first run forward from its saved state, for a checkpoint at each chunk. Then each state
is run through a chunk again, with its history in registers, and back. The warp sums dB and dC over
its channels in a fixed order, and leaves them in the record in place of B and C.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.tiles import LN2, fresh, loose, origin, sigmoid, tight
from .rows import (
    LANES,
    STEPS,
    multiply_add,
    repeated,
    rows_of,
    shared_rows,
    sums_of,
    tile_of,
    times,
)
from .worker import (
    B_SCALE,
    C_SCALE,
    CHECKPOINTS,
    CHUNKS,
    DA,
    DB_SCALE,
    DC_SCALE,
    DWEIGHT,
    RANK_RECORD,
    RATE,
    SEGMENT,
    SIZES,
    STATE,
    WEIGHT,
    advance,
    afresh,
    chunk_at,
    chunks_in,
    deliver,
    enter,
    held,
    kept,
    launch_jobs,
    leave,
    make_delta,
    places_in,
    present,
    raw_delta,
    read_channels,
    read_gradient,
    read_row,
    read_states,
    scaled,
    stage,
    stage_positions,
    staged,
    start,
    write_channels,
)


@triton.jit
def _add(place: tl.tensor, values: tl.tensor) -> None:
    tl.store(place, tl.load(place) + values)


@triton.jit
def _inner(first: tl.tuple, second: tl.tuple) -> tl.tensor:
    total = first[0] * second[0]
    for t in tl.static_range(1, STEPS):
        total = tl.fma(first[t], second[t], total)
    return total


@triton.jit
def _run_forward(
    w: tl.tuple, inputs: tl.tuple, saved: tl.tuple, b: tl.tensor, last: tl.tensor, form: tl.tuple
) -> None:
    """Fills the checkpoints of a segment's chunks, as far as chunk `last`."""
    tl.debug_barrier()
    for first in range(0, form.states, form.group):
        if last < CHUNKS:
            h = read_states(w, inputs.initial, (b, w.k), first, form)
        else:
            rows = tl.minimum(first + tl.arange(0, form.group), form.states - 1)
            h = tl.load(kept(w, saved, b, last // CHUNKS - 1, rows))
        tl.store(held(w, first, CHECKPOINTS, form), h)
    c = last // CHUNKS * CHUNKS
    while c < last:
        chunk = chunk_at(w, b, c, form)
        u = read_channels(chunk, inputs.u)
        stage(w, chunk, inputs, inputs.B, None, form)
        deltas = make_delta(chunk, raw_delta(w, chunk, inputs, form), form)
        xs = times(deltas, rows_of(u))
        for n in range(form.states):
            record = w.records + n * form.record
            own = record + tl.arange(0, LANES)
            checkpoint = own + CHECKPOINTS + (c & CHUNKS - 1) * LANES
            rate, before = tl.load(own + RATE), tl.load(checkpoint)
            B = scaled(shared_rows(record), inputs.B_scale, own + form.record + B_SCALE)
            history, _decays = advance(before, rate, deltas, xs, B)
            tl.store(checkpoint + LANES, history[STEPS])
        c += 1


@triton.jit
def _reverse_states(
    w: tl.tuple,
    inputs: tl.tuple,
    c: tl.tensor,
    deltas: tl.tuple,
    xs: tl.tuple,
    dys: tl.tuple,
    form: tl.tuple,
) -> tl.tuple:
    """Returns the sums over the states for the gradients of x = Δ·u and of Δ·log₂e, and for y."""
    zeros = repeated(tl.zeros((LANES,), tl.float32))
    dxs, ddeltas, ys = zeros, zeros, zeros
    for n in range(form.states):
        record = w.records + n * form.record
        own = record + tl.arange(0, LANES)
        scales = own + form.record
        rate, h = tl.load(own + RATE), tl.load(own + CHECKPOINTS + (c & CHUNKS - 1) * LANES)
        carry = tl.load(own + STATE)
        plain_B, plain_C = shared_rows(record), shared_rows(record + STEPS)
        B = scaled(plain_B, inputs.B_scale, scales + B_SCALE)
        C = scaled(plain_C, inputs.C_scale, scales + C_SCALE)
        history, decays = advance(h, rate, deltas, xs, B)
        dhs, dexponents = (), ()
        for t in tl.static_range(STEPS - 1, -1, -1):
            dh = tl.fma(C[t], dys[t], carry)
            carry = dh * decays[t]
            dhs, dexponents = (dh,) + dhs, (carry * history[t],) + dexponents  # type: ignore[assignment]  # noqa: RUF005
        dxs, ddeltas = multiply_add(dhs, B, dxs), multiply_add(dexponents, repeated(rate), ddeltas)
        dB, dC = times(dhs, xs), times(history[1:], dys)
        if inputs.z is not None:
            ys = multiply_add(C, history[1:], ys)
        tl.store(own + STATE, carry)
        _add(own + DA, _inner(dexponents, deltas))
        if inputs.B_scale is not None:
            _add(scales + DB_SCALE, _inner(dB, plain_B))
        if inputs.C_scale is not None:
            _add(scales + DC_SCALE, _inner(dC, plain_C))
        dB = scaled(dB, inputs.B_scale, scales + B_SCALE)
        tl.store(own, sums_of(dB, scaled(dC, inputs.C_scale, scales + C_SCALE)))
    return tile_of(dxs), tile_of(ddeltas), tile_of(ys)


@triton.jit
def _reverse_ranks(w: tl.tuple, draw: tl.tuple, form: tl.tuple) -> None:
    """Adds to the gradients of the weights that make Δ, and leaves r's in its place."""
    lane = tl.arange(0, LANES)
    for r in range(0, form.rank, 2):
        first = w.ranks + r * RANK_RECORD
        terms = ()
        for i in tl.static_range(2):
            record = first + i * RANK_RECORD
            _add(record + DWEIGHT + lane, _inner(draw, shared_rows(record)))
            terms += (times(draw, repeated(tl.load(record + WEIGHT + lane))),)  # type: ignore[assignment]
        sums = sums_of(terms[0], terms[1])  # type: ignore[misc]
        tl.debug_barrier()
        tl.store(first + lane // STEPS * RANK_RECORD + lane % STEPS, sums)


@triton.jit
def _unstage(
    chunk: tl.tuple,
    part: tl.tuple,
    column: tl.constexpr,
    records: tl.tensor,
    RECORD: tl.constexpr,
    COUNT: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """Adds the sums in some records to a part of dr, dB and dC, from that column on."""
    for first in range(0, COUNT, GROUP):
        n = tl.arange(0, GROUP) + first
        sums, mask = tl.load(staged(records, n, RECORD)), chunk.live[:, None] & (n < COUNT)[None, :]
        tl.atomic_add(places_in(chunk, part, n + column), sums, mask, sem="relaxed")


@triton.jit
def _run_back(
    w: tl.tuple,
    inputs: tl.tuple,
    dy: tl.tuple,
    even: tl.tuple,
    odd: tl.tuple,
    ddelta: tl.tuple,
    dz: tl.tuple,
    by_step: tl.tuple,
    b: tl.tensor,
    c: tl.tensor,
    form: tl.tuple,
    SUMMED: tl.constexpr,
) -> tl.tuple:
    """Returns what the chunk adds to dD and dbias. What is cheap to read is read again
    after the states, which need the registers."""
    w = afresh(w, c)
    chunk = chunk_at(w, b, c, form)
    u, incoming = read_channels(chunk, inputs.u), read_gradient(chunk, dy, inputs.z)
    stage(w, chunk, inputs, inputs.B, inputs.C, form)
    raw = raw_delta(w, chunk, inputs, form)
    deltas = make_delta(chunk, raw, form)
    xs, dys = times(deltas, rows_of(u)), rows_of(incoming)
    dx, draw, y = _reverse_states(w, inputs, c, deltas, xs, dys, form)

    w = afresh(w, w.length - c)
    chunk = chunk_at(w, fresh(b, w.length - c, 1), fresh(c, w.length - c, 1), form)
    u = tile_of(rows_of(read_channels(chunk, inputs.u)))
    D = read_row(w, inputs.D, chunk.d)[None, :]
    if inputs.z is not None:
        z = read_channels(chunk, inputs.z)
        gate = sigmoid(z)
        dz_per_y = read_channels(chunk, dy) * gate * (1.0 + z * (1.0 - gate))
        write_channels(chunk, dz, (y + D * u) * dz_per_y)
    draw = draw * LN2 + dx * u
    if form.softplus:
        if inputs.dt_weight is None or inputs.z is not None:
            raw = raw_delta(w, chunk, inputs, form)
        draw *= sigmoid(raw)
    draw, incoming = tl.where(present(chunk), draw, 0.0), tile_of(dys)
    deliver(chunk, even, odd, dx * tile_of(deltas) + D * incoming, SUMMED)
    dD, dbias = tl.sum(incoming * u, 0), tl.sum(draw, 0)
    if inputs.dt_weight is None:
        write_channels(chunk, ddelta, draw)
    else:
        _reverse_ranks(w, rows_of(draw), form)

    tl.debug_barrier()
    pair = origin(by_step, (w.first_channel // (2 * LANES),))
    part = pair, by_step[2], by_step[3], form.rank + 2 * form.states, 1
    _unstage(chunk, part, 0, w.ranks, RANK_RECORD, form.rank, form.rank_group)
    for i in tl.static_range(2):
        records = w.records + i * STEPS
        _unstage(
            chunk, part, form.rank + i * form.states, records, form.record, form.states, form.group
        )
    return dD, dbias


@triton.jit
def _write_sums(
    w: tl.tuple,
    inputs: tl.tuple,
    by_channel: tl.tuple,
    group: tl.tensor,
    dbias: tl.tensor,
    dD: tl.tensor,
    form: tl.tuple,
) -> None:
    tl.debug_barrier()
    d = w.first_channel + tl.arange(0, LANES)[:, None]
    rows = origin(by_channel, (group, 0, w.k)) + d.to(tl.int64) * by_channel[4]
    real = d < w.channels
    tl.store(rows + form.rank, dbias[:, None], real)
    tl.store(rows + form.rank + 1, dD[:, None], real)
    for r in range(form.rank):
        dweight = tl.load(w.ranks + r * RANK_RECORD + DWEIGHT + tl.arange(0, LANES))
        tl.store(rows + r, dweight[:, None], real)
    for first in range(0, form.states, form.group):
        n = first + tl.arange(0, form.group)[None, :]
        places, mask = rows + form.rank + 2 + n, real & (n < form.states)
        tl.store(places, tl.load(held(w, first, DA, form)), mask)
        if inputs.B_scale is not None or inputs.C_scale is not None:
            dB_scale = tl.load(held(w, first, form.record + DB_SCALE, form))
            dC_scale = tl.load(held(w, first, form.record + DC_SCALE, form))
            tl.store(places + form.states, dB_scale, mask)
            tl.store(places + 2 * form.states, dC_scale, mask)


@triton.jit
def _clear_sums(w: tl.tuple, inputs: tl.tuple, form: tl.tuple) -> None:
    for r in range(form.rank):
        tl.store(w.ranks + r * RANK_RECORD + DWEIGHT + tl.arange(0, LANES), 0.0)
    for first in range(0, form.states, form.group):
        tl.store(held(w, first, DA, form), 0.0)
        if inputs.B_scale is not None or inputs.C_scale is not None:
            tl.store(held(w, first, form.record + DB_SCALE, form), 0.0)
            tl.store(held(w, first, form.record + DC_SCALE, form), 0.0)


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
    summaries: tl.tuple,
    saved: tl.tuple,
    dy: tl.tuple,
    dlast: tl.tuple,
    even: tl.tuple,
    odd: tl.tuple,
    ddelta: tl.tuple,
    dz: tl.tuple,
    dinitial: tl.tuple,
    by_step: tl.tuple,
    by_channel: tl.tuple,
    form: tl.tuple,
    SUMMED: tl.constexpr,
) -> None:
    w, group, groups = start(inputs, scratch, first_k, directions, length, channels, form)
    _clear_sums(w, inputs, form)
    dD, dbias, job = tl.zeros((LANES,), tl.float32), tl.zeros((LANES,), tl.float32), group
    while job < jobs:
        b, s = job // spans, job % spans
        enter(w, dlast, summaries, b, spans - 1, s, form)
        segment = tl.minimum((s + 1) * span, tl.cdiv(length, SEGMENT)) - 1
        while segment >= s * span:
            c = segment * CHUNKS + chunks_in(w, segment) - 1
            stage_positions(w, order, width, b, segment, form)
            _run_forward(w, inputs, saved, b, c, form)
            while c >= segment * CHUNKS:
                more_dD, more_dbias = _run_back(
                    w, inputs, dy, even, odd, ddelta, dz, tight(by_step), b, c, form, SUMMED
                )
                dD, dbias, c = dD + more_dD, dbias + more_dbias, c - 1
            segment -= 1
        if dinitial is not None and s == 0:
            leave(w, dinitial, b, form)
        job += groups
    _write_sums(w, inputs, by_channel, group, dbias, dD, form)


def scan_reverse(
    jobs: Any,
    summaries: Tensor,
    saved: Tensor,
    dy: Tensor,
    dlast: Tensor | None,
    du: Any,
    gradients: Any,
) -> None:
    gradients = gradients._replace(by_step=loose(gradients.by_step))
    tensors = summaries, saved, dy, dlast, du.even, du.odd, *gradients
    launch_jobs(_reverse_kernel, jobs, *tensors, backward=True, SUMMED=du.summed)
