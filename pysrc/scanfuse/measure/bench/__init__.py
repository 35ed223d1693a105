"""Benchmarks scanfuse beside plain PyTorch and whichever peers are installed."""

import math
import statistics
from dataclasses import dataclass, field

import torch

from scanfuse.measure import info
from scanfuse.measure.bench.cases import OURS, Case, standard_cases
from scanfuse.measure.bench.sweep import sweep_cases
from scanfuse.measure.bench.timing import Timing, matmul_flops, time_case
from scanfuse.runtime import memory, processes
from scanfuse.runtime.progress import track

HEADINGS = ("case", "runs as", "time", "spread", "peak memory", "ratio")
# These contenders are made of our own kernels, so no speed-up is counted against them.
NOT_BASELINES = (OURS, "eager, our scan", "built-in four")


@dataclass
class Result:
    op: str
    case: str
    timings: list[Timing]
    speedup: float  # over the fastest baseline that ran
    flops_per_update: float  # of a scan: the FLOPs of torch.mm in the time of one state update


@dataclass
class Report:
    hardware: str
    versions: dict[str, str]
    matmul_gflops: float
    results: list[Result] = field(default_factory=list)
    geometric_means: dict[str, float] = field(default_factory=dict)

    @classmethod
    def on(cls, device: torch.device) -> "Report":
        return cls(info.describe(device), info.versions(), matmul_flops(device) / 1e9)

    def add(self, case: Case, device: torch.device, max_seconds: float, compiled: bool) -> None:
        timings = time_case(case, device, max_seconds, compiled)
        ratios = [t.ratio for t in timings if t.runs and not t.name.startswith(NOT_BASELINES)]
        updates = math.prod(case.shape) * case.states or math.nan
        per_update = timings[0].seconds * self.matmul_gflops * 1e9 / updates
        self.results.append(
            Result(case.op, str(case), timings, min(ratios, default=math.nan), per_update)
        )
        if speedups := [r.speedup for r in self.results if r.op == case.op and r.speedup > 0]:
            self.geometric_means[case.op] = statistics.geometric_mean(speedups)

    def rows(self) -> list[list[str]]:
        rows = []
        for result in self.results:
            for number, t in enumerate(result.timings):
                figures = [
                    f"{t.seconds * 1e3:,.2f} ms",
                    f"±{t.spread:.0%}",
                    memory.spell(t.peak_bytes),
                ]
                cells = (
                    [f"skipped: {t.skipped}", "", "", ""]
                    if t.skipped
                    else [*figures, f"{t.ratio:.2f}×"]
                )
                rows.append(["" if number else result.case, t.name, *cells])
        return rows

    def footer(self) -> str:
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        means = ", ".join(f"{op} {mean:.1f}×" for op, mean in self.geometric_means.items())
        return (
            f"Geometric mean of the speed-up over the fastest baseline: {means or 'none ran'}.\n"
            f"Medians of interleaved runs on {self.hardware} "
            f"(torch.mm: {self.matmul_gflops:.0f} GFLOP/s); {versions}."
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
        compiled: whether torch.compile is among the baselines. A sweep leaves it out.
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
    report = Report.on(device)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        for case in track(cases, "timing"):
            report.add(case, device, max_seconds, compiled and sweep is None)
    return report
