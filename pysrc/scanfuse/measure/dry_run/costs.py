"""The bytes and the product FLOPs of one launch.

A launch moves each tensor that it reads or writes once, and a broadcast axis for free. A call of
cuDNN, cuBLAS or cuFFT is one launch, and its workspace is not counted.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from scanfuse.dispatch.precision import operands
from scanfuse.measure.layers import tensors_in

# These take nothing from their first argument but its shape and type.
BLIND = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_"}
# These touch no more of their first argument than they have results, or values to put there.
GATHERS = {"index", "index_select", "gather", "embedding", "take"}
SCATTERS = {"index_put_", "index_add_", "index_copy_", "scatter_", "scatter_add_"}


def size(x: Tensor) -> int:
    sides = (side for side, stride in zip(x.shape, x.stride(), strict=True) if stride or not side)
    return math.prod(sides) * x.element_size()


def torch_bytes(name: str, arguments: Sequence[Tensor], results: Sequence[Tensor]) -> int:
    read, written = [size(x) for x in arguments], sum(map(size, results))
    if name in BLIND or name.endswith("_like") or name.startswith("new_"):
        read = read[1:]
    elif name in GATHERS:
        read[0] = min(read[0], written)
    elif name in SCATTERS:
        read[0] = written = min(written, read[-1])
    return sum(read) + written


def torch_flops(name: str, arguments: Sequence[Any], keywords: Any, result: Any) -> int:
    formula = flop_registry.get(getattr(torch.ops.aten, name.removesuffix("_"), None))
    if formula is None:
        return 0
    shapes = {key: value for key, value in keywords.items() if key != "out"}
    return formula(*(a for a in arguments if type(a) is not torch.dtype), **shapes, out_val=result)


def is_depthwise(name: str, arguments: Sequence[Any]) -> bool:
    """Such a convolution is no product, as it sums over no channels."""
    weight, groups = {"convolution": (1, 8), "convolution_backward": (2, 9)}.get(name, (0, 0))
    return bool(groups) and arguments[groups] > 1 and arguments[weight].shape[1] == 1


def torch_operands(name: str, x: Tensor) -> str:
    if x.dtype in (torch.float64, torch.complex128):
        return "float64"
    return operands(None, x, "conv" if name.startswith("convolution") else "matmul")


def transform_flops(shape: Sequence[int], axes: Sequence[int]) -> int:
    """As the ops count a real FFT."""
    points = math.prod(shape[axis] for axis in axes)
    return round(2.5 * math.prod(shape) * math.log2(points))


def _fields(arguments: Mapping[Any, Any]) -> Iterator[tuple[Any, Any]]:
    for name, value in arguments.items():
        yield name, value
        if hasattr(value, "_asdict"):
            yield from _fields(value._asdict())


def own_bytes(arguments: Mapping[Any, Any], directions: int) -> int:
    """Each tensor argument once. In a scan of several directions, a sequence (batch, 1, L, D) that
    they share counts once for each of those in the launch, which `directions` among its arguments
    gives if they are not all there."""
    count = dict(_fields(arguments)).get("directions", directions)

    def passes(x: Tensor) -> float:
        if x.ndim != 4 or directions == 1:
            return 1
        is_shared = x.shape[1] == 1 or x.stride(1) == 0
        return count if is_shared else count / directions if x.shape[1] == directions else 1

    return round(sum(size(x) * passes(x) for x in tensors_in(arguments)))
