"""Compiles what the Triton launchers would launch, for a GPU that need not be there."""

import importlib.util
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import triton
from torch.utils._python_dispatch import TorchDispatchMode
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from scanfuse import backends
from scanfuse.dispatch.registry import OPS

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_100": GPUTarget("cuda", 100, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@dataclass
class Launch:
    kernel: Any
    grid: tuple[int, ...]


class _AbsentGpu:
    def __init__(self, target: str) -> None:
        self.target = target

    def get_current_device(self) -> str:
        return self.target  # Triton keeps a cache per "device"

    def get_current_stream(self, device: Any) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.target]


class _Launching(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "scanfuse":
            return OPS[op.overloadpacket.__name__].run(*args)
        return op(*args, **kwargs or {})


@contextmanager
def meta_tensors_on(backend: str) -> Iterator[None]:
    """Makes the ops hand meta tensors to a back end's launchers, as they would real ones."""
    with backends.pretend_gpu(backend), torch.device("meta"), _Launching():
        yield


def compile_launches(call: Callable[[], Any], target: str) -> list[Launch]:
    """Runs `call` on meta tensors, with each launch turned into a compilation."""
    launches: dict[int, Launch] = {}
    run = JITFunction.run

    def compile_only(self: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        kernel = run(self, *args, grid=grid, warmup=True, **kwargs)
        launches[id(kernel)] = Launch(kernel, grid)

    with (
        mock.patch.object(driver, "_active", _AbsentGpu(target)),
        mock.patch.object(JITFunction, "run", compile_only),
        meta_tensors_on("triton"),
    ):
        call()
    return list(launches.values())


def cuda_module() -> Path:
    spec = importlib.util.find_spec("scanfuse._cuda")
    if spec is None or spec.origin is None:
        raise FileNotFoundError("scanfuse was installed without nvcc")
    return Path(spec.origin)


def cuobjdump(binary: bytes, *options: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *options, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def resources(binary: bytes, *options: str) -> dict[str, dict[str, int]]:
    """Per kernel: REG, SHARED, and STACK, which is the bytes spilled."""
    found = re.findall(r"Function (\S+):\n(.*)", cuobjdump(binary, "-res-usage", *options))
    return {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage)}
        for name, usage in found
    }
