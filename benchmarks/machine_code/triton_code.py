"""Compiles what Triton would launch, for a GPU that need not be there."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from benchmarks.machine_code import Launch, address
from benchmarks.machine_code.binary import Kernel

TARGETS = {f"sm_{number}": GPUTarget("cuda", number, 32) for number in (80, 86, 90, 100, 120)}
TARGETS["gfx942"] = GPUTarget("hip", "gfx942", 64)


class _AbsentGpu:
    def __init__(self, target: str) -> None:
        self.target = target

    def get_current_device(self) -> str:
        return self.target  # Triton keeps a cache per "device"

    def get_current_stream(self, device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.target]


@contextmanager
def compiling_for(target: str) -> Iterator[None]:
    before = driver._active
    driver.set_active(_AbsentGpu(target))
    try:
        yield
    finally:
        driver.set_active(before)


def compiled(kernel: JITFunction, arguments: dict[str, Any]) -> CompiledKernel:
    """`arguments` has the parameters by name, and options such as `num_warps`."""
    return kernel.run(grid=None, warmup=True, **arguments)


def _passed(kind: str | tuple[Any, ...], value: Any) -> Iterator[bytes]:
    if isinstance(kind, tuple):
        for pair in zip(kind, value, strict=True):
            yield from _passed(*pair)
    elif isinstance(value, Tensor):
        yield struct.pack("<q", address(value))
    elif kind != "constexpr":
        yield struct.pack({"fp32": "<f", "fp64": "<d"}.get(kind, "<q"), value)


def launch_of(kernel: JITFunction, grid: tuple[int, ...], arguments: dict[str, Any]) -> Launch:
    with compiling_for("sm_90"):
        code = compiled(kernel, arguments)
    given = {p.name: p.default for p in kernel.params} | arguments
    values = [v for name, kind in code.src.signature.items() for v in _passed(kind, given[name])]
    threads, shared = 32 * code.metadata.num_warps, code.metadata.shared
    sides = (*map(int, grid), 1, 1)[:3]
    return Launch(Kernel(code.asm["cubin"], code.name), sides, threads, shared, tuple(values))


def traits(kernel: JITFunction, arguments: dict[str, Any]) -> dict[str, Any]:
    """What Triton compiles a kernel anew for, by argument. It is found without compiling."""
    *_, bind = kernel.device_caches[driver.active.get_current_device()]
    _, kinds, options = bind(**arguments)
    return dict(zip(kernel.arg_names, kinds, strict=True)) | dict(sorted(options.items()))


def specialisation(kernel: JITFunction, arguments: dict[str, Any]) -> str:
    return f"{kernel.fn.__module__}.{kernel.__name__} {traits(kernel, arguments)}"
