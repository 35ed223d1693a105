"""Which back end can run a call, and why not. A kernel is named as in `Kernels`."""

import dataclasses
import functools
import importlib
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from scanfuse.backends import cpu, obstacles
from scanfuse.backends.preference import preference, preferring
from scanfuse.backends.signatures import KERNEL_NAMES, Kernels, OperandRule
from scanfuse.dispatch.torch_private import constant, is_transformed

REFERENCE = "reference"
TRITON_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


@dataclasses.dataclass(frozen=True)
class Backend:
    name: str  # of its module here, which is imported at first use
    device: str
    missing: str | None  # why it is not installed
    automatic: bool = True

    def obstacle(self, kernel: str, x: Tensor) -> str | None:
        if self.missing:
            return self.missing
        if ("cpu" if x.is_cpu else x.device.type) != self.device:
            return f"it takes {self.device} tensors, and this one is on {x.device}"
        if self.device == "cuda" and (reason := obstacles.on_card(self.name, x.device.index)):
            return reason
        if x.dtype == torch.float64:
            return "float64 runs only on the reference"
        return None if has_kernel(self.name, kernel) else f"it has no kernel for {kernel}"

    def why_unavailable(self) -> str | None:
        if self.missing or self.device != "cuda":
            return self.missing
        if not torch.cuda.is_available():
            return "torch sees no GPU"
        return obstacles.on_card(self.name, torch.cuda.current_device())


# In order of preference.
BACKENDS = {
    "cpu": Backend("cpu", "cpu", cpu.MISSING),
    "triton": Backend(
        "triton",
        "cpu" if TRITON_INTERPRETED else "cuda",
        obstacles.triton_missing(),
        automatic=not TRITON_INTERPRETED,
    ),
    "cuda": Backend("cuda", "cuda", obstacles.cuda_missing()),
}
# Exceptions to that order. Until both are timed, the one with the ledger's lower estimate leads.
FIRST_CHOICES = {"scan_forward": ("cuda",)}
_TRANSFORMED = "torch.func, forward-mode derivatives and ONNX export run only on the reference"
_warned: set[str] = set()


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
    with preferring(name):
        yield


@contextmanager
def pretend_gpu(name: str) -> Iterator[None]:
    """Lets the GPU back ends take meta tensors, and prefers one. It holds for the whole process."""
    real = BACKENDS.copy()
    for gpu in ("triton", "cuda"):
        BACKENDS[gpu] = dataclasses.replace(real[gpu], device="meta", automatic=True)
    try:
        with use_backend(name):
            yield
    finally:
        BACKENDS.update(real)


def require(name: str, kernel: str, x: Tensor) -> None:
    if name not in BACKENDS:
        raise ValueError(f"backend must be one of {list(BACKENDS)}, got {name!r}")
    if obstacle := BACKENDS[name].obstacle(kernel, x):
        raise RuntimeError(f"the {name} back end cannot run this call: {obstacle}")


def wants_reference(x: Tensor) -> bool:
    """For ops whose fused path needs no kernel, and so runs on any device."""
    return preference() == REFERENCE or x.dtype == torch.float64 or is_transformed()


def choose(kernel: str, x: Tensor, requested: str | None = None, prefer: str | None = None) -> str:
    """The back end for an op whose main input is x. `prefer` acts like `use_backend`."""
    prefer = prefer or preference()
    if requested is not None:
        _check_name(requested)
    elif prefer and (prefer == REFERENCE or BACKENDS[prefer].missing or has_kernel(prefer, kernel)):
        requested = prefer
    if requested == REFERENCE or (requested is None and is_transformed()):
        return REFERENCE
    if requested is not None:
        require(requested, kernel, x)
        if is_transformed():
            raise RuntimeError(f"the {requested} back end cannot run this call: {_TRANSFORMED}")
        return requested
    for name in BACKENDS if x.is_cpu else (*FIRST_CHOICES.get(kernel, ()), *BACKENDS):
        if BACKENDS[name].automatic and BACKENDS[name].obstacle(kernel, x) is None:
            return name
    if not torch.compiler.is_compiling():
        _warn_if_no_kernels(x.device.type)
    return REFERENCE


def has_kernels(device: str) -> bool:
    return any(b.device == device and not b.why_unavailable() for b in BACKENDS.values())


def _warn_if_no_kernels(device: str) -> None:
    if device != "meta" and device not in _warned and not has_kernels(device):
        _warned.add(device)
        reasons = [str(b.why_unavailable()) for b in BACKENDS.values() if b.device == device]
        because = f" ({'; '.join(reasons)})" if reasons else ""
        message = f"scanfuse has no {device} kernels{because}, and runs its slow reference instead"
        warnings.warn(message, stacklevel=5)


@functools.cache
def _binder(name: str) -> Callable[[OperandRule], Kernels]:
    return Kernels if name == REFERENCE else importlib.import_module(f"{__name__}.{name}").bind


def kernels(name: str, operands: OperandRule = lambda x, product: "float32") -> Kernels:
    """The reference has none."""
    return _binder(name)(operands)


@functools.cache
def kernel_names(name: str) -> frozenset[str]:
    """Those that a back end declares; none if it is not installed."""
    if name != REFERENCE and BACKENDS[name].missing:
        return frozenset()
    return frozenset(filter(kernels(name).has, KERNEL_NAMES))


@constant
def has_kernel(name: str, kernel: str) -> bool:
    return kernel in kernel_names(name)
