"""Whether a kernel fits a GPU."""

from typing import Any

from triton.runtime.jit import JITFunction

from benchmarks.machine_code import triton_code
from benchmarks.machine_code.binary import resources

SHARED_KIB = {"sm_80": 163, "sm_86": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}
REGISTERS = 65536  # of a block


def fits_a_grid(grid: tuple[int, ...]) -> bool:
    return grid[0] < 2**31 and all(side < 2**16 for side in grid[1:])


def misfit(
    kernel: JITFunction, arguments: dict[str, Any], target: str, may_spill: bool = True
) -> str | None:
    """Compiles a Triton kernel, and says what would keep it from starting."""
    with triton_code.compiling_for(target):
        code = triton_code.compiled(kernel, arguments)
    if code.metadata.shared > SHARED_KIB[target] << 10:
        return f"takes {code.metadata.shared} bytes of shared memory"
    if "cubin" not in code.asm:
        return None
    (usage,) = resources(code.asm["cubin"]).values()
    if usage["REG"] * 32 * code.metadata.num_warps > REGISTERS:
        return f"takes {usage['REG']} registers on each of {code.metadata.num_warps} warps"
    return f"spills {usage['STACK']} bytes" if usage["STACK"] and not may_spill else None
