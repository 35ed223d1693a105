"""Which precision an op computes in: what plain PyTorch would use in the same place."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from scanfuse.backends.signatures import Operands, Product
from scanfuse.dispatch.torch_private import tree_map

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def mixed(device: torch.device, precision: str) -> contextlib.AbstractContextManager[Any]:
    """Autocast, unless the precision is "float32"."""
    if precision == "float32":
        return contextlib.nullcontext()
    return torch.autocast(device.type, PRECISIONS[precision])


def is_autocast(x: Tensor) -> bool:
    device = "cpu" if x.is_cpu else x.device.type
    return device != "meta" and torch.is_autocast_enabled(device)


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    return torch.get_autocast_dtype(x.device.type) if is_autocast(x) else None


def operands(autocast: torch.dtype | None, x: Tensor, product: Product) -> Operands:
    """The narrowest type that a kernel may round the operands of a product to."""
    dtype = autocast or x.dtype
    if dtype in (torch.bfloat16, torch.float16):
        return "bfloat16" if dtype == torch.bfloat16 else "float16"
    library: Any = torch.backends.cudnn if product == "conv" else torch.backends.cuda
    library = getattr(library, product)
    return "tf32" if not x.is_cpu and library.fp32_precision == "tf32" else "float32"


def as_autocast_would(x: Tensor) -> Tensor:
    """A convolution's input on a GPU. Its result then has autocast's type, as torch's own has."""
    dtype = None if x.is_cpu else autocast_dtype(x)
    return x if dtype is None else x.to(dtype)


def like(x: Tensor, *arguments: Any) -> list[Any]:
    """The arguments, with each floating tensor in x's dtype."""
    return _cast(arguments, x.dtype)


def _cast(arguments: Any, dtype: torch.dtype) -> list[Any]:
    def differs(a: Any) -> bool:
        return isinstance(a, Tensor) and a.dtype != dtype and a.is_floating_point()

    return [a.to(dtype) if differs(a) else a for a in arguments]


def compute_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def without_autocast(x: Tensor) -> contextlib.AbstractContextManager[Any]:
    if is_autocast(x):
        return torch.autocast(x.device.type, enabled=False)
    return contextlib.nullcontext()


def in_full_precision(function: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
    """Calls a plain PyTorch function on float32 (or float64) tensors, outside autocast."""
    with without_autocast(x):
        return function(*_cast((x, *arguments), compute_dtype(x)))


class _Reference(threading.local):
    widens = True


_reference = _Reference()


@contextlib.contextmanager
def unwidened() -> Iterator[None]:
    """Inside, the references follow their input's type and autocast, as a user's own plain PyTorch
    would. That makes them fair baselines. Scans and FFTs stay in float32, as published."""
    before, _reference.widens = _reference.widens, False
    try:
        yield
    finally:
        _reference.widens = before


def as_reference(function: Callable[..., Any], x: Tensor, *arguments: Any) -> Any:
    if _reference.widens:
        return in_full_precision(function, x, *arguments)
    if not is_autocast(x):
        arguments = tree_map(lambda argument: like(x, argument)[0], arguments)
    return function(x, *arguments)
