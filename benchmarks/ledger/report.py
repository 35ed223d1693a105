"""The ledger's printed lines."""

from collections import Counter

from benchmarks.ledger import roofline
from benchmarks.ledger.budgets import Budget
from benchmarks.ledger.run import Run
from scanfuse.measure.dry_run.meter import Event


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.3g}"


def budget_line(budget: Budget, figures: dict[str, float]) -> str:
    found = "  ".join(f"{backend} {number(value):<7}" for backend, value in figures.items())
    verdict = "ok" if budget.is_met(figures) else "MISS"
    return f"  {verdict:4}  {budget.label:50} {budget.sign} {number(budget.limit):<6} {found}"


def summary(run: Run, compiled: bool) -> str:
    text = f"  {run.backend}: {run.launches:,} launches, {number(run.bytes / 1e9)} GB"
    if compiled:
        times = run.estimate, roofline.gpu_seconds(run.compiled), run.plain.estimate, run.ideal
        words = "; estimated {} ms ({} on the GPU), eager {}, with free elementwise ops {}"
        text += words.format(*(number(1e3 * seconds) for seconds in times))
    return text


def _code_lines(events: list[Event], opcodes: bool) -> list[str]:
    kernels = [kernel for event in events for kernel in event.note]
    sums = (
        f"{number(sum(getattr(kernel, figure) for kernel in kernels) / 1e6)}M {figure}"
        for figure in ("instructions", "barriers", "special", "matrix")
    )
    shapes = {
        f"{k.registers} registers, {k.spilled_bytes} B spilled, {k.shared_bytes} B shared: "
        f"{k.resident_blocks} blocks of {k.block_warps} warps per SM": None
        for k in kernels
    }
    lines = [", ".join(sums), *shapes, *{doubt: None for k in kernels for doubt in k.doubts}]
    mix = sum((kernel.opcodes for kernel in kernels), Counter())
    if (fewest := sum(kernel.fewest for kernel in kernels)) < 0.999 * mix.total():
        lines.append(f"data could skip {1 - fewest / mix.total():.0%} of the instructions")
    if opcodes:
        lines.append(", ".join(f"{op} {n / mix.total():.1%}" for op, n in mix.most_common(20)))
    return [f"        {line}" for line in lines]


def launch_lines(run: Run, compiled: bool, opcodes: bool) -> list[str]:
    """By name, the costliest first."""
    groups: dict[str, list[Event]] = {}
    for suffix, part in (("", run.forward), (" (backward)", run.backward)):
        for event in part.compiled if compiled else part.events():
            groups.setdefault(event.name + suffix, []).append(event)
    cost = roofline.gpu_seconds if compiled else lambda events: sum(e.bytes for e in events)
    lines = []
    for name, events in sorted(groups.items(), key=lambda group: -cost(group[1])):
        line = f"    {len(events):5} × {name:44} {sum(e.bytes for e in events) / 1e9:9.3f} GB"
        if compiled:
            limits = sum((Counter(roofline.limits(event)) for event in events), Counter())
            line += f" {1e3 * cost(events):9.3f} ms, by {limits.most_common(1)[0][0]}"
        flops = sum((Counter({event.operands: event.flops}) for event in events), Counter())
        lines.append(line + "".join(f"; {number(n / 1e9)} GFLOP {k}" for k, n in flops.items()))
        lines += _code_lines(events, opcodes) if compiled and events[0].kind == "own" else []
    return lines
