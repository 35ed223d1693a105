"""Sees each op that torch dispatches on meta tensors, and steps into ours."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from scanfuse.dispatch.registry import OPS
from scanfuse.dispatch.torch_private import (
    OpOverload,
    TorchDispatchMode,
    decomposition,
    is_mutating,
)
from scanfuse.measure.dry_run import costs
from scanfuse.measure.dry_run.shapes import results_of
from scanfuse.measure.layers import tensors_in

BLOCK = 512  # torch's GPU allocator deals bytes in multiples of this
type Kind = Literal["own", "product", "transform", "reduction", "elementwise", "wait"]


@dataclass
class Event:
    name: str
    kind: Kind
    bytes: int = 0
    flops: int = 0  # of products
    operands: str = "float32"
    note: Any = None  # of a copy: (from dtype, to dtype, elements)


class OwnLaunch(NamedTuple):
    kernel: Any  # Triton's, or the name of a launcher in the CUDA module
    grid: Any  # Triton's
    arguments: Mapping[Any, Any]  # by name for Triton, with its options; by position for CUDA


def _kind(op: OpOverload, name: str) -> Kind:
    if name.startswith(("convolution", "_scaled_dot")) or name.rstrip("_").endswith(("mm", "mv")):
        return "product"
    if name.startswith("_fft"):
        return "transform"
    reduces = any(word in name for word in ("sum", "mean", "norm", "max", "var", "std", "pool"))
    return "reduction" if reduces and torch.Tag.pointwise not in op.tags else "elementwise"


def _further_launches(name: str, args: Sequence[Any], result: Any) -> list[Event]:
    """What torch does in kernels of its own after calling cuFFT or cuDNN."""
    if name.startswith("_fft") and args[2]:
        return [Event("mul_ (normalisation)", "elementwise", 2 * costs.size(result))]
    if name == "convolution" and args[2] is not None and not costs.is_depthwise(name, args):
        return [Event("add_ (bias)", "elementwise", 2 * costs.size(result))]
    if name == "convolution_backward" and args[-1][2]:
        return [Event("sum (bias)", "reduction", costs.size(args[0]))]
    return []


def allocated(x: Tensor) -> int:
    return -(-x.untyped_storage().nbytes() // BLOCK) * BLOCK


class Meter(TorchDispatchMode):
    def __init__(self, on_launch: Callable[[OwnLaunch], object]) -> None:
        super().__init__()
        self.on_launch, self.live = on_launch, 0
        self.flops = 0  # as FlopCounterMode counts them
        self.asked: list[str] = []  # the operand types that the running op has asked for
        self.directions, self.transform_flops = 1, 0  # likewise of that op
        self.verdict = False  # what a condition will turn out to be: `all` holds, `any` does not
        self.restart()

    def restart(self) -> None:
        self.events: list[Event] = []
        self.peak = self.live

    def wait(self, name: str) -> None:
        self.events.append(Event(name, "wait"))

    def launch(self, launch: OwnLaunch, stated_bytes: int | None = None) -> None:
        name = getattr(launch.kernel, "__name__", launch.kernel)
        moved = stated_bytes or costs.own_bytes(launch.arguments, self.directions)
        self.events.append(Event(name, "own", moved, note=self.on_launch(launch)))

    def allocate(self, x: Tensor) -> None:
        self.live += allocated(x)
        self.peak = max(self.peak, self.live)
        weakref.finalize(x.untyped_storage(), self._free, allocated(x))

    def _free(self, size: int) -> None:
        self.live -= size

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        given = [x for x in tensors_in((*args, *kwargs.values())) if x.is_meta]
        if op.namespace == "scanfuse" and given:
            return self._step_into(name, args)
        if given and (composite := decomposition(op)):  # as in an op of ours, or in inference mode
            with self:
                return composite(*args, **kwargs)
        if given and (answer := self._to_host(op, name, args, kwargs)) is not None:
            self.wait(name)
            return answer
        result = results_of(op, args, kwargs) if given else op(*args, **kwargs)
        results = [y for y in tensors_in(result) if y.is_meta]
        known = {id(x.untyped_storage()) for x in given}
        fresh = [y for y in results if id(y.untyped_storage()) not in known]
        for y in fresh:
            self.allocate(y)
        if is_mutating(op) and torch.Tag.inplace_view not in op.tags:
            fresh = results or given[:1]
        if any(y.numel() for y in fresh) and "empty" not in name:
            self._count(op, name, args, kwargs, result, fresh)
        return result

    def _to_host(self, op: OpOverload, name: str, args: Sequence[Any], kwargs: Any) -> Any:
        """What the host would get, with zeros for data."""
        if name == "_local_scalar_dense":
            is_condition = args[0].dtype == torch.bool
            return self.verdict if is_condition else torch.zeros((), dtype=args[0].dtype).item()
        if name in ("equal", "allclose"):
            return True
        if name == "_to_copy" and kwargs.get("device", args[0].device).type != "meta":
            return torch.zeros(
                args[0].shape, dtype=kwargs.get("dtype", args[0].dtype), device="cpu"
            )
        return args[0].zero_() if name == "copy_" and not args[0].is_meta else None

    def _count(
        self, op: OpOverload, name: str, args: Any, kwargs: Any, result: Any, written: list[Tensor]
    ) -> None:
        read = tensors_in((args, [value for key, value in kwargs.items() if key != "out"]))
        if name in ("_to_copy", "copy_") and not read[-1].is_meta:
            return self.wait("copy from the host")
        if name in ("all", "any"):
            self.verdict = name == "all"
        if name in ("_fft_r2c", "_fft_c2r"):
            signal = args[0] if name == "_fft_r2c" else result
            self.transform_flops += costs.transform_flops(signal.shape, args[1])
        event = Event(name, _kind(op, name), costs.torch_bytes(name, read, written))
        self.flops += (flops := costs.torch_flops(name, args, kwargs, result))
        if flops and not costs.is_depthwise(name, args):
            event.flops, event.operands = flops, costs.torch_operands(name, read[0])
        if name in ("_to_copy", "copy_"):
            event.note = read[-1].dtype, written[0].dtype, read[-1].numel()
        self.events.append(event)
        self.events += _further_launches(name, args, result)

    def _step_into(self, name: str, flat: Sequence[Any]) -> Any:
        """Of the op's multiply-adds, those that torch has not made are its own kernels'. They have
        the operand type that the op first asks for; a scan's are float32."""
        op, first, before = OPS[name], len(self.events), self.flops
        named, is_scan = op.inputs.named(flat), op.kernel.startswith("scan")
        self.asked, self.transform_flops = [], 0
        if is_scan:
            self.directions = max((len(x) for x in tensors_in(flat[3:]) if x.ndim == 3), default=1)
            self.directions = self.directions if "2d" in name else 1
        with torch.autocast("meta", enabled=False), self:
            results = op.run(*flat)
        events, self.directions = self.events[first:], 1
        total = 2 * op.count(named)
        left, self.flops = total - self.transform_flops - (self.flops - before), before + total
        if left > 0 and (own := [event for event in events if event.kind == "own"]):
            largest = max(own, key=lambda event: event.bytes)
            largest.flops = left
            largest.operands = self.asked[0] if self.asked and not is_scan else "float32"
        return results
