"""How a scan is divided on a GPU, for Triton and CUDA alike.

A program is one warp, and a thread is one channel. It keeps to one direction and one block of
channels, and takes its share of the jobs, each a span of one batch item. Where whole sequences
would not fill the GPU, time is cut into several spans: a first kernel sums up what each adds to
the state, and each job of the second starts by folding the summaries before it.

The forward pass saves the state once per segment. The backward pass goes through the segments from
the last: forward once, keeping the state at each chunk of steps, and then back chunk by chunk. Its
summaries are of what each span adds to the state's gradient.

Results repeat bit for bit, as two addends commute exactly. No launch adds more than two values to
one place: two directions share a map, and two blocks of channels share a part of dB, dC and dr.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from scanfuse.backends.gpu.products import GpuProducts, cdiv
from scanfuse.backends.signatures import ScanTensors, Walk

LANES = 32  # channels in a block
SEGMENT = 128  # steps between saved states
FORWARD_WARPS, BACKWARD_WARPS = 16, 8  # that a multiprocessor holds, by the kernels' registers
ENOUGH_WARPS = 3.5  # about one per scheduler, where a second sweep costs more than it gains
H100_PROCESSORS = 132
LONGEST = 2**31 - 2**16  # steps, which the kernels count in 32 bits


class Jobs(NamedTuple):
    """One launch. Each direction and block has `groups` programs, which take the jobs in turn."""

    inputs: ScanTensors
    walk: Walk
    softplus: bool
    first_k: int
    directions: int
    spans: int
    span: int  # steps, in whole segments
    groups: int
    programs: int


class Maps(NamedTuple):
    """Where y or du goes. If `summed` they are zeroed float32 maps, which the directions add to."""

    even: Tensor  # (batch, 1 or K, L, D)
    odd: Tensor  # for the odd directions: the same tensor, or one with the same strides
    summed: bool


class Gradients(NamedTuple):
    """What the backward kernel fills besides du. The last two are float32 parts of sums."""

    delta: Tensor | None  # unless it has a low rank
    z: Tensor | None
    initial: Tensor | None
    by_step: Tensor  # (pairs of blocks, batch, K, L, R + N + N), zeroed: dr, dB, dC
    by_channel: Tensor  # (groups, 1, K, D, R + 1 + 1 + N or 3·N): dweight, dbias, dD, dA, scales


@functools.cache
def _processors(device: torch.device) -> int:
    if device.type != "cuda":
        return H100_PROCESSORS
    return torch.cuda.get_device_properties(device).multi_processor_count


class Plan:
    """One pass: its division into jobs, and the float32 buffers that its launches add to."""

    def __init__(
        self, inputs: ScanTensors, walk: Walk, softplus: bool, result: Tensor, warps: int
    ) -> None:
        self.scan, self.result = (inputs, walk, softplus), result
        self.batch, _, self.length, channels = inputs.u.shape
        if self.length > LONGEST:
            raise ValueError(f"a scan on a GPU takes at most {LONGEST} steps, got {self.length}")
        self.directions, _, self.states = inputs.A.shape
        self.blocks = cdiv(channels, LANES)
        self.summed = result.shape[1] < self.directions
        self.together = min(4, self.directions) if self.summed else self.directions

        processors, columns = _processors(result.device), self.together * self.blocks
        places, segments = max(1, processors * warps // columns), cdiv(self.length, SEGMENT)
        spans = 1
        if self.batch * columns < ENOUGH_WARPS * processors:
            # A job folds the summaries one by one, which outweighs its own steps past the root.
            spans = min(places // self.batch, 8 * math.isqrt(segments))
            # Nor is a single segment worth a job's start, once there are twice enough warps.
            plenty = math.ceil(2 * ENOUGH_WARPS * processors / (self.batch * columns))
            spans = max(1, min(spans, max(segments // 2, plenty)))
        self.span = cdiv(segments, spans) * SEGMENT
        self.spans = cdiv(self.length, self.span)
        self.groups = cdiv(self.batch * self.spans, cdiv(self.batch * self.spans, places))
        count = self.spans if self.spans > 1 else 0
        self.summaries = self.new(*self.states_shape(count, self.states + 1))

    def new(self, *shape: int) -> Tensor:
        return self.result.new_empty(shape, dtype=torch.float32)

    def states_shape(self, count: int, rows: int) -> tuple[int, ...]:
        return self.batch, self.directions, count, rows, self.blocks * LANES

    def by_segment(self, saved: Tensor) -> Tensor:
        return saved.view(self.states_shape((self.length - 1) // SEGMENT, self.states))

    def jobs(self, first: int, count: int) -> Jobs:
        programs = self.groups * count * self.blocks
        return Jobs(*self.scan, first, count, self.spans, self.span, self.groups, programs)

    def rounds(self) -> Iterator[Jobs]:
        """Maps that are no longer zero take one more direction each at a time."""
        yield self.jobs(0, self.together)
        for k in range(self.together, self.directions, 2):
            yield self.jobs(k, min(2, self.directions - k))

    def prepare(self, kernels: "GpuScan", dy: Tensor | None, more: int) -> tuple[Maps, Tensor]:
        """Launches the summaries. Gives the maps for the result, and `more` zeros."""
        result, size = self.result, self.result.numel()
        direct = self.summed and result.dtype == torch.float32 and result.is_contiguous()
        own = (1 + (self.directions > 2) - direct) * size if self.summed else 0
        zeros = self.new(own + more)
        vectors = result.view(-1) if direct else zeros[:0], zeros
        if self.spans > 1:
            kernels.scan_summarise(self.jobs(0, self.directions), dy, self.summaries, *vectors)
        elif self.summed or more:
            kernels.scan_clear(*vectors)
        maps = [result] if direct or not self.summed else []
        maps += zeros[:own].view(own // size, *result.shape).unbind()
        return Maps(maps[0], maps[-1], self.summed), zeros[own:]

    def merge(self, maps: Maps) -> None:
        if maps.even is not maps.odd:
            torch.add(maps.even, maps.odd, out=self.result)
        elif maps.even is not self.result:
            self.result.copy_(maps.even)


def _columns(widths: Sequence[int], targets: Sequence[Tensor | None]) -> list[tuple[int, Tensor]]:
    """Each target that there is, with four axes, and its first column."""
    found = [(sum(widths[:i]), t) for i, t in enumerate(targets) if t is not None]
    return [(first, t if t.ndim == 4 else t.view(1, *t.shape[:2], -1)) for first, t in found]


class GpuScan(GpuProducts):
    """`summaries` is (batch, K, spans, N + 1, padded D), whose last row is each span's ΣΔ, and
    `saved` is (batch, K, segments after the first, N, padded D). Both are contiguous."""

    def scan_clear(self, first: Tensor, second: Tensor, /) -> None:
        """Zeroes two contiguous float32 vectors, of which one may be empty."""

    def scan_summarise(
        self, jobs: Jobs, dy: Tensor | None, summaries: Tensor, first: Tensor, second: Tensor, /
    ) -> None:
        """Fills the summaries, of the gradient if given dy, and does `scan_clear`'s work too."""

    def scan_sweep(
        self, jobs: Jobs, summaries: Tensor, y: Maps, last: Tensor | None, saved: Tensor | None, /
    ) -> None:
        """Runs the jobs forward."""

    def scan_reverse(
        self,
        jobs: Jobs,
        summaries: Tensor,
        saved: Tensor,
        dy: Tensor,
        dlast: Tensor | None,
        du: Maps,
        gradients: Gradients,
        /,
    ) -> None:
        """Runs the jobs backward."""

    def scan_add_up(self, parts: Tensor, targets: Sequence[tuple[int, Tensor]], /) -> None:
        """Sums over the first of five axes. Each target takes the columns from its number on."""

    def scan_dtype(self, wanted: torch.dtype) -> torch.dtype:
        return wanted

    def scan_saved_size(self, batch: int, K: int, L: int, D: int, N: int, summed: bool) -> int:
        return batch * K * ((L - 1) // SEGMENT) * N * cdiv(D, LANES) * LANES

    def scan_forward(
        self,
        inputs: ScanTensors,
        walk: Walk,
        softplus: bool,
        y: Tensor,
        last: Tensor | None,
        saved: Tensor | None,
    ) -> None:
        plan = Plan(inputs, walk, softplus, y, FORWARD_WARPS)
        maps, _ = plan.prepare(self, None, 0)
        saved = None if saved is None else plan.by_segment(saved)
        for jobs in plan.rounds():
            self.scan_sweep(jobs, plan.summaries, maps, last, saved)
        plan.merge(maps)

    def scan_backward(
        self,
        inputs: ScanTensors,
        walk: Walk,
        softplus: bool,
        saved: Tensor,
        dy: Tensor,
        dlast: Tensor | None,
        grads: ScanTensors,
    ) -> None:
        plan = Plan(inputs, walk, softplus, grads.u, BACKWARD_WARPS)
        K, D, N = inputs.A.shape
        R = 0 if inputs.dt_weight is None else inputs.dt_weight.shape[2]
        scaled = inputs.B_scale is not None or inputs.C_scale is not None
        shape = cdiv(plan.blocks, 2), plan.batch, K, plan.length, R + 2 * N
        du, by_step = plan.prepare(self, dy, math.prod(shape))
        by_channel = plan.new(plan.groups, 1, K, D, R + 2 + (3 if scaled else 1) * N)
        ddelta, dr = (None, grads.delta) if R else (grads.delta, None)
        results = Gradients(ddelta, grads.z, grads.initial, by_step.view(shape), by_channel)
        for jobs in plan.rounds():
            self.scan_reverse(jobs, plan.summaries, plan.by_segment(saved), dy, dlast, du, results)
        plan.merge(du)
        if targets := _columns([R, N], [dr, grads.B, grads.C]):
            self.scan_add_up(results.by_step, targets)
        parameters = grads.dt_weight, grads.dt_bias, grads.D, grads.A, grads.B_scale, grads.C_scale
        self.scan_add_up(by_channel, _columns([R, 1, 1, N, N], parameters))
