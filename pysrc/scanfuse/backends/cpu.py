"""The CPU back end: the native module for the widest instruction set that this machine runs.

csrc/cpu/kernels.h declares its kernels.
"""

import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

from scanfuse.backends.composed.cluster import ComposedClusters
from scanfuse.backends.composed.steps import ComposedSteps
from scanfuse.backends.signatures import KERNEL_NAMES, OperandRule
from scanfuse.dispatch import torch_private


class CpuKernels(ComposedClusters, ComposedSteps):
    def __init__(self, instruction_set: str) -> None:
        self.native = importlib.import_module(f"scanfuse._cpu_{instruction_set}")
        self.native.use_torch_threads(*torch_private.thread_pool())
        declared = {*KERNEL_NAMES, *vars(ComposedClusters)} - {"__doc__"}
        vars(self).update({name: f for name, f in vars(self.native).items() if name in declared})

    def scan_saved_size(self, batch: int, K: int, L: int, D: int, N: int, summed: bool) -> int:
        align, chunk = self.native.SCAN_ROW_ALIGN, self.native.SCAN_CHUNK
        return batch * K * ((L - 1) // chunk) * N * ((D + align - 1) // align * align)


def _missing() -> str | None:
    if not importlib.util.find_spec("scanfuse._cpu_baseline"):
        return "scanfuse was installed without a C++ compiler"
    try:
        torch_private.thread_pool()
    except AttributeError as error:
        return f"this torch does not lend its thread pool: {error}"
    return None


MISSING = _missing()
INSTRUCTION_SETS: list[str] = []
if not MISSING:
    INSTRUCTION_SETS += CpuKernels("baseline").native.supported_instruction_sets()
    _current = CpuKernels(INSTRUCTION_SETS[0])


def bind(operands: OperandRule) -> CpuKernels:
    """The CPU's products are float32, which any rule allows."""
    return _current


def free_idle_memory() -> None:
    if not MISSING:
        _current.native.free_idle_memory()


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Runs one of INSTRUCTION_SETS in the whole process, to check or to time it."""
    global _current
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"name must be one of {INSTRUCTION_SETS} on this machine, got {name!r}")
    before, _current = _current, CpuKernels(name)
    try:
        yield
    finally:
        _current = before
