"""The modulator's two gates, which the pointwise kernel then applies.

One pass over the map finds each pixel's mean and maximum, and parts of each channel's: a program
holds all the channels of a few pixels at a time. In a second launch one program per batch item
makes the channel gate, while the others convolve the pixels' planes.

Values that tie for a maximum share its gradient, as in PyTorch. So the backward pass counts each
channel's ties first, and ends with one pass that adds to x's gradient and sums the taps'.

Maps are (batch, H·W, C) here. Planes and parts are contiguous, and reach a kernel bare.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from .core.maps import SIDES
from .core.sums import PROGRAMS, add_up
from .core.tiles import bare, fixed, launch, origin, power_of_2, read, read_matrix, sigmoid, write

TILE = 4096  # values that a program's 8 warps hold
SPAN, STACK = tl.constexpr(256), tl.constexpr(4)  # one convolves 256 columns of 4 pixels
SIDE, REACH = tl.constexpr(7), tl.constexpr(3)
LOWEST = tl.constexpr(-float("inf"))


class _Plan:
    def __init__(self, x: Tensor, weights: Any) -> None:
        self.batch, self.height, self.width, self.channels = x.shape
        self.block_c, self.narrow = power_of_2(self.channels), len(weights.squeeze)
        self.lines = max(1, TILE // max(16, self.block_c))  # rows of a tile
        blocks = triton.cdiv(self.height * self.width, self.lines)
        self.jobs = max(1, min(blocks // 2, PROGRAMS // self.batch))  # for each batch item

    def launch(self, kernel: Any, programs: int, *tensors: Any, **constants: int) -> None:
        sizes = self.height, self.width, self.jobs, self.channels, self.block_c
        usual = {"LINES": self.lines, "warps": min(16, max(8, self.block_c // 512))}
        launch(kernel, self.batch * programs, *tensors, *sizes, **usual | constants)

    def excitation(self) -> dict[str, int]:
        return {"NARROW": self.narrow, "BLOCK_N": min(self.lines, power_of_2(self.narrow))}


@triton.jit
def _own(jobs: tl.tensor, LINES: tl.constexpr) -> tl.tuple:
    """This program's batch item, and its first pixel."""
    return (tl.program_id(0) // jobs).to(tl.int64), tl.program_id(0) % jobs * LINES


@triton.jit(do_not_specialize=SIDES)
def _pool_kernel(
    parts: tl.tuple,
    planes: tl.tuple,
    x: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """A NaN reaches both gates through the means."""
    b, first = _own(jobs, LINES)
    count, c = height * width, tl.arange(0, BLOCK_C)
    sums = tl.zeros((LINES, BLOCK_C), tl.float32)
    maxima = tl.full((LINES, BLOCK_C), LOWEST, tl.float32)
    while first < count:
        p = first + tl.arange(0, LINES)
        real = (p < count)[:, None] & (c < C)[None, :]
        values = read(x, (b,), p, c, real)
        ranked = tl.where(real, values, LOWEST)
        tl.store(planes[0] + 2 * b * count + p, tl.sum(values, 1) / C, p < count)
        tl.store(planes[0] + (2 * b + 1) * count + p, tl.max(ranked, 1), p < count)
        sums, maxima = sums + values, tl.maximum(maxima, ranked)
        first += jobs * LINES
    part = parts[0] + tl.program_id(0).to(tl.int64) * (2 * C) + c
    tl.store(part, tl.sum(sums, 0), c < C)
    tl.store(part + C, tl.max(maxima, 0), c < C)


@triton.jit
def _read_parts(
    parts: tl.tensor,
    job: tl.tensor,
    jobs: tl.tensor,
    c: tl.tensor,
    other: tl.constexpr,
    PITCH: tl.constexpr,
    C: tl.constexpr,
) -> tl.tensor:
    real = (job < jobs)[:, None] & (c < C)[None, :]
    return tl.load(parts + job[:, None] * PITCH + c[None, :], real, other=other)


@triton.jit
def _hidden(squeeze: tl.tensor, pool: tl.tensor) -> tl.tensor:
    """(narrow, 1), before the ReLU."""
    return tl.sum(squeeze * pool, 1, keep_dims=True)


@triton.jit
def _relu(values: tl.tensor) -> tl.tensor:
    return tl.where(values <= 0, 0.0, values)


@triton.jit
def _convolve(
    planes: tl.tensor,
    spatial: tl.tuple,
    y: tl.tensor,
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
) -> tl.tuple:
    """The logits of STACK rows from y down, which share most of what they read."""
    totals = ()
    for _ in tl.static_range(STACK):
        totals += (tl.zeros(x.shape, tl.float32),)  # type: ignore[assignment]
    for line in range(2 * SIDE):
        plane = line // SIDE
        j = line - plane * SIDE
        column, seen = x + (j - REACH), ()
        top = planes + (plane * height + y - REACH).to(tl.int64) * width + column
        last = tl.where((column >= 0) & (column < width), height, 0)
        for i in tl.static_range(STACK + SIDE - 1):
            real = (y + (i - REACH)).to(tl.uint32) < last  # unsigned, to test both ends at once
            seen += (tl.load(top + i * width, real, other=0.0),)  # type: ignore[assignment]
        for i in tl.static_range(SIDE):
            tap, before = tl.load(origin(spatial, (plane, i, j))).to(tl.float32), totals
            totals = ()
            for row in tl.static_range(STACK):
                totals += (before[row] + tap * seen[row + i],)  # type: ignore[assignment]
    return totals


@triton.jit(do_not_specialize=(*SIDES, "batch"))
def _gates_kernel(
    by_channel: tl.tuple,
    by_pixel: tl.tuple,
    pools: tl.tuple,
    parts: tl.tuple,
    planes: tl.tuple,
    squeeze: tl.tuple,
    excite: tl.tuple,
    spatial: tl.tuple,
    batch: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    LINES: tl.constexpr,
    NARROW: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    count, program = height * width, tl.program_id(0)
    if program < batch:
        b, c = program.to(tl.int64), tl.arange(0, BLOCK_C)
        mean, most = tl.zeros((BLOCK_C,), tl.float32), tl.full((BLOCK_C,), LOWEST, tl.float32)
        own, first = parts[0] + b * jobs * (2 * C), 0
        while first < jobs:
            job = first + tl.arange(0, LINES)
            sums = _read_parts(own, job, jobs, c, 0.0, 2 * C, C)
            maxima = _read_parts(own + C, job, jobs, c, LOWEST, 2 * C, C)
            mean, most = mean + tl.sum(sums, 0), tl.maximum(most, tl.max(maxima, 0))
            first += LINES
        mean, most = mean / count.to(tl.float32), tl.where(c < C, most, 0.0)
        tl.store(pools[0] + b * (2 * C) + c, mean, c < C)
        tl.store(pools[0] + b * (2 * C) + C + c, most, c < C)
        logits = tl.zeros((BLOCK_C,), tl.float32)
        for start in range(0, NARROW, BLOCK_N):
            n = start + tl.arange(0, BLOCK_N)
            down = read_matrix(squeeze, (), n, NARROW, c, C)
            joined = _relu(_hidden(down, mean[None, :])) + _relu(_hidden(down, most[None, :]))
            logits += tl.sum(read_matrix(excite, (), n, NARROW, c, C) * joined, 0)
        tl.store(by_channel[0] + b * C + c, sigmoid(logits), c < C)
    else:
        spans = tl.cdiv(tl.cdiv(height, STACK) * width, SPAN)
        item = ((program - batch) // spans).to(tl.int64) * count
        stack = (program - batch) % spans * SPAN + tl.arange(0, SPAN)
        y, x = stack // width * STACK, stack % width
        stacked = _convolve(planes[0] + 2 * item, spatial, y, x, height, width)
        for row in tl.static_range(STACK):
            gates = by_pixel[0] + item + (y + row).to(tl.int64) * width + x
            tl.store(gates, sigmoid(stacked[row]), y + row < height)


def modulator_gates(gates: Any, x: Tensor, weights: Any) -> None:
    plan, x, new = _Plan(x, weights), x.flatten(1, 2), gates.pools.new_empty
    parts, planes = new(plan.batch, plan.jobs, 2, plan.channels), new(plan.batch, 2, x.shape[1])
    plan.launch(_pool_kernel, plan.jobs, *bare(parts, planes), x)
    tensors = (
        *bare(*gates, parts, planes),
        weights.squeeze,
        weights.excite.T,
        fixed(weights.spatial),
    )
    programs = 1 + triton.cdiv(triton.cdiv(plan.height, STACK.value) * plan.width, SPAN.value)
    plan.launch(_gates_kernel, programs, *tensors, plan.batch, **plan.excitation())


@triton.jit
def _read_pair(pairs: tl.tuple, b: tl.tensor, c: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Of a bare (batch, 2, C), each shaped (1, channels)."""
    pointers, real = pairs[0] + b * (2 * C) + c[None, :], (c < C)[None, :]
    first, second = tl.load(pointers, real, other=0.0), tl.load(pointers + C, real, other=0.0)
    return first.to(tl.float32), second.to(tl.float32)


@triton.jit
def _before_sigmoid(gates: tl.tuple, dgates: tl.tuple, i: tl.tensor, real: tl.tensor) -> tl.tensor:
    gate = tl.load(gates[0] + i, real, other=0.0).to(tl.float32)
    return tl.load(dgates[0] + i, real, other=0.0) * gate * (1 - gate)


@triton.jit(do_not_specialize=SIDES)
def _ties_kernel(
    ties: tl.tuple,
    dlogits: tl.tuple,
    by_pixel: tl.tuple,
    dby_pixel: tl.tuple,
    pools: tl.tuple,
    x: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """In passing, it takes the spatial gate's gradient through its sigmoid."""
    b, first = _own(jobs, LINES)
    count, c = height * width, tl.arange(0, BLOCK_C)
    most, found = _read_pair(pools, b, c, C)[1], tl.zeros((LINES, BLOCK_C), tl.float32)
    while first < count:
        p = first + tl.arange(0, LINES)
        real, i = (p < count)[:, None] & (c < C)[None, :], b * count + p
        found += tl.where(real & (read(x, (b,), p, c, real) == most), 1.0, 0.0)
        tl.store(dlogits[0] + i, _before_sigmoid(by_pixel, dby_pixel, i, p < count), p < count)
        first += jobs * LINES
    tl.store(ties[0] + tl.program_id(0).to(tl.int64) * C + c, tl.sum(found, 0), c < C)


@triton.jit(do_not_specialize=SIDES)
def _excitation_backward_kernel(
    shares: tl.tuple,
    dsqueeze: tl.tuple,
    dexcite: tl.tuple,
    ties: tl.tuple,
    by_channel: tl.tuple,
    dby_channel: tl.tuple,
    pools: tl.tuple,
    squeeze: tl.tuple,
    excite: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    LINES: tl.constexpr,
    NARROW: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """`shares` is what each pixel gets of the mean's gradient, and each tie of the maximum's."""
    b, c = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_C)
    tied, first = tl.zeros((BLOCK_C,), tl.float32), 0
    while first < jobs:
        job = first + tl.arange(0, LINES)
        tied += tl.sum(_read_parts(ties[0] + b * jobs * C, job, jobs, c, 0.0, C, C), 0)
        first += LINES
    mean, most = _read_pair(pools, b, c, C)
    dlogits = _before_sigmoid(by_channel, dby_channel, b * C + c, c < C)[None, :]
    dmean, dmost = tl.zeros((BLOCK_C,), tl.float32), tl.zeros((BLOCK_C,), tl.float32)
    for start in range(0, NARROW, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        down = read_matrix(squeeze, (), n, NARROW, c, C)
        real = (n < NARROW)[:, None] & (c < C)[None, :]
        of_mean, of_most = _hidden(down, mean), _hidden(down, most)
        write(dexcite, (b,), n, c, real, (_relu(of_mean) + _relu(of_most)) * dlogits)
        djoined = _hidden(read_matrix(excite, (), n, NARROW, c, C), dlogits)
        to_mean = tl.where(of_mean <= 0, 0.0, djoined)
        to_most = tl.where(of_most <= 0, 0.0, djoined)
        write(dsqueeze, (b,), n, c, real, to_mean * mean + to_most * most)
        dmean, dmost = dmean + tl.sum(to_mean * down, 0), dmost + tl.sum(to_most * down, 0)
    tl.store(shares[0] + b * (2 * C) + c, dmean / (height * width).to(tl.float32), c < C)
    tl.store(shares[0] + b * (2 * C) + C + c, dmost / tl.maximum(tied, 1.0), c < C)


@triton.jit(do_not_specialize=SIDES)
def _pools_backward_kernel(
    dtaps: tl.tuple,
    dlogits: tl.tuple,
    shares: tl.tuple,
    pools: tl.tuple,
    dx: tl.tuple,
    before: tl.tuple,
    x: tl.tuple,
    spatial: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    C: tl.constexpr,
    BLOCK_C: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    """One (pixels, taps) tile of the logits' gradient gives both planes', and the taps'."""
    b, first = _own(jobs, LINES)
    count, c, t = height * width, tl.arange(0, BLOCK_C), tl.arange(0, 64)
    is_tap, up, left = t < SIDE * SIDE, t // SIDE - REACH, t % SIDE - REACH
    taps = origin(spatial, (0, t // SIDE, t % SIDE))
    mean_taps = tl.load(taps, is_tap, other=0.0).to(tl.float32)[None, :]
    most_taps = tl.load(taps + spatial[1], is_tap, other=0.0).to(tl.float32)[None, :]
    to_each, to_tie = _read_pair(shares, b, c, C)
    channel_most = _read_pair(pools, b, c, C)[1]
    dmean_taps, dmost_taps = tl.zeros((LINES, 64), tl.float32), tl.zeros((LINES, 64), tl.float32)
    while first < count:
        p = first + tl.arange(0, LINES)
        y, across = (p // width)[:, None] - up[None, :], (p % width)[:, None] - left[None, :]
        seen = (p < count)[:, None] & is_tap[None, :]
        seen &= (y.to(tl.uint32) < height) & (across.to(tl.uint32) < width)  # both ends at once
        offsets = p[:, None] - (up * width + left)[None, :]
        window = tl.load(dlogits[0] + b * count + offsets, seen, other=0.0)
        real = (p < count)[:, None] & (c < C)[None, :]
        values, total = read(x, (b,), p, c, real), read(before, (b,), p, c, real)
        most = tl.max(tl.where((c < C)[None, :], values, LOWEST), 1, keep_dims=True)
        is_most = (values == most) & (c < C)[None, :]
        tied = tl.sum(tl.where(is_most, 1.0, 0.0), 1, keep_dims=True)
        dmean_taps += window * (tl.sum(values, 1, keep_dims=True) / C)
        dmost_taps += window * most
        total += to_each + tl.sum(window * mean_taps, 1, keep_dims=True) / C
        total += tl.where(is_most, tl.sum(window * most_taps, 1, keep_dims=True) / tied, 0.0)
        total += tl.where(values == channel_most, to_tie, 0.0)
        write(dx, (b,), p, c, real, total)
        first += jobs * LINES
    part = dtaps[0] + tl.program_id(0).to(tl.int64) * (2 * SIDE * SIDE) + t
    tl.store(part, tl.sum(dmean_taps, 0), is_tap)
    tl.store(part + SIDE * SIDE, tl.sum(dmost_taps, 0), is_tap)


def modulator_gates_backward(
    dx: Tensor, grads: Any, x: Tensor, weights: Any, gates: Any, dgates: Any
) -> None:
    plan, new = _Plan(x, weights), dgates.pools.new_empty
    batch, jobs, x = plan.batch, plan.jobs, x.flatten(1, 2)
    by_channel, by_pixel, pools = (gate.contiguous() for gate in gates)
    ties, dlogits, shares = new(batch, jobs, plan.channels), new(by_pixel.shape), new(pools.shape)
    plan.launch(_ties_kernel, jobs, *bare(ties, dlogits, by_pixel, dgates.by_pixel, pools), x)

    dsqueeze, dexcite = new(batch, *grads.squeeze.shape), new(batch, *grads.excite.shape)
    outputs = *bare(shares), dsqueeze, dexcite.mT
    inputs = *bare(ties, by_channel, dgates.by_channel, pools), weights.squeeze, weights.excite.T
    plan.launch(_excitation_backward_kernel, 1, *outputs, *inputs, **plan.excitation())

    dtaps = new(batch * jobs, *grads.spatial.shape)
    tensors = *bare(dtaps, dlogits, shares, pools), (dx := dx.view(x.shape)), dx, x, weights.spatial
    plan.launch(
        _pools_backward_kernel, jobs, *tensors, LINES=max(1, min(plan.lines // 4, 32)), warps=4
    )
    add_up(*zip(grads, (dsqueeze, dexcite, dtaps), strict=True))
