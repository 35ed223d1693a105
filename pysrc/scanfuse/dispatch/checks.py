"""Argument checks. The kernels take raw pointers, so nothing unchecked may reach one."""

from typing import Any

import torch
from torch import Tensor

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
ALL_DTYPES = (*KERNEL_DTYPES, torch.float64)

# An axis has a size, or a name where any size will do.
Shape = tuple[int | str, ...]


def _fits(actual: torch.Size, shape: Shape) -> bool:
    if len(actual) != len(shape):
        return False
    for size, wanted in zip(actual, shape):  # noqa: B905 (a plain loop is faster)
        if not isinstance(wanted, str) and size != wanted:
            return False
    return True


def _spell(shape: Any) -> str:
    return "(" + ", ".join([str(size) for size in shape]) + ")"


def check(
    name: str,
    tensor: Any,
    *shapes: Shape,
    like: Tensor | None = None,
    dtypes: tuple[torch.dtype, ...] | None = None,
    optional: bool = False,
) -> None:
    """Checks that a tensor has one of the shapes, and can be used with the main input `like`."""
    if not isinstance(tensor, Tensor):
        if optional and tensor is None:
            return
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if dtypes is None:
        dtypes = ALL_DTYPES if like is None or like.dtype == torch.float64 else KERNEL_DTYPES
    if tensor.dtype not in dtypes:
        names = ", ".join([str(dtype).removeprefix("torch.") for dtype in dtypes])
        real = "be real, with" if tensor.is_complex() else "have"
        raise TypeError(f"{name} must {real} one of the dtypes {names}, got {tensor.dtype}")
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, got {tensor.layout}")
    if like is not None and tensor.device != like.device:
        raise ValueError(f"{name} must be on {like.device}, like the input, got {tensor.device}")
    actual = tensor.shape
    for shape in shapes:
        if actual == shape or _fits(actual, shape):
            return
    wanted = " or ".join([_spell(shape) for shape in shapes])
    raise ValueError(f"{name} must have shape {wanted}, got {_spell(actual)}")


def are_tensors(main: Any, *others: Any) -> bool:
    """Whether the arguments can reach a registered op, which checks all else itself."""
    return isinstance(main, Tensor) and all([t is None or isinstance(t, Tensor) for t in others])  # noqa: C419


def has_values(tensor: Tensor) -> bool:
    """Whether a check may read them."""
    return not torch.compiler.is_compiling() and not tensor.is_meta


def check_positive(name: str, count: Any) -> None:
    if type(count) is int and count > 0:
        return
    traced = isinstance(count, Tensor) and torch.jit.is_tracing()  # where sizes are tensors
    if isinstance(count, bool) or not (traced or isinstance(count, int | torch.SymInt)):
        raise TypeError(f"{name} must be an integer, got {type(count).__name__}")
    if count < 1:
        raise ValueError(f"{name} must be at least 1, got {count}")


def check_pair(name: str, pair: Any) -> None:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{name} must be a pair of integers, got {pair!r}")
    for count in pair:
        check_positive(f"each of {name}", count)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, got {value!r}")


def check_map(name: str, x: Any, channels: int | str = "channels") -> None:
    """A (batch, channels, H, W) tensor in which only the batch may be empty."""
    check(name, x, ("batch", channels, "H", "W"))
    _, depth, height, width = x.shape
    if depth == 0 or height == 0 or width == 0:
        raise ValueError(f"{name} must have at least one channel and pixel, got {_spell(x.shape)}")


def check_beside(name: str, other: Any, x: Tensor, channels: int | str) -> None:
    """An optional map with the batch and size of x."""
    if other is not None:
        batch, _, height, width = x.shape
        check(name, other, (batch, channels, height, width), like=x)


def check_matrix(name: str, weight: Any, outputs: int | str, inputs: int, like: Tensor) -> int:
    """The weight of a 1×1 convolution, with or without its two last axes. Returns its outputs."""
    if isinstance(weight, Tensor) and weight.shape[1:] in ((inputs, 1, 1), (inputs,)):
        rows = weight.shape[0]
        if rows > 0 and (isinstance(outputs, str) or rows == outputs):
            check(name, weight, weight.shape, like=like)
            return rows
    check(name, weight, (outputs, inputs), (outputs, inputs, 1, 1), like=like)
    raise ValueError(f"the first axis of {name} must be at least 1, got 0")


def as_affine(name: str, pair: Any) -> tuple[Any, Any]:
    if pair is None:
        return None, None
    if not isinstance(pair, tuple | list) or len(pair) != 2 or pair[0] is None:
        raise TypeError(f"{name} must be a (weight, bias) pair or None, got {type(pair).__name__}")
    return pair[0], pair[1]
