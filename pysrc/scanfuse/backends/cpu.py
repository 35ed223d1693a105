"""The CPU back end: the native module for the widest instruction set that this machine runs."""

import ctypes
import importlib
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch


def _load(instruction_set: str) -> ModuleType:
    module = importlib.import_module(f"scanfuse._cpu_{instruction_set}")
    libtorch = ctypes.CDLL(torch._C.__file__)
    functions = (libtorch.torch_parallel_for, libtorch.torch_get_num_threads)
    module.use_torch_threads(*(ctypes.cast(f, ctypes.c_void_p).value for f in functions))
    return module


BUILT = importlib.util.find_spec("scanfuse._cpu_baseline") is not None
INSTRUCTION_SETS: list[str] = _load("baseline").supported_instruction_sets() if BUILT else []
_native: Any = _load(INSTRUCTION_SETS[0]) if BUILT else None


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Runs one of INSTRUCTION_SETS in the whole process, to check or to time it."""
    global _native
    if name not in INSTRUCTION_SETS:
        raise ValueError(f"name must be one of {INSTRUCTION_SETS} on this machine, got {name!r}")
    before, _native = _native, _load(name)
    try:
        yield
    finally:
        _native = before


def scan_saved_size(batch: int, K: int, L: int, D: int, N: int, summed: bool) -> int:
    align = _native.SCAN_ROW_ALIGN
    return batch * K * ((L - 1) // _native.SCAN_CHUNK) * N * ((D + align - 1) // align * align)


def __getattr__(kernel: str) -> Any:
    return getattr(_native, kernel)
