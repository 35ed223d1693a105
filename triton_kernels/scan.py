"""What the scan's forward and backward kernels share.

A program owns a block of channels of one sequence, keeps their states in registers and walks time
in order. It takes STEPS steps at once: gathers them, makes Δ, and stages them in its own scratch,
from which the step loop reads float32 rows whatever the inputs' dtypes and strides.

Where sequences alone would not fill the GPU, time is cut into spans. One sweep sums up each span
from a zero state, a short kernel carries the states from span to span, and a second sweep starts
each span from its true state. Directions that add to the same output run one launch after
another, so nothing is atomic and every sum has a fixed order.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .tiles import register_limit, LOG2E, cdiv, origin, packed, power_of_2, product, read, read_row, softplus, strided

STEPS = tl.constexpr(16)
PROGRAMS = 2048  # about what a large GPU holds at once
SHORTEST_SPAN = 64


@dataclass
class Plan:
    batch: int
    directions: int
    length: int
    channels: int
    states: int
    summed: bool

    def __post_init__(self) -> None:
        self.block_n = power_of_2(self.states)
        self.block_d = min(64, max(16, 512 // self.block_n))
        self.warps = min(16, max(self.block_d // 16, self.block_d * self.block_n // 512))
        self.blocks = cdiv(self.channels, self.block_d)
        self.together = 1 if self.summed else self.directions
        wanted = PROGRAMS // self.warps // (self.batch * self.together * self.blocks)
        self.spans = torch.sym_max(1, torch.sym_min(wanted, self.length // SHORTEST_SPAN))
        self.span = cdiv(cdiv(self.length, self.spans), STEPS.value) * STEPS.value

    @classmethod
    def of(cls, inputs: Any) -> "Plan":
        batch, shared, length, channels = inputs.u.shape
        directions, _, states = inputs.A.shape
        return cls(batch, directions, length, channels, states, shared < directions)

    def first_directions(self) -> range:
        return range(0, self.directions, self.together)

    def new_states(self, like: Tensor, directions: int, count: int) -> Tensor:
        shape = self.batch, directions, count, self.blocks * self.block_d, self.block_n
        return like.new_empty(shape, dtype=torch.float32)

    def pad(self, states: Any) -> Any:
        """(..., D, N) in whole contiguous blocks: one layout for the step loops, and no masks."""
        if states is None:
            return None
        padding = 0, self.block_n - self.states, 0, self.blocks * self.block_d - self.channels
        return (F.pad(states, padding) if any(padding) else states).float().contiguous()

    def crop(self, states: Tensor) -> Tensor:
        return states[..., : self.channels, : self.states]

    def padded(self, inputs: Any) -> Any:
        fields = {name: self.pad(getattr(inputs, name)) for name in ("A", "B_scale", "C_scale")}
        return inputs._replace(**fields, initial=None)

    def launch(
        self,
        kernel: Any,
        inputs: Any,
        walk: Any,
        directions: tuple[int, int],
        scratch_per_step: int,
        **arguments: Any,
    ) -> None:
        """Runs `kernel` on (first, count) directions. Its programs take the jobs in turn."""
        jobs = self.batch * directions[1] * self.spans * self.blocks
        programs = min(jobs, 2 * PROGRAMS // self.warps)
        scratch = inputs.u.new_empty(programs, STEPS.value * scratch_per_step, dtype=torch.float32)
        kernel[(programs,)](
            type(inputs)(*map(strided, inputs)),
            strided(walk.order),
            scratch,
            jobs,
            *directions,
            self.spans,
            self.span,
            self.length,
            walk.width,
            self.channels,
            N=self.states,
            R=0 if inputs.dt_weight is None else inputs.dt_weight.shape[2],
            BLOCK_D=self.block_d,
            BLOCK_N=self.block_n,
            SCRATCH=scratch.shape[1],
            num_warps=self.warps,
            num_stages=1,
            **register_limit(self.warps),
            enable_fp_fusion=True,
            **{name: strided(a) if isinstance(a, Tensor) else a for name, a in arguments.items()},
        )

    def carry(self, sums: Tensor, elapsed: Tensor, A: Tensor, first: Any, reverse: bool) -> None:
        """Turns what each span adds to the state into the state at its start, in place."""
        _carry_kernel[(self.batch * sums.shape[1] * self.blocks,)](
            *map(strided, (sums, elapsed, A, self.pad(first))),
            sums.shape[1],
            self.spans,
            self.channels,
            BLOCK_D=self.block_d,
            BLOCK_N=self.block_n,
            REVERSE=reverse,
            enable_fp_fusion=True,
            num_warps=self.warps,
        )


# Specialising on these would compile a kernel anew for each kind of image size.
SIZES = ("jobs", "first_k", "directions", "spans", "span", "length", "width")


@triton.jit
def find_job(job: tl.tensor, directions: tl.tensor, spans: tl.tensor, channels: tl.tensor, BLOCK_D: tl.constexpr) -> tl.tuple:
    """(batch item, direction within the launch, span, block of channels)"""
    blocks = tl.cdiv(channels, BLOCK_D)
    sequence = job // blocks // spans
    return sequence // directions, sequence % directions, job // blocks % spans, job % blocks


@triton.jit
def fresh(index: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`index` itself, as `count` is never negative. The compiler cannot tell, so it makes the
    tiles' addresses anew. Kept across the step loops they would spill."""
    return index + (count >> 31) * WIDTH


@triton.jit
def positions(order: tl.tuple, b: tl.tensor, k: tl.tensor, steps: tl.tensor, length: tl.tensor, width: tl.tensor) -> tl.tensor:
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
    inputs: tl.tuple, b: tl.tensor, k: tl.tensor, at: tl.tensor, live: tl.tensor, d: tl.tensor, channels: tl.tensor, R: tl.constexpr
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
    area: tl.tensor, tensor: tl.tuple, b: tl.tensor, k: tl.tensor, at: tl.tensor, live: tl.tensor, N: tl.constexpr, n: tl.tensor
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
