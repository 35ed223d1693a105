"""Calls to count. They are made on meta tensors, so any size costs nothing."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse.measure.bench import cases as bench

type Call = tuple[Callable[[], Any], list[Tensor]]  # and what it has gradients for
BOTH = "triton", "cuda"
DEFAULT, DEFAULT_AND_CUDA = ("default",), ("default", "cuda")


@dataclass(frozen=True)
class Case:
    """`make(dtype)` runs with "meta" as the default device."""

    title: str
    make: Callable[[torch.dtype], Call]
    backends: tuple[str, ...] = DEFAULT
    dtype: torch.dtype = torch.float32
    autocast: torch.dtype | None = None
    training: bool = False
    warm: bool = False  # whether a first call goes uncounted

    def __str__(self) -> str:
        kinds = [f"{self.dtype}"] * (self.dtype != torch.float32)
        kinds += [f"{self.autocast} autocast"] * bool(self.autocast) + ["training"] * self.training
        return ", ".join([self.title, *kinds]).replace("torch.", "")

    def trained(self) -> "Case":
        return dataclasses.replace(self, training=True)

    def half(self) -> "Case":
        return dataclasses.replace(self, dtype=torch.bfloat16)

    def mixed(self) -> "Case":
        return dataclasses.replace(self, autocast=torch.bfloat16)

    def every_way(self) -> list["Case"]:
        return [self, self.trained(), self.half(), self.mixed().trained()]


def channels_last(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last)


def layer(
    title: str,
    module: Callable[[], nn.Module],
    shape: tuple[int, ...],
    call: Callable[[Any, Tensor], Any] = lambda module, x: module(x),
    **settings: Any,
) -> Case:
    """A module on one channels-last map, which gets a gradient unless it is an image."""

    def make(dtype: torch.dtype) -> Call:
        made, x = module().to(dtype), channels_last(shape, dtype)
        return lambda: call(made, x), [*made.parameters(), *[x] * (shape[1] != 3)]

    return Case(f"{title} {shape[0]}×{shape[1]}×{shape[3]}x{shape[2]}", make, **settings)


def of_bench(case: bench.Case, backends: tuple[str, ...] = DEFAULT) -> Case:
    """A case of `scanfuse bench`, whose call holds its own backward pass."""

    def make(_: torch.dtype) -> Call:
        return case.contenders(torch.device("meta"))[bench.OURS](case.shape), []

    return Case(str(case), make, backends)
