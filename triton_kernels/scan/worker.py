"""What the scan's kernels share. scanfuse.backends.gpu.scan divides the work into jobs.

A program is one warp, and a thread is one channel. It holds a chunk of that channel's steps in
registers and takes the states through them one by one. So N is a loop count, and any N costs the
same per update. Between chunks each state rests in a record in the program's own scratch, which
stays in the cache. The record also has the chunk's B and C, in float32 and in the order of the
steps, whatever the inputs' dtypes and strides.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.tiles import (
    LOG2E,
    address,
    fresh,
    launch,
    loose,
    origin,
    power_of_2,
    sigmoid,
    softplus,
    tight,
)
from .rows import LANES, STEPS, multiply_add, repeated, rows_of, shared_rows, tile_of

CHUNKS = tl.constexpr(8)  # in a segment
SEGMENT = tl.constexpr(CHUNKS * STEPS)

# The rows of a record. The first holds B and C, and the state's holds its gradient going back.
RATE, STATE, DA, CHECKPOINTS = (tl.constexpr(row * LANES.value) for row in (1, 2, 3, 4))
# From its end, if B or C has a scale.
B_SCALE, C_SCALE, DB_SCALE, DC_SCALE = (tl.constexpr(-row * LANES.value) for row in (1, 2, 3, 4))
# A rank has a record too: the chunk's r, the weight that makes Δ from it, and that one's gradient.
WEIGHT, DWEIGHT, RANK_RECORD = (tl.constexpr(row * LANES.value) for row in (1, 2, 3))

# Specialising on these would compile a kernel anew for each kind of image size.
SIZES = ("jobs", "first_k", "directions", "spans", "span", "length", "width")


class Form(NamedTuple):
    """What a kernel is compiled for."""

    states: int
    rank: int
    group: int  # the states that are moved at once
    rank_group: int
    record: int  # floats
    softplus: bool
    walked: bool  # whether steps and positions differ
    whole: bool  # whether every chunk is, so that loads along time need no mask
    far: bool  # whether offsets within a sequence need 64 bits


def _group(count: int) -> int:
    return min(max(2, power_of_2(count)), 16)


def _padded(count: int, group: int) -> int:
    return (count + group - 1) // group * group


def _reach(series: Tensor) -> int:
    return series.shape[-2] * series.stride(-2) + series.shape[-1] * series.stride(-1)


def launch_jobs(
    kernel: Any, jobs: Any, *arguments: Any, backward: bool = False, **flags: bool
) -> None:
    inputs, (order, width) = jobs.inputs, jobs.walk
    (batch, _, length, channels), states = inputs.u.shape, inputs.A.shape[2]
    rank = 0 if inputs.dt_weight is None else inputs.dt_weight.shape[2]
    is_scaled = inputs.B_scale is not None or inputs.C_scale is not None
    is_walked = order is not None or width > 0
    tensors = (t for t in (*inputs, *arguments) if isinstance(t, Tensor) and t.ndim >= 4)
    form = Form(
        states,
        rank,
        _group(states),
        _group(rank),
        record=LANES.value * ((4 + CHUNKS.value if backward else 3) + 4 * is_scaled),
        softplus=jobs.softplus,
        walked=is_walked,
        whole=not is_walked and length % STEPS.value == 0,
        far=max(*map(_reach, tensors), length * (rank + 2 * states)) >= 2**31,
    )
    size = SEGMENT.value + _padded(states, form.group) * form.record
    size += _padded(rank, form.rank_group) * RANK_RECORD.value
    scratch = inputs.A.new_empty(jobs.programs, size, dtype=torch.float32)
    sizes = (
        batch * jobs.spans,
        jobs.first_k,
        jobs.directions,
        jobs.spans,
        jobs.span // SEGMENT.value,
    )
    arguments = inputs, loose(order), scratch, *sizes, length, width, channels, *arguments
    constants: dict[str, Any] = {"form": Form(*map(tl.constexpr, form)), **flags}
    launch(
        kernel, jobs.programs, *arguments, warps=1, registers=255 if backward else 128, **constants
    )


class Worker(NamedTuple):
    """What a program keeps to."""

    k: tl.tensor
    first_channel: tl.tensor
    channels: tl.tensor
    length: tl.tensor
    positions: tl.tensor  # in scratch, a segment's
    records: tl.tensor
    ranks: tl.tensor  # their records


class Chunk(NamedTuple):
    b: tl.tensor
    k: tl.tensor
    at: tl.tensor  # the steps' positions
    live: tl.tensor  # the steps that exist
    d: tl.tensor
    real: tl.tensor  # the channels that exist
    readable: tl.tensor  # the steps that have a position: a walk repeats its last one


@triton.jit
def start(
    inputs: tl.tuple,
    scratch: tl.tuple,
    first_k: tl.tensor,
    directions: tl.tensor,
    length: tl.tensor,
    channels: tl.tensor,
    form: tl.tuple,
) -> tl.tuple:
    """Fills the records' constants. Returns the worker, its first job, and the stride of those."""
    channels = tl.cast(channels, tl.int32)
    blocks, own = tl.cdiv(channels, LANES), origin(scratch, (tl.program_id(0),))
    column, first_channel = tl.program_id(0) // blocks, tl.program_id(0) % blocks * LANES
    k = first_k + column % directions
    ranks = own + SEGMENT + (form.states + form.group - 1) // form.group * form.group * form.record
    w = Worker(k, first_channel, channels, length, own, own + SEGMENT, ranks)
    if inputs.dt_weight is not None:
        d = first_channel + tl.arange(0, LANES)
        for r in range(form.rank + form.rank % 2):  # the backward pass takes them in pairs
            places = origin(inputs.dt_weight, (k, d, r))
            weight = tl.load(places, (d < channels) & (r < form.rank), other=0.0).to(tl.float32)
            tl.store(ranks + r * RANK_RECORD + WEIGHT + tl.arange(0, LANES), weight)
    for first in range(0, form.states, form.group):
        tl.store(held(w, first, RATE, form), read_states(w, inputs.A, (k,), first, form) * LOG2E)
        if inputs.B_scale is not None:
            scale = read_states(w, inputs.B_scale, (k,), first, form)
            tl.store(held(w, first, form.record + B_SCALE, form), scale)
        if inputs.C_scale is not None:
            scale = read_states(w, inputs.C_scale, (k,), first, form)
            tl.store(held(w, first, form.record + C_SCALE, form), scale)
    return w, column // directions, tl.num_programs(0) // blocks // directions


