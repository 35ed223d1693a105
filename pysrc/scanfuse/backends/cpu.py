"""The CPU back end: the native module for the widest instruction set that this machine runs.

csrc/cpu/kernels.h declares its kernels.
"""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from scanfuse.backends.composed.cluster import ComposedClusters
from scanfuse.backends.composed.steps import ComposedSteps
from scanfuse.backends.signatures import KERNEL_NAMES, OperandRule
from scanfuse.dispatch import torch_private

# The kernels that can multiply in bfloat16, each with the argument whose type decides that.
NARROWING = {
    "pointwise": 0,
    "pointwise_backward": 2,
    "depthwise_forward": 1,
    "depthwise_backward": 4,
    "norm_gate": 2,
    "norm_gate_backward": 1,
    "head_moments": 1,
    "head_output": 1,
}


class CpuKernels(ComposedClusters, ComposedSteps):
    native: ModuleType
    has_pair_dot: bool

    def scan_saved_size(self, batch: int, K: int, L: int, D: int, N: int, summed: bool) -> int:
        align, chunk = self.native.SCAN_ROW_ALIGN, self.native.SCAN_CHUNK
        return batch * K * ((L - 1) // chunk) * N * ((D + align - 1) // align * align)


def _narrowing(kernel: Callable[..., None], main: int) -> Callable[..., None]:
    def run(kernels: CpuKernels, *arguments: Any) -> None:
        narrow = kernels.has_pair_dot and kernels.operands(arguments[main], "conv") == "bfloat16"
        kernel(*arguments, narrow)

    return run


@functools.cache
def _kernels(instruction_set: str) -> type[CpuKernels]:
    native = importlib.import_module(f"scanfuse._cpu_{instruction_set}")
    native.use_torch_threads(*torch_private.thread_pool())
    declared = {*KERNEL_NAMES, *vars(ComposedClusters)} - {"__doc__"}
    methods = {
        name: _narrowing(kernel, NARROWING[name]) if name in NARROWING else staticmethod(kernel)
        for name, kernel in vars(native).items()
        if name in declared
    }
    facts = {"native": native, "has_pair_dot": native.has_pair_dot()}
    return type(instruction_set, (CpuKernels,), methods | facts)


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
    INSTRUCTION_SETS += _kernels("baseline").native.supported_instruction_sets()
    _current = _kernels(INSTRUCTION_SETS[0])


def bind(operands: OperandRule) -> CpuKernels:
    return _current(operands)


def free_idle_memory() -> None:
    if not MISSING:
        _current.native.free_idle_memory()


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Runs one of INSTRUCTION_SETS in the whole process, to check or to time it."""
    global _current
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"name must be one of {INSTRUCTION_SETS} on this machine, got {name!r}")
    before, _current = _current, _kernels(name)
    try:
        yield
    finally:
        _current = before
