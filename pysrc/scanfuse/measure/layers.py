"""Runs a module in stretches, which are cut wherever a submodule starts or ends."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse.dispatch.torch_private import tree_leaves, tree_map
from scanfuse.nn.watching import unfused_layers, watch


def tensors_in(values: object) -> list[Tensor]:
    """A dry run asks this several times for each op, so the usual cases come first."""
    if isinstance(values, Tensor):
        return [values]
    if isinstance(values, tuple | list):
        return [t for v in values if not isinstance(v, int | float | None) for t in tensors_in(v)]
    return [t for t in tree_leaves(values) if isinstance(t, Tensor)]


def without_data(x: Tensor) -> Tensor:
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


def departures(unfused: Mapping[str, str]) -> list[str]:
    return [f"{layer} left the fused path: {reason}" for layer, reason in unfused.items()]


@contextlib.contextmanager
def on_twins(
    module: nn.Module, arguments: Any, twin_of: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Any, list[Tensor]]]:
    """Inside, each submodule has a copy of its attributes, with a twin in place of each tensor. So
    a run leaves no statistic, gradient or cache behind. Gives the arguments with twins too, and
    all the twins."""
    parts, twins = [(part, vars(part)) for part in module.modules()], {}

    def replace(x: object) -> object:
        if isinstance(x, Tensor) and id(x) not in twins:
            if nn.parameter.is_lazy(x):
                raise ValueError("the module has lazy parameters: call it once before its profile")
            wrap = nn.Parameter if isinstance(x, nn.Parameter) else Tensor.requires_grad_
            twins[id(x)] = wrap(twin_of(x), x.requires_grad)
        return twins.get(id(x), x)

    try:
        for part, attributes in parts:
            part.__dict__ = tree_map(replace, attributes)
        yield tree_map(replace, arguments), [*twins.values()]
    finally:
        for part, attributes in parts:
            part.__dict__ = attributes


class _Cutter:
    def __init__(self, ended: Callable[[str], None], depth: int) -> None:
        self.ended, self.depth, self.layer = ended, depth, "(start)"
        self.active: list[str] = []
        self.marked: dict[object, str] = {}

    def switch(self, layer: str) -> None:
        self.ended(self.layer)
        self.layer = layer

    def mark_backward(self, values: object) -> None:
        """The gradient of what the stretch has just made starts that stretch's backward pass."""
        label = f"{self.layer} backward"
        for tensor in tensors_in(values):
            if tensor.grad_fn and self.marked.setdefault(tensor.grad_fn, label) is label:
                tensor.register_hook(lambda _: self.switch(label))

    def enter(self, name: str, inputs: object) -> None:
        self.mark_backward(inputs)
        self.active.append(".".join(name.split(".")[: self.depth]))
        self.switch(self.active[-1])

    def leave(self, _: str, outputs: object) -> None:
        self.mark_backward(outputs)
        name = self.active.pop()
        self.switch(self.active[-1] if self.active else f"(after {name})")


def run_in_stretches(
    module: nn.Module,
    inputs: tuple[object, ...],
    keywords: Mapping[str, object],
    train: bool,
    depth: int,
    ended: Callable[[str], None],
) -> dict[str, str]:
    """Calls `ended(layer)` after each stretch, in the backward pass too, which leaves gradients.
    Returns the layers that left the fused path, each with the reason."""
    if depth < 1:
        raise ValueError(f"depth must be at least 1, got {depth}")
    cutter = _Cutter(ended, depth)
    with (
        watch(module, cutter.enter, cutter.leave),
        unfused_layers(module) as unfused,
        torch.set_grad_enabled(train),
    ):
        outputs = module(*inputs, **keywords)
        if train:
            cutter.mark_backward(outputs)
            cutter.marked.clear()
            total = sum(y.float().mean() for y in tensors_in(outputs) if y.requires_grad)
            if not isinstance(total, Tensor):
                raise ValueError("train needs a parameter or an input that requires a gradient")
            del outputs
            with torch.autocast(total.device.type, enabled=False):
                total.backward()
        cutter.switch("")
    return unfused