@triton.jit
def held(w: tl.tuple, first: tl.tensor, row: tl.tensor, form: tl.tuple) -> tl.tensor:
    """The addresses of one row in a group of records, (LANES, states)."""
    records = (first + tl.arange(0, form.group)) * form.record + row
    return w.records + records[None, :] + tl.arange(0, LANES)[:, None]


@triton.jit
def by_state(
    w: tl.tuple, tensor: tl.tuple, leading: tl.tuple, first: tl.tensor, form: tl.tuple
) -> tl.tuple:
    """The addresses and mask of a group of states in a (..., D, N) tensor."""
    d, n = w.first_channel + tl.arange(0, LANES), first + tl.arange(0, form.group)
    return address(tensor, leading, d, n), (d < w.channels)[:, None] & (n < form.states)[None, :]


@triton.jit
def read_states(
    w: tl.tuple, tensor: tl.tuple, leading: tl.tuple, first: tl.tensor, form: tl.tuple
) -> tl.tensor:
    if tensor is None:
        values = tl.zeros((LANES, form.group), tl.float32)
    else:
        places, mask = by_state(w, tensor, leading, first, form)
        values = tl.load(places, mask, other=0.0).to(tl.float32)
    return values


@triton.jit
def kept(w: tl.tuple, tensor: tl.tuple, b: tl.tensor, index: tl.tensor, n: tl.tensor) -> tl.tensor:
    """The addresses of rows n in the saved states or the summaries, (LANES, rows)."""
    rows = origin(tensor, (b, w.k, index)) + w.first_channel + n.to(tl.int64) * tensor[4]
    return rows[None, :] + tl.arange(0, LANES)[:, None]


@triton.jit
def enter(
    w: tl.tuple,
    outermost: tl.tuple,
    summaries: tl.tuple,
    b: tl.tensor,
    edge: tl.tensor,
    own: tl.tensor,
    form: tl.tuple,
) -> None:
    """Takes the sequence's first state, or its last one's gradient, from the span at that edge to
    this job's own."""
    tl.debug_barrier()
    for first in range(0, form.states, form.group):
        h = read_states(w, outermost, (b, w.k), first, form)
        n, s = (
            tl.minimum(first + tl.arange(0, form.group), form.states - 1),
            tl.cast(edge, tl.int32),
        )
        rate = tl.load(held(w, first, RATE, form))
        while s != own:
            elapsed = tl.load(kept(w, summaries, b, s, tl.arange(0, 1) + form.states))
            h = tl.exp2(rate * elapsed) * h + tl.load(kept(w, summaries, b, s, n))
            s += tl.where(s < own, 1, -1)
        tl.store(held(w, first, STATE, form), h)
    tl.debug_barrier()


