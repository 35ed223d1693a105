"""Times a case's contenders in turn, round after round, so that all meet the same conditions."""

import contextlib
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from scanfuse.measure.bench.cases import COMPILED, OURS, Case, Run, is_compiled
from scanfuse.measure.bench.runtimes import ONNX_RUNTIME, OPENVINO
from scanfuse.measure.samples import Shape
from scanfuse.ops.conv.pointwise import pointwise
from scanfuse.runtime import memory, processes

ENOUGH = (3, 15.0), (7, 1.0), (30, 0.0)  # rounds, once they have taken that many seconds
STEADY, PATIENCE = 0.15, 4  # a larger spread gets up to that many times the rounds
# These contenders are made of our own kernels, so no speed-up is counted against them.
NOT_BASELINES = (OURS, "eager, our scan", "built-in four")


@dataclass
class Timing:
    name: str
    skipped: str | None = None
    seconds: float = math.nan  # the median
    spread: float = math.nan  # half the distance between the quartiles, as a share of the median
    peak_bytes: int = 0  # above the inputs
    ratio: float = math.nan  # of its time to scanfuse's
    runs: list[float] = field(default_factory=list)


def strongest(timings: Iterable[Timing]) -> Timing | None:
    """The fastest baseline that ran."""
    baselines = (t for t in timings if t.runs and not t.name.startswith(NOT_BASELINES))
    return min(baselines, key=lambda t: t.seconds, default=None)


def seconds_of(run: Run, device: torch.device) -> float:
    processes.synchronise(device)
    began = time.perf_counter()
    run()
    processes.synchronise(device)
    return time.perf_counter() - began


def cost(run: Run, device: torch.device) -> tuple[float, int]:
    memory.release_freed()
    before = memory.in_use(device)
    memory.reset_peak(device)
    return seconds_of(run, device), max(0, memory.peak(device) - before)


def _why_too_large(
    prepare: Callable[[Shape], Run], shape: Shape, device: torch.device, limit: float
) -> str | None:
    """Extrapolates from ever larger maps, until the answer is clear."""
    batch, channels, height, width = shape
    halvings = int(math.log(max(1, batch * height * width / 500), 4))
    room = 0.9 * memory.free(device)
    for step in range(halvings, 0, -1):
        sides = max(1, height >> step), max(1, width >> step)
        run, factor = prepare((batch, channels, *sides)), height * width / math.prod(sides)
        run()
        seconds, peak = cost(run, device)
        if peak * factor > room and (peak > room / 16 or step == 1):
            return (
                f"would need about {memory.spell(peak * factor)}, and {memory.spell(room)} is free"
            )
        if seconds * factor > limit and (seconds > limit / 16 or step == 1):
            return f"would take about {seconds * factor:.0f} s"
        if peak * factor < room / 2 and seconds * factor < limit / 2:
            break
    return None


def why_skipped(case: Case, name: str, device: torch.device, limit: float) -> str | None:
    contenders = case.contenders(device)
    if is_compiled(name):  # which would compile each smaller map
        if device.type == "cuda" and name != COMPILED:  # it is left to run out of the GPU's memory
            return None
        like = next(n for n in ("channels-last", "loop", "eager, loop") if n in contenders)
        return _why_too_large(contenders[like], case.shape, device, 3 * limit)
    if not name.startswith(OURS):
        return _why_too_large(contenders[name], case.shape, device, limit)
    needed = 16 * math.prod(case.shape)
    return f"would need about {memory.spell(needed)}" if needed > memory.free(device) else None


@contextlib.contextmanager
def threads(count: int | None) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count or before)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0]


def _take_turns(runs: dict[str, Run], timings: dict[str, Timing], device: torch.device) -> None:
    began = time.perf_counter()
    for done in itertools.count():
        if any(done >= rounds and time.perf_counter() - began >= s for rounds, s in ENOUGH):
            return
        for name, run in runs.items():
            timings[name].runs.append(seconds_of(run, device))


def time_case(case: Case, device: torch.device, limit: float, compiled: bool) -> list[Timing]:
    """A contender that fails is skipped with its error, unless it is the first."""
    every = case.contenders(device)
    contenders = {name: every[name] for name in every if compiled or not is_compiled(name)}
    timings, runs = {name: Timing(name) for name in contenders}, {}
    if any(map(is_compiled, contenders)):
        torch.compiler.reset()
    with threads(case.threads):
        for name, prepare in contenders.items():
            timing = timings[name]
            try:
                timing.skipped = why_skipped(case, name, device, limit)
                if timing.skipped:
                    continue
                run = prepare(case.shape)
                if name not in (OPENVINO, ONNX_RUNTIME):  # which keep their first run's memory
                    run()
                timing.peak_bytes, runs[name] = cost(run, device)[1], run
            except Exception as error:
                if name == OURS and not isinstance(error, torch.OutOfMemoryError):
                    raise
                timing.skipped = first_line(error)
        ran = [timings[name] for name in runs]
        for _ in range(PATIENCE):
            _take_turns(runs, timings, device)
            for timing in ran:
                low, timing.seconds, high = statistics.quantiles(timing.runs, method="inclusive")
                timing.spread = (high - low) / 2 / timing.seconds
                timing.ratio = timing.seconds / timings[OURS].seconds
            if all(t.spread < STEADY for t in (*ran[:1], strongest(ran)) if t):
                break
    return list(timings.values())


@torch.no_grad()
def product_flops(device: torch.device) -> float:
    """The best rate of a float32 product: `torch.mm`'s, or on a CPU our 1×1 convolution's."""
    a = torch.rand(2048, 2048, device=device)
    out, x = torch.empty_like(a), a.view(1, 128, 128, 256).movedim(3, 1)
    products: list[tuple[int, Run]] = [(2 * 2048**3, lambda: torch.mm(a, a, out=out))]
    if device.type == "cpu":
        products.append((2 * 256 * a.numel(), lambda: pointwise(x, a[:256, :256])))
    return max(flops / seconds_of(run, device) for flops, run in products for _ in range(5))
