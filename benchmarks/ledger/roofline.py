"""The least time that an H100 could take over some launches. These are estimates, not times."""

from collections.abc import Sequence

from benchmarks.machine_code import Counts
from scanfuse.measure.dry_run.meter import Event

CLOCK = 1.7e9
ISSUED = 132 * 4 * CLOCK  # a warp's instructions per second, on all SMs
SPECIAL_SLOTS = 8  # that a special function takes, on its own unit
BANDWIDTH = 3e12
FLOPS = {"float64": 34e12, "float32": 67e12, "tf32": 400e12, "bfloat16": 800e12, "float16": 800e12}
SHORTEST = 2e-6  # of any kernel
HOST = {False: 7e-6, True: 15e-6}  # for an eager launch: torch's, and one of ours


def limits(event: Event) -> dict[str, float]:
    """The seconds that each part of the GPU needs for a launch."""
    found = {"launch": SHORTEST, "memory": event.bytes / BANDWIDTH}
    if event.kind != "own" or event.note is None:
        return found | {"products": event.flops / FLOPS[event.operands]}
    kernels: list[Counts] = event.note
    flops = (pair for kernel in kernels for pair in kernel.matrix_flops.items())
    return found | {
        "issue": sum(kernel.instructions for kernel in kernels) / ISSUED,
        "special": sum(kernel.special for kernel in kernels) * SPECIAL_SLOTS / ISSUED,
        "products": sum(count / FLOPS[operands] for operands, count in flops),
        "one warp": sum(kernel.longest for kernel in kernels) / CLOCK,
    }


def gpu_seconds(events: Sequence[Event]) -> float:
    return sum(max(limits(event).values()) for event in events)


def seconds(events: Sequence[Event]) -> float:
    """The GPU's, or the host's if it cannot keep up."""
    return max(gpu_seconds(events), sum(HOST[event.kind == "own"] for event in events))