@triton.jit
def stage_positions(
    w: tl.tuple, order: tl.tuple, width: tl.tensor, b: tl.tensor, segment: tl.tensor, form: tl.tuple
) -> None:
    if form.walked:
        steps = tl.minimum(segment * SEGMENT + tl.arange(0, SEGMENT), w.length - 1)
        if order is not None:
            found = tl.load(origin(tight(order), (b, w.k, steps))).to(tl.uint32)
            found = tl.minimum(found, (w.length - 1).to(tl.uint32))  # whatever `order` now holds
        else:
            found = tl.where(w.k >= 2, w.length - 1 - steps, steps)
            if w.k % 2 == 1:
                height = w.length // width
                found = found % height * width + found // height
        tl.debug_barrier()
        tl.store(w.positions + tl.arange(0, SEGMENT), found.to(tl.float32, bitcast=True))
        tl.debug_barrier()


@triton.jit
def afresh(w: tl.tuple, c: tl.tensor) -> tl.tuple:
    """The same worker, whose scratch addresses are then made where they are used."""
    return Worker(
        w.k,
        w.first_channel,
        w.channels,
        w.length,
        fresh(w.positions, c, LANES),
        fresh(w.records, c, LANES),
        fresh(w.ranks, c, LANES),
    )


@triton.jit
def chunks_in(w: tl.tuple, segment: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.cdiv(w.length, STEPS) - segment * CHUNKS, CHUNKS)


@triton.jit
def chunk_at(w: tl.tuple, b: tl.tensor, c: tl.tensor, form: tl.tuple) -> tl.tuple:
    at = c * STEPS + tl.arange(0, STEPS)
    live = tl.full((STEPS,), True, tl.int1) if form.whole else at < w.length
    readable = live
    if form.walked:
        at = tl.load(w.positions + (c & CHUNKS - 1) * STEPS + tl.arange(0, STEPS))
        at, readable = at.to(tl.int32, bitcast=True), tl.full((STEPS,), True, tl.int1)
    d = fresh(w.first_channel, c, LANES) + tl.arange(0, LANES)
    return Chunk(b, w.k, at.to(tl.int64) if form.far else at, live, d, d < w.channels, readable)


@triton.jit
def present(chunk: tl.tuple) -> tl.tensor:
    return chunk.live[:, None] & chunk.real[None, :]


@triton.jit
def places_in(chunk: tl.tuple, tensor: tl.tuple, columns: tl.tensor) -> tl.tensor:
    """The addresses of a (batch, K, L, columns) tensor's tile, with offsets as wide as `at`."""
    offsets = chunk.at[:, None] * tensor[3] + columns.to(chunk.at.dtype)[None, :] * tensor[4]
    return origin(tensor, (chunk.b, chunk.k)) + offsets


@triton.jit
def read_columns(
    chunk: tl.tuple, tensor: tl.tuple, columns: tl.tensor, exist: tl.tensor
) -> tl.tensor:
    mask = chunk.readable[:, None] & exist[None, :]
    return tl.load(places_in(chunk, tensor, columns), mask, other=0.0).to(tl.float32)


@triton.jit
def read_channels(chunk: tl.tuple, tensor: tl.tuple) -> tl.tensor:
    return read_columns(chunk, tensor, chunk.d, chunk.real)


@triton.jit
def write_channels(chunk: tl.tuple, tensor: tl.tuple, values: tl.tensor) -> None:
    tl.store(places_in(chunk, tensor, chunk.d), values, present(chunk))


@triton.jit
def deliver(
    chunk: tl.tuple, even: tl.tuple, odd: tl.tuple, values: tl.tensor, SUMMED: tl.constexpr
) -> None:
    """Writes y or du, or adds it to this direction's map."""
    if SUMMED:
        own = even[0]
        if chunk.k % 2 == 1:
            own = odd[0]
        places = places_in(chunk, (own, even[1], 0, even[3], 1), chunk.d)
        tl.atomic_add(places, values, present(chunk), sem="relaxed")
    else:
        write_channels(chunk, even, values)


@triton.jit
def read_row(w: tl.tuple, tensor: tl.tuple, d: tl.tensor) -> tl.tensor:
    """Of a (K, D) tensor, and zeros for None."""
    if tensor is None:
        values = tl.zeros((LANES,), tl.float32)
    else:
        places = origin(tensor, (w.k,)) + d.to(tl.int64) * tensor[2]
        values = tl.load(places, d < w.channels, other=0.0).to(tl.float32)
    return values


