"""Benchmarks scanfuse beside plain PyTorch and whichever peers are installed."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from scanfuse.dispatch.checks import check_choice
from scanfuse.dispatch.precision import PRECISIONS
from scanfuse.measure import info
from scanfuse.measure.bench.cases import Case, standard_cases
from scanfuse.measure.bench.own import own_case
from scanfuse.measure.bench.sweep import sweep_cases
from scanfuse.measure.bench.timing import (
    NOT_BASELINES,
    STEADY,
    Timing,
    product_flops,
    strongest,
    time_case,
)
from scanfuse.runtime import memory, processes
from scanfuse.runtime.plots import Point
from scanfuse.runtime.progress import track
from scanfuse.runtime.tables import table

HEADINGS = ("case", "runs as", "time", "spread", "peak memory", "ratio")


@dataclass
class Result:
    op: str
    case: str
    shape: tuple[int, ...]
    timings: list[Timing]
    speedup: float  # over the fastest baseline that ran
    flops_per_update: float  # of a scan: the best product's FLOPs in the time of one state update
    strongest: str | None = None  # that baseline


@dataclass
class Report:
    hardware: str
    versions: dict[str, str]
    matmul_gflops: float
    results: list[Result] = field(default_factory=list)
    geometric_means: dict[str, float] = field(default_factory=dict)

    @classmethod
    def on(cls, device: torch.device) -> "Report":
        return cls(info.describe(device), info.versions(), product_flops(device) / 1e9)

    def add(self, case: Case, device: torch.device, max_seconds: float, compiled: bool) -> None:
        timings = time_case(case, device, max_seconds, compiled)
        best = strongest(timings)
        speedup, name = (best.ratio, best.name) if best else (math.nan, None)
        updates = math.prod(case.shape) * case.states or math.nan
        per_update = timings[0].seconds * self.matmul_gflops * 1e9 / updates
        self.results.append(
            Result(case.op, str(case), case.shape, timings, speedup, per_update, name)
        )
        if speedups := [r.speedup for r in self.results if r.op == case.op and r.speedup > 0]:
            self.geometric_means[case.op] = statistics.geometric_mean(speedups)

    def rows(self) -> list[list[str]]:
        rows = []
        for result in self.results:
            for number, t in enumerate(result.timings):
                figures = [
                    f"{t.seconds * 1e3:,.2f} ms",
                    f"±{t.spread:.0%}" + ", unsteady" * (t.spread >= STEADY),
                    memory.spell(t.peak_bytes),
                ]
                cells = (
                    [f"skipped: {t.skipped}", "", "", ""]
                    if t.skipped
                    else [*figures, f"{t.ratio:.2f}×"]
                )
                rows.append(["" if number else result.case, t.name, *cells])
        return rows

    def curves(self) -> dict[str, list[Point]]:
        found: dict[str, list[Point]] = {}
        for result in self.results:
            for t in (t for t in result.timings if t.runs):
                found.setdefault(t.name, []).append(
                    Point(math.prod(result.shape), t.seconds, t.peak_bytes)
                )
        return found

    def __str__(self) -> str:
        return f"{table(HEADINGS, self.rows(), words=2)}\n{self.footer()}"

    def footer(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        means = ", ".join(f"{op} {mean:.1f}×" for op, mean in self.geometric_means.items())
        return (
            f"Geometric mean of the speed-up over the fastest baseline: {means or 'none ran'}.\n"
            f"Medians of interleaved runs on {self.hardware} "
            f"(best float32 product: {self.matmul_gflops:.0f} GFLOP/s); {versions}."
        )


def bench(
    op: str | None = None,
    *,
    small: bool = False,
    sweep: int | None = None,
    match: str = "",
    compiled: bool = True,
    max_seconds: float = 10.0,
    device: processes.Device = None,
) -> Report:
    """Times the standard cases of an op, or of all; or the cases drawn from the seed `sweep`.

    Args:
        match: keeps the cases whose names contain it.
        compiled: whether the compiled and exported baselines run. A sweep leaves them out.
        max_seconds: a baseline that would take longer is skipped.
    """
    device = processes.pick_device(device)
    cases = standard_cases(device, small) if sweep is None else sweep_cases(sweep)
    ops = list(dict.fromkeys(case.op for case in cases))
    if op is not None and op not in ops:
        raise ValueError(f"op must be one of {', '.join(ops)}, got {op!r}")
    cases = [case for case in cases if op in (None, case.op) and match in str(case)]
    if not cases:
        raise ValueError(f"no case's name contains {match!r}")
    return _timed(cases, device, max_seconds, compiled and sweep is None)


def benchmark(
    op: str,
    shape: Sequence[Any] | None = None,
    dtype: torch.dtype | str = torch.float32,
    *,
    train: bool = False,
    contenders: Mapping[str, Callable[..., Any]] | None = None,
    compiled: bool = True,
    max_seconds: float = 10.0,
    device: processes.Device = None,
    **settings: Any,
) -> Report:
    """Times an op, a layer or a model on your own case, beside its baselines. Print the report.

    Args:
        op: a name such as "scan", "ss2d", "ffn" or "c2ssm". A wrong one lists them all.
        shape: (batch, channels, height, width), or several of those. By default it is that
            of the first standard case.
        train: whether the backward pass is timed too.
        contenders: your own functions or modules, by name. Each is called as our layer is, or
            with our op's tensors in order.
        compiled: whether the compiled and exported baselines run.
        max_seconds: a baseline that would take longer is skipped.
        settings: arguments of the op or the layer, such as `d_state=8`.
    """
    name, device = str(dtype).removeprefix("torch."), processes.pick_device(device)
    check_choice("dtype", name, tuple(PRECISIONS))
    if taken := [guest for guest in contenders or {} if guest.startswith(NOT_BASELINES)]:
        raise ValueError(f"a contender needs another name than {taken[0]!r}")
    shapes = shape if shape and isinstance(shape[0], Sequence) else [shape]
    how = {"training": train, "dtype": PRECISIONS[name], "guests": contenders or {}}
    return _timed(
        [own_case(op, each, settings, **how) for each in shapes], device, max_seconds, compiled
    )


def _timed(cases: list[Case], device: torch.device, max_seconds: float, compiled: bool) -> Report:
    report = Report.on(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for case in track(cases, "timing"):
            report.add(case, device, max_seconds, compiled)
    return report
