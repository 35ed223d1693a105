"""Counts a case on one back end."""

import contextlib
import functools
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from benchmarks import machine_code
from benchmarks.ledger import roofline
from benchmarks.ledger.cases import Case
from benchmarks.machine_code import Counts, cuda_code, triton_code
from scanfuse import backends
from scanfuse.dispatch import precision
from scanfuse.measure.dry_run import costs, counting
from scanfuse.measure.dry_run.meter import Event, Meter, OwnLaunch
from scanfuse.measure.dry_run.stand_ins import wrapped
from scanfuse.measure.layers import tensors_in
from scanfuse.reference import scan as reference

MAMBA_SSM = 16.6, 62  # instructions per state update in its inner loops, forward and backward
LONGEST_LOOP = 64


def code_of(launch: OwnLaunch) -> list[Counts]:
    if isinstance(launch.kernel, str):
        found = cuda_code.launches_of(launch.kernel, [*launch.arguments.values()])
    else:
        found = [triton_code.launch_of(*launch)]
    return [machine_code.count(one) for one in found if math.prod(one.grid)]


def _itself(launch: OwnLaunch) -> OwnLaunch:
    return launch


def nothing(_: OwnLaunch) -> None:
    pass


class _PeerScan(torch.autograd.Function):
    """In the plain form a long scan counts as one kernel like `mamba_ssm`'s, not as a loop."""

    @staticmethod
    def note(ctx: Any, way: int) -> None:
        instructions = MAMBA_SSM[way] * ctx.updates / 32
        code = Counts(Counter(any=instructions), instructions, 0, 1, 1, 8, 0, 0, [])
        ctx.meter.events.append(Event("mamba_ssm", "own", ctx.bytes * (1 + way), note=[code]))

    @staticmethod
    def forward(ctx: Any, meter: Meter, *tensors: Tensor | None) -> Tensor:
        u, _, A = tensors[:3]
        ctx.meter, ctx.updates = meter, u.numel() * A.shape[1]
        ctx.bytes = sum(map(costs.size, tensors_in((u, tensors))))
        ctx.save_for_backward(*tensors)
        _PeerScan.note(ctx, 0)
        return torch.empty_like(u)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        _PeerScan.note(ctx, 1)
        return None, *(x if x is None else torch.empty_like(x) for x in ctx.saved_tensors)


def _long_scan(meter: Meter, loop: Callable[..., Any], u: Tensor, *rest: Any, **named: Any) -> Any:
    if u.shape[2] <= LONGEST_LOOP:
        return loop(u, *rest, **named)
    tensors = tensors_in((u, rest, named))
    return _PeerScan.apply(meter, *tensors), u.new_empty(*u.shape[:2], rest[1].shape[1])


@functools.cache
def record(
    case: Case, backend: str, on_launch: Callable[[OwnLaunch], object] = nothing
) -> tuple[list[Event], list[Event], int]:
    """The events of the forward pass and of the backward pass, and the peak bytes."""
    with torch.device("meta"):
        call, leaves = case.make(case.dtype)
    for leaf in leaves:
        leaf.requires_grad_(case.training)
    with (
        contextlib.nullcontext() if backend == "default" else backends.use_backend(backend),
        precision.unwidened(),
        triton_code.compiling_for("sm_90"),
        counting(on_launch) as meter,
        wrapped(reference, "selective_scan", functools.partial(_long_scan, meter)),
        torch.set_grad_enabled(case.training),
    ):
        with torch.autocast("cuda", case.autocast, enabled=bool(case.autocast)):
            if case.warm:
                call()
                meter.restart()
            outputs = call()
        forward, meter.events = meter.events, []
        if case.training:
            outputs = [y for y in tensors_in(outputs) if y.requires_grad]
            incoming = [torch.empty_like(y) for y in outputs]
            torch.autograd.grad(outputs, leaves, incoming, allow_unused=True)
    return forward, meter.events, meter.peak


@dataclass(frozen=True)
class Run:
    """A case on a back end. The figures from `compiled` on need its kernels' code."""

    case: Case
    backend: str
    passes: tuple[int, ...] = (0, 1)

    @property
    def forward(self) -> "Run":
        return Run(self.case, self.backend, (0,))

    @property
    def backward(self) -> "Run":
        return Run(self.case, self.backend, (1,))

    @property
    def plain(self) -> "Run":
        """The reference, in eager PyTorch."""
        return Run(self.case, backends.REFERENCE, self.passes)

    def events(self, on_launch: Callable[[OwnLaunch], object] = nothing) -> list[Event]:
        on_launch = nothing if self.backend == backends.REFERENCE else on_launch
        recorded = record(self.case, self.backend, on_launch)
        return [event for way in self.passes for event in recorded[way]]

    @property
    def waits(self) -> int:
        return sum(event.kind == "wait" for event in self.events())

    @property
    def launches(self) -> int:
        return len(self.events()) - self.waits

    @property
    def bytes(self) -> int:
        return sum(event.bytes for event in self.events())

    @property
    def peak_bytes(self) -> int:
        return record(self.case, self.backend, nothing)[2]

    def flops(self, operands: str) -> int:
        return sum(event.flops for event in self.events() if event.operands == operands)

    def float32_copies(self, pixels: int) -> int:
        """Of half tensors with some values for each of that many pixels, so not of weights."""
        copies = [event.note for event in self.events() if event.name in ("_to_copy", "copy_")]
        return sum(a.itemsize == 2 and b == torch.float32 and n % pixels == 0 for a, b, n in copies)

    @property
    def own_launches(self) -> list[OwnLaunch]:
        return [event.note for event in self.events(_itself) if event.kind == "own"]

    def specialisations(self) -> set[str]:
        """One for each kernel that Triton would compile."""
        return {event.note for event in self.events(_specialisation) if event.kind == "own"} - {""}

    @property
    def compiled(self) -> list[Event]:
        """The launches. The note of one of ours is a list of `machine_code.Counts`."""
        return [event for event in self.events(code_of) if event.kind != "wait"]

    @property
    def kernels(self) -> list[Counts]:
        return [kernel for event in self.compiled if event.kind == "own" for kernel in event.note]

    @property
    def main_kernels(self) -> list[Counts]:
        """Without those that have under a tenth of the largest one's instructions."""
        most = max(kernel.instructions for kernel in self.kernels)
        return [kernel for kernel in self.kernels if kernel.instructions >= most / 10]

    def total(self, figure: str) -> float:
        """Of our kernels' "instructions", "barriers", "special", "matrix" or "spilled_bytes"."""
        return sum(getattr(kernel, figure) for kernel in self.kernels)

    @property
    def estimate(self) -> float:
        """In seconds."""
        return roofline.seconds(self.compiled)

    @property
    def rough_estimate(self) -> float:
        """Without our kernels' code: from their bytes and products alone."""
        return roofline.seconds([event for event in self.events() if event.kind != "wait"])

    @property
    def ideal(self) -> float:
        """The plain form's seconds, if every elementwise op and the host's work were free."""
        return roofline.gpu_seconds([e for e in self.plain.compiled if e.kind != "elementwise"])


def _specialisation(launch: OwnLaunch) -> str:
    if isinstance(launch.kernel, str):
        return ""
    return triton_code.specialisation(launch.kernel, launch.arguments)
