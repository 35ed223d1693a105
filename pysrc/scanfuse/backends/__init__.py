"""Which back end can run a call, and why not."""

import functools
import importlib
import importlib.util
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from scanfuse.backends import cpu
from scanfuse.backends.gpu.kernels import GpuKernels
from scanfuse.backends.signatures import Kernels

REFERENCE = "reference"
TRITON_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@dataclass(frozen=True)
class Backend:
    name: str
    module: str
    device: str
    ops: frozenset[str]
    missing: str | None  # why it cannot run on this machine at all
    automatic: bool = True

    def obstacle(self, op: str, x: Tensor) -> str | None:
        if op not in self.ops:
            return f"it has no kernel for {op}"
        if self.missing:
            return self.missing
        if ("cpu" if x.is_cpu else x.device.type) != self.device:
            return f"it takes {self.device} tensors, and this one is on {x.device}"
        if x.dtype == torch.float64:
            return "float64 runs only on the reference"
        if _is_transformed():
            return "torch.func, forward-mode derivatives and ONNX export run only on the reference"
        return None

    def why_unavailable(self) -> str | None:
        if not self.missing and self.device == "cuda" and not torch.cuda.is_available():
            return "torch sees no GPU"
        return self.missing


def _unless_installed(module: str, reason: str) -> str | None:
    return None if importlib.util.find_spec(module) else reason


CORE = frozenset({"scan", "cluster", "spectral"})
GPU_SHELL = frozenset({"window", "norm", "norm_gate"})

# In order of preference.
BACKENDS = {
    backend.name: backend
    for backend in (
        Backend(
            "cpu",
            "scanfuse.backends.cpu",
            "cpu",
            CORE | GPU_SHELL | {"pointwise", "conv3x3", "modulator", "norm_gate_backward", "head"},
            None if cpu.BUILT else "scanfuse was installed without a C++ compiler",
        ),
        Backend(
            "triton",
            "scanfuse._triton",
            "cpu" if TRITON_INTERPRETED else "cuda",
            CORE | GPU_SHELL,
            _unless_installed("triton", "Triton is not installed"),
            automatic=not TRITON_INTERPRETED,
        ),
        Backend(
            "cuda",
            "scanfuse.backends.cuda",
            "cuda",
            CORE,
            "torch is built for ROCm"
            if torch.version.hip
            else _unless_installed("scanfuse._cuda", "scanfuse was installed without nvcc"),
        ),
    )
}


class _Preference(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_preference = _Preference()
_warned: set[str] = set()


def _is_transformed() -> bool:
    """Under these transforms a registered op would fail, or drop the tangents unnoticed."""
    if torch.compiler.is_dynamo_compiling():
        return False
    if "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export():
        return True
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def _check_name(name: str) -> None:
    if name != REFERENCE and name not in BACKENDS:
        raise ValueError(f"backend must be one of {[REFERENCE, *BACKENDS]}, got {name!r}")


@contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Runs this thread's ops on "reference", "cpu", "triton" or "cuda".

    An op that has a kernel on that back end uses it, or raises with the reason. Other ops choose
    for themselves. A backward pass uses its forward's back end, wherever it is called.
    """
    _check_name(name)
    before, _preference.name = _preference.name, name
    try:
        yield
    finally:
        _preference.name = before


def require(name: str, op: str, x: Tensor) -> None:
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {list(BACKENDS)}, got {name!r}")
    if obstacle := BACKENDS[name].obstacle(op, x):
        raise RuntimeError(f"the {name} back end cannot run this call: {obstacle}")


def wants_reference(x: Tensor) -> bool:
    """For ops whose fused path needs no kernel, and so runs on any device."""
    return _preference.name == REFERENCE or x.dtype == torch.float64 or _is_transformed()


def choose(op: str, x: Tensor, requested: str | None = None, preferred: str | None = None) -> str:
    """The back end for an op whose main input is x. `preferred` acts like `use_backend`."""
    preferred = preferred or _preference.name
    if requested is not None:
        _check_name(requested)
    elif preferred is not None and (preferred == REFERENCE or has_kernel(preferred, op)):
        requested = preferred
    if requested is not None:
        if requested != REFERENCE:
            require(requested, op, x)
        return requested
    for backend in BACKENDS.values():
        if backend.automatic and backend.obstacle(op, x) is None:
            return backend.name
    if not torch.compiler.is_compiling():
        _warn_if_no_kernels(x.device.type)
    return REFERENCE


def has_kernel(name: str, op: str) -> bool:
    return name != REFERENCE and op in BACKENDS[name].ops


def has_kernels(device: str) -> bool:
    return any(backend.device == device and not backend.missing for backend in BACKENDS.values())


def _warn_if_no_kernels(device: str) -> None:
    if not has_kernels(device) and device != "meta" and device not in _warned:
        _warned.add(device)
        reasons = [backend.missing for backend in BACKENDS.values() if backend.device == device]
        because = f" ({reasons[0]})" if reasons else ""
        message = f"scanfuse has no {device} kernels{because}, and runs its slow reference instead"
        warnings.warn(message, stacklevel=4)


@functools.cache
def kernels(name: str) -> Kernels:
    module = importlib.import_module(BACKENDS[name].module)
    return cast(Kernels, module if name == "cpu" else GpuKernels(module))
