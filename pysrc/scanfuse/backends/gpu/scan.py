"""How a scan is divided on a GPU, for Triton and CUDA alike.

A job is a block of channels over a span of one sequence. Where the sequences alone would not fill
the GPU, time is cut into several spans: one sweep sums up each from a zero state, a short kernel
carries the states from span to span, and a second sweep starts each from its true state.

The backward pass first sweeps forward, keeping the state every few steps and summing up what each
span gives to the gradient of its first state. Those are carried back in the same way, and the last
kernel recomputes and reverses those few steps at a time.

Directions that add to the same output run one launch after another, so nothing is atomic.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.backends.signatures import ScanTensors, Walk

WARPS = 2048  # about what a large GPU holds at once
SHORTEST_SPAN = 64


def cdiv(a: int, b: int) -> int:
    return (a + b - 1) // b


class Jobs(NamedTuple):
    """One launch. `programs` programs take the `total` jobs in turn."""

    inputs: ScanTensors  # with A and the scales padded
    walk: Walk
    softplus: bool
    summed: bool
    first_k: int
    directions: int
    spans: int
    span: int
    programs: int
    total: int


class Reverse(NamedTuple):
    """The last kernel's results. Each job fills its own part of the three sums."""

    du: Tensor
    ddelta: Tensor | None
    dz: Tensor | None
    by_step: Tensor  # (blocks, batch, directions, L, N + N + R): dB, dC, dr
    by_channel: Tensor  # (batch, directions, spans, D, 1 + 1 + R): dD, dbias, dweight; zeroed
    by_state: Tensor  # (batch, directions, spans, 1 or 3, padded D, padded N): dA, the scales'


