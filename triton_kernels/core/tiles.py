"""Strided loads and stores, and the activations, for all the Triton kernels.

A tensor reaches a kernel as the tuple (pointer, *strides), or as None. Offsets are 64-bit.
"""

import collections
import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

LOG2E = tl.constexpr(1.4426950408889634)
LN2 = tl.constexpr(0.6931471805599453)


def strided(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """An axis of length 1 gets the stride 0, and so broadcasts."""
    if tensor is None:
        return None
    return tensor, *(0 if n == 1 else s for n, s in zip(tensor.shape, tensor.stride(), strict=True))


def bare(*tensors: Tensor | None) -> list[tuple[Tensor] | None]:
    """For contiguous tensors, whose offsets a kernel works out itself."""
    return [None if tensor is None else (tensor,) for tensor in tensors]


def fixed(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """For a weight, whose strides may be compiled in."""
    return tensor if tensor is None else (tensor, *map(tl.constexpr, strided(tensor)[1:]))  # type: ignore[index]


def loose(tensor: Tensor | None) -> tuple[Any, ...] | None:
    """For a tensor whose strides vary with the image's size. A kernel calls `tight` on it."""
    return tensor if tensor is None else (tensor, *map(disguised, strided(tensor)[1:]))  # type: ignore[index]


def disguised(count: int) -> int:
    """Triton compiles anew for a tuple's 1s and multiples of 16, and this is neither."""
    return -1 - 2 * count


@triton.jit
def revealed(count: tl.tensor) -> tl.tensor:
    return (-1 - count) >> 1


@triton.jit
def tight(tensor: tl.tuple) -> tl.tuple:
    found = (tensor[0],)
    for axis in tl.static_range(1, len(tensor)):
        found += (revealed(tensor[axis]),)  # type: ignore[assignment]
    return found


@functools.cache
def processors(device: torch.device) -> int:
    """An H100's, where there is no GPU."""
    is_gpu = device.type == "cuda"
    return torch.cuda.get_device_properties(device).multi_processor_count if is_gpu else 132


def power_of_2(at_least: int) -> int:
    return 1 << (int(at_least) - 1).bit_length()


def dot_side(count: int, most: int) -> int:
    """A tile's side for `count` entries; tl.dot takes none under 16."""
    return min(most, max(16, power_of_2(count)))


def launch(
    kernel: Any,
    programs: int,
    *arguments: Any,
    warps: int = 4,
    registers: int = 255,
    stages: int = 1,
    **constants: Any,
) -> None:
    """On a 1D grid, as the other two axes end at 65,535."""
    # Left to itself, NVIDIA's assembler spills a few values to reach a rounder register count.
    limit = {"maxnreg": min(registers, 2048 // warps)} if is_cuda() else {}
    options = {"num_warps": warps, "num_stages": stages, "enable_fp_fusion": True, **limit}
    named = {name: _unpacked(argument) for name, argument in constants.items()}
    Launching.start(kernel, programs, [*map(_unpacked, arguments)], named | options)


def _unpacked(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return strided(argument)
    if hasattr(argument, "_fields"):
        return _terminated(argument._fields)(*map(_unpacked, argument), None)
    return argument


@functools.cache
def _terminated(fields: tuple[str, ...]) -> Any:
    """Triton 3.6 loses the constants inside a nested tuple, unless a None comes after them."""
    return collections.namedtuple("Tensors", [*fields, "end"])


@triton.jit
def origin(tensor: tl.tuple, leading: tl.tuple) -> tl.tensor:
    """Where `tensor[*leading]` starts."""
    pointer = tensor[0]
    for axis in tl.static_range(len(leading)):
        pointer += tl.cast(leading[axis], tl.int64) * tensor[1 + axis]
    return pointer


@triton.jit
def address(tensor: tl.tuple, leading: tl.tuple, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """The matrix `tensor[*leading, rows, columns]`."""
    down = origin(tensor, leading) + rows.to(tl.int64)[:, None] * tensor[1 + len(leading)]
    return down + columns.to(tl.int64)[None, :] * tensor[2 + len(leading)]


@triton.jit
def read(
    tensor: tl.tuple, leading: tl.tuple, rows: tl.tensor, columns: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    return tl.load(address(tensor, leading, rows, columns), mask, other=0.0).to(tl.float32)


@triton.jit
def fresh(index: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`index` itself, as `count` is never negative. The compiler cannot tell, so it makes the
    tiles' addresses anew. Kept across a loop they would spill."""
    return index + (count >> 31) * WIDTH


@triton.jit
def packed(pointer: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Rows of a contiguous matrix."""
    return pointer + rows[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def read_row(tensor: tl.tuple, row: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """`tensor[row, columns]` of a matrix, shaped (1, columns)."""
    pointer = tensor[0] + tl.cast(row, tl.int64) * tensor[1] + columns.to(tl.int64) * tensor[2]
    return tl.load(pointer, mask, other=0.0).to(tl.float32)[None, :]


@triton.jit
def write(
    tensor: tl.tuple,
    leading: tl.tuple,
    rows: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    values: tl.tensor,
) -> None:
    tl.store(address(tensor, leading, rows, columns), values, mask)


@triton.jit
def read_vector(tensor: tl.tuple, columns: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Shaped (1, columns), and zero for None."""
    if tensor is None:
        values = tl.zeros(columns.shape, tl.float32)
    else:
        values = tl.load(tensor[0] + columns.to(tl.int64) * tensor[1], columns < count, other=0.0)
    return values.to(tl.float32)[None, :]


@triton.jit
def read_matrix(
    tensor: tl.tuple,
    leading: tl.tuple,
    rows: tl.tensor,
    height: tl.tensor,
    columns: tl.tensor,
    width: tl.tensor,
) -> tl.tensor:
    return read(
        tensor, leading, rows, columns, (rows < height)[:, None] & (columns < width)[None, :]
    )


@triton.jit
def product(a: tl.tensor, b: tl.tensor, EXACT: tl.constexpr = True) -> tl.tensor:
    """To float32's accuracy. NVIDIA's "ieee" form holds both operands in registers, and spills."""
    return tl.dot(a, b, input_precision=("tf32x3" if EXACT else "tf32") if is_cuda() else "ieee")


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    e = tl.exp2(tl.abs(x) * -LOG2E)
    return tl.where(x >= 0, 1.0, e) / (1.0 + e)


@triton.jit
def _normal_tail(x: tl.tensor) -> tl.tensor:
    """Φ(−|x|), within 2e-8 before rounding, in a third of erf's instructions. The polynomial is a
    minimax fit of its logarithm, and falls for ever."""
    a = tl.abs(x)
    high = -0.000191692402 + a * (-0.000161299113 + a * (3.37390659e-05 + a * -2.33506504e-06))
    low = -1.15110604 + a * (-0.459198283 + a * (-0.0525336061 + a * (0.00712685275 + a * high)))
    return tl.exp2(a * low - 1.0)


@triton.jit
def normal_mass(x: tl.tensor) -> tl.tensor:
    tail = _normal_tail(x)
    return tl.where(x > 0, 1.0 - tail, tail)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) - tl.abs(x) * _normal_tail(x)


@triton.jit
def gelu_slope(x: tl.tensor) -> tl.tensor:
    return normal_mass(x) + x * 0.3989422804014327 * tl.exp2(x * x * (-0.5 * LOG2E))


@triton.jit
def softplus(x: tl.tensor) -> tl.tensor:
    """max(x, 0) + log1p(e), with the polynomial of csrc/common/activations.h."""
    e = tl.exp2(tl.abs(x) * -LOG2E)
    tail = 0.177452406 + e * (-0.107681701 + e * (0.0440896232 + e * -0.0085392061))
    ratio = 0.999999806 + e * (-0.499974054 + e * (0.332754797 + e * (-0.244954625 + e * tail)))
    return tl.maximum(x, 0.0) + e * ratio


class Launching:
    """A back end puts its own `start` here, to see the launches."""

    @staticmethod
    def start(kernel: Any, programs: int, arguments: list[Any], named: dict[str, Any]) -> Any:
        return kernel[(programs,)](*arguments, **named)