@triton.jit
def staged(records: tl.tensor, n: tl.tensor, RECORD: tl.constexpr) -> tl.tensor:
    """The addresses of the first STEPS floats in some records, (STEPS, records)."""
    return records + (n * RECORD)[None, :] + tl.arange(0, STEPS)[:, None]


@triton.jit
def _stage_columns(
    chunk: tl.tuple,
    tensor: tl.tuple,
    records: tl.tensor,
    RECORD: tl.constexpr,
    COUNT: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    for first in range(0, COUNT, GROUP):
        n = first + tl.arange(0, GROUP)
        tl.store(staged(records, n, RECORD), read_columns(chunk, tensor, n, n < COUNT))


@triton.jit
def stage(
    w: tl.tuple, chunk: tl.tuple, inputs: tl.tuple, B: tl.tuple, C: tl.tuple, form: tl.tuple
) -> None:
    """Copies the chunk's r, B and C to the records."""
    tl.debug_barrier()
    if inputs.dt_weight is not None:
        _stage_columns(chunk, inputs.delta, w.ranks, RANK_RECORD, form.rank, form.rank_group)
    _stage_columns(chunk, B, w.records, form.record, form.states, form.group)
    if C is not None:
        _stage_columns(chunk, C, w.records + STEPS, form.record, form.states, form.group)
    tl.debug_barrier()


@triton.jit
def raw_delta(w: tl.tuple, chunk: tl.tuple, inputs: tl.tuple, form: tl.tuple) -> tl.tensor:
    """Δ before its softplus. `tl.dot` would take more instructions, to split and move operands."""
    bias = read_row(w, inputs.dt_bias, chunk.d)
    if inputs.dt_weight is None:
        rows = [row + bias for row in rows_of(read_channels(chunk, inputs.delta))]
    else:
        rows = repeated(bias)
        r = 0
        while r < fresh(tl.cast(form.rank, tl.int32), chunk.b, 1):  # unrolled, it would spill
            record = w.ranks + r * RANK_RECORD
            weight = tl.load(record + WEIGHT + tl.arange(0, LANES))
            rows = multiply_add(shared_rows(record), repeated(weight), rows)
            r += 1
    return tile_of(rows)


@triton.jit
def make_delta(chunk: tl.tuple, raw: tl.tensor, form: tl.tuple) -> tl.tuple:
    """Past the end Δ is 0, which leaves the state as it is."""
    delta = softplus(raw) if form.softplus else raw
    return rows_of(tl.where(chunk.live[:, None], delta, 0.0))


@triton.jit
def gated(chunk: tl.tuple, z: tl.tuple, values: tl.tensor) -> tl.tensor:
    if z is not None:
        gate = read_channels(chunk, z)
        values *= gate * sigmoid(gate)
    return values


@triton.jit
def read_gradient(chunk: tl.tuple, dy: tl.tuple, z: tl.tuple) -> tl.tensor:
    """That of y before its gate, with zeros for what does not exist."""
    incoming = tl.load(places_in(chunk, dy, chunk.d), present(chunk), other=0.0)
    return gated(chunk, z, incoming.to(tl.float32))


@triton.jit
def scaled(rows: tl.tuple, scale: tl.tuple, place: tl.tensor) -> tl.tuple:
    """Times the row at that place in a record, if the inputs have that scale."""
    if scale is not None:
        factor = tl.load(place)
        rows = [row * factor for row in rows]
    return rows


@triton.jit
def advance(h: tl.tensor, rate: tl.tensor, deltas: tl.tuple, xs: tl.tuple, B: tl.tuple) -> tl.tuple:
    """One state through a chunk: its value before each step and after the last, and the decays."""
    history, decays = (h,), ()
    for t in tl.static_range(STEPS):
        decays += (tl.exp2(deltas[t] * rate),)  # type: ignore[assignment]
        history += (tl.fma(decays[t], history[t], B[t] * xs[t]),)  # type: ignore[assignment]
    return history, decays


@triton.jit
def leave(w: tl.tuple, tensor: tl.tuple, b: tl.tensor, form: tl.tuple) -> None:
    """Writes the sequence's last state, or its first one's gradient."""
    tl.debug_barrier()
    for first in range(0, form.states, form.group):
        places, mask = by_state(w, tensor, (b, w.k), first, form)
        tl.store(places, tl.load(held(w, first, STATE, form)), mask)