class Plan:
    def __init__(
        self, launchers: Any, batch: int, K: int, L: int, D: int, N: int, summed: bool
    ) -> None:
        self.batch, self.directions, self.length, self.channels, self.states = batch, K, L, D, N
        self.block_d, self.block_n, self.warps = launchers.scan_tiling(N)
        self.steps = launchers.SCAN_STEPS
        self.blocks = cdiv(D, self.block_d)
        self.summed, self.together = summed, 1 if summed else K
        wanted = WARPS // self.warps // (batch * self.together * self.blocks)
        self.spans = torch.sym_max(1, torch.sym_min(wanted, L // SHORTEST_SPAN))
        self.span = cdiv(cdiv(L, self.spans), self.steps) * self.steps

    @classmethod
    def of(cls, launchers: Any, inputs: ScanTensors) -> "Plan":
        batch, shared, length, channels = inputs.u.shape
        directions, _, states = inputs.A.shape
        return cls(launchers, batch, directions, length, channels, states, shared < directions)

    def states_shape(self, directions: int, count: int) -> tuple[int, ...]:
        return self.batch, directions, count, self.blocks * self.block_d, self.block_n

    def pad(self, states: Any) -> Any:
        """(..., D, N) in whole contiguous blocks: one layout for the step loops, and no masks."""
        if states is None:
            return None
        padding = 0, self.block_n - self.states, 0, self.blocks * self.block_d - self.channels
        return (F.pad(states, padding) if any(padding) else states).float().contiguous()

    def crop(self, states: Tensor) -> Tensor:
        return states[..., : self.channels, : self.states]

    def padded(self, inputs: ScanTensors) -> ScanTensors:
        fields = {name: self.pad(getattr(inputs, name)) for name in ("A", "B_scale", "C_scale")}
        return inputs._replace(**fields, initial=None)

    def jobs(self, inputs: ScanTensors, walk: Walk, softplus: bool, first: int, count: int) -> Jobs:
        jobs = self.batch * count * self.spans * self.blocks
        sizes = self.spans, self.span, min(jobs, 2 * WARPS // self.warps), jobs
        return Jobs(inputs, walk, softplus, self.summed, first, count, *sizes)


def _deal(sums: Tensor, targets: list[Any], these: Any, widths: list[int]) -> None:
    for target, part in zip(targets, sums.split(widths, -1), strict=True):
        if target is not None:
            target[these] = part.view(target[these].shape)


class GpuScan:
    def __init__(self, launchers: Any) -> None:
        self.launchers = launchers

    def scan_saved_size(self, batch: int, K: int, L: int, D: int, N: int, summed: bool) -> int:
        plan = Plan(self.launchers, batch, K, L, D, N, summed)
        return batch * K * plan.spans * plan.blocks * plan.block_d * plan.block_n

    def scan_forward(
        self, inputs: ScanTensors, walk: Walk, softplus: bool, y: Tensor, last: Any, saved: Any
    ) -> None:
        plan, sweep = Plan.of(self.launchers, inputs), self.launchers.scan_sweep
        initial, inputs = plan.pad(inputs.initial), plan.padded(inputs)
        shape = plan.states_shape(plan.directions, plan.spans)
        starts = inputs.A.new_empty(shape) if saved is None else saved.view(shape)
        if plan.spans > 1:
            elapsed = starts.new_empty(*shape[:4], 1)
            sweep(
                plan.jobs(inputs, walk, softplus, 0, plan.directions), None, starts, elapsed, None
            )
            self.launchers.scan_carry(starts, elapsed, inputs.A, initial, False)
        else:
            starts[:, :, 0] = 0 if initial is None else initial
        ends: Any = None if last is None else starts.new_empty(starts[:, :, 0].shape)
        for k in range(0, plan.directions, plan.together):
            sweep(plan.jobs(inputs, walk, softplus, k, plan.together), starts, ends, None, y)
        if last is not None:
            last.copy_(plan.crop(ends))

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
        plan, new = Plan.of(self.launchers, inputs), saved.new_empty
        inputs, together = plan.padded(inputs), plan.together
        rank = 0 if inputs.dt_weight is None else inputs.dt_weight.shape[2]
        step_widths, channel_widths = [plan.states, plan.states, rank], [1, 1, rank]
        has_scales = inputs.B_scale is not None or inputs.C_scale is not None

        starts = saved.view(plan.states_shape(plan.directions, plan.spans))
        checkpoints = new(plan.states_shape(together, cdiv(plan.length, plan.steps)))
        carries = new(plan.states_shape(together, plan.spans))
        elapsed = new(*carries.shape[:4], 1)
        results = Reverse(
            grads.u,
            None if rank else grads.delta,
            grads.z,
            new(plan.blocks, plan.batch, together, plan.length, sum(step_widths)),
            new(*carries.shape[:3], plan.channels, sum(channel_widths)),
            new(*carries.shape[:3], 3 if has_scales else 1, *carries.shape[3:]),
        )
        for k in range(0, plan.directions, together):
            these, jobs = slice(k, k + together), plan.jobs(inputs, walk, softplus, k, together)
            self.launchers.scan_checkpoint(jobs, dy, starts, checkpoints, carries, elapsed)
            first = None if dlast is None else plan.pad(dlast[:, these])
            self.launchers.scan_carry(carries, elapsed, inputs.A[these], first, True)
            results.by_channel.zero_()
            self.launchers.scan_reverse(jobs, dy, checkpoints, carries, results)

            targets = [grads.B, grads.C, grads.delta if rank else None]
            _deal(results.by_step.sum(0), targets, (slice(None), these), step_widths)
            targets = [grads.D, grads.dt_bias, grads.dt_weight]
            _deal(results.by_channel.sum((0, 2)), targets, these, channel_widths)
            totals = plan.crop(results.by_state.sum((0, 2))).unbind(1)
            for target, total in zip((grads.A, grads.B_scale, grads.C_scale), totals, strict=False):
                if target is not None:
                    target[these] = total
            if grads.initial is not None:
                grads.initial[:, these] = plan.crop(carries[:, :, 0])
