"""What checks, tests and benchmarks know of an op."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

Shape = tuple[int, int, int, int]  # (batch, channels, H, W)
SMALL = (2, 20, 5, 7)
BOTH_WAYS = False, True


class Tolerance(NamedTuple):
    """Of `‖result − exact‖ / ‖exact‖` in float32, for each output and each gradient by itself."""

    outputs: float = 2e-5
    gradients: float = 1e-4

    def of(self, name: str) -> float:
        return self.outputs if name.startswith("output") else self.gradients

    def in_dtype(self, dtype: torch.dtype) -> "Tolerance":
        """One rounding errs by about a fifth of eps."""
        eps = torch.finfo(dtype).eps
        return Tolerance(max(self.outputs, eps), max(self.gradients, 2 * eps))


@dataclass
class Call:
    family: str  # the kernel that a back end needs for it
    function: Callable[..., Any]
    tensors: dict[str, Tensor]
    tolerance: Tolerance = field(default_factory=Tolerance)
    rounds_inside: bool = False  # whether even the CPU keeps inner maps in the input's dtype

    def run(self, tensors: dict[str, Tensor] | None = None) -> list[Tensor]:
        result = self.function(**(self.tensors if tensors is None else tensors))
        return list(result) if isinstance(result, tuple) else [result]


type Draw = Callable[..., Call]  # takes a shape, and the op's own settings


@dataclass(frozen=True)
class Workload:
    """A standard case of `scanfuse bench NAME`."""

    name: str
    note: str
    shape: Shape
    settings: Mapping[str, Any] = field(default_factory=dict)
    draw: Draw | None = None  # in place of the op's own, to time its layer
    training: Sequence[bool] = (False,)
    cpu_batch: int | None = None
    is_large: bool = False  # and so left out of a small run
    states: int = 0  # per input value, of a scan


@dataclass(frozen=True)
class Record:
    draw: Draw
    checked: Mapping[str, Mapping[str, Any]]  # settings, by the name that `scanfuse check` prints
    choices: Mapping[str, Sequence[Any]]  # that property tests draw each setting from
    workloads: Sequence[Workload]


RECORDS: dict[str, Record] = {}


def record[F: Draw](
    *workloads: Workload,
    checked: Mapping[str, Mapping[str, Any]] | None = None,
    **choices: Sequence[Any],
) -> Callable[[F], F]:
    """For a function that draws a call of an op."""

    def decorate(draw: F) -> F:
        RECORDS[draw.__name__] = Record(draw, checked or {draw.__name__: {}}, choices, workloads)
        return draw

    return decorate


def random_map(shape: Shape, channels: int | None = None) -> Tensor:
    return torch.randn(shape[0], *shape[2:], channels or shape[1]).permute(0, 3, 1, 2)


def random_weight(*shape: int, inputs: int | None = None) -> Tensor:
    return torch.randn(shape) / math.sqrt(inputs or math.prod(shape[1:]))


def random_affine(channels: int) -> dict[str, Tensor]:
    return {"scale": torch.rand(channels) + 0.5, "shift": torch.randn(channels)}


class Applied(nn.Module):
    def __init__(self, layer: nn.Module, how: Callable[..., Tensor]) -> None:
        super().__init__()
        self.layer, self.how = layer, how

    def forward(self, **tensors: Tensor) -> Tensor:
        return self.how(self.layer, **tensors)


def layer(
    kind: Callable[..., nn.Module], how: Callable[..., Tensor] = lambda m, x: m(x), **settings: Any
) -> Draw:
    def draw(shape: Shape, **more: Any) -> Call:
        return Call("", Applied(kind(shape[1], **settings | more), how), {"x": torch.randn(shape)})

    return draw
