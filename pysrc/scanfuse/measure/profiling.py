"""The time and true peak memory of a module, in total and per layer."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn

from scanfuse.measure.arithmetic import multiply_adds
from scanfuse.measure.dry_run import DryRun, count_without_data
from scanfuse.measure.layers import departures, on_twins, run_in_stretches, tensors_in
from scanfuse.runtime import memory, processes
from scanfuse.runtime.tables import giga, table


@dataclass
class Stretch:
    layer: str
    seconds: float
    peak_bytes: int
    multiply_adds: int | None = None


@dataclass
class Profile:
    """Bytes are counted above `resident_bytes`, which were in use at the start: the inputs and
    weights, and on a CPU also Python and its libraries. `unfused` names the layers that left the
    fused path, each with the reason."""

    seconds: float
    peak_bytes: int
    resident_bytes: int
    layers: list[Stretch] = field(default_factory=list)
    timeline: list[Stretch] = field(default_factory=list)
    unfused: dict[str, str] = field(default_factory=dict)
    multiply_adds: int | None = None

    def __str__(self) -> str:
        rows = [
            [
                s.layer,
                f"{s.seconds * 1e3:,.1f} ms",
                memory.spell(s.peak_bytes),
                giga(s.multiply_adds),
            ]
            for s in (
                *self.layers,
                Stretch("total", self.seconds, self.peak_bytes, self.multiply_adds),
            )
        ]
        return "\n".join(
            [
                table(["layer", "time", "peak memory", "G multiply-adds"], rows),
                *departures(self.unfused),
                f"The peak is above the {memory.spell(self.resident_bytes)} in use at the start.",
            ]
        )


class _Gauge:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.timeline: list[Stretch] = []
        memory.release_freed()
        self.resident = memory.in_use(device)
        self._restart()

    def _restart(self) -> None:
        memory.reset_peak(self.device)
        self.began = time.perf_counter()

    def read(self, layer: str) -> None:
        processes.synchronise(self.device)
        seconds, peak = time.perf_counter() - self.began, memory.peak(self.device) - self.resident
        self.timeline.append(Stretch(layer, seconds, max(0, peak)))
        self._restart()


def _twin(x: Tensor) -> Tensor:
    """A run may write to its inputs and buffers, so those are copied, gaps and all."""
    if isinstance(x, nn.Parameter):
        return x.detach()
    if type(x) is not Tensor or x.layout != torch.strided:
        return x.detach().clone()
    return x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())


@contextlib.contextmanager
def _undone(module: nn.Module, arguments: Any, device: torch.device) -> Iterator[Any]:
    """Gives the arguments for a run that leaves nothing changed."""
    with (
        torch.random.fork_rng([device] if device.type == "cuda" else []),
        on_twins(module, arguments, _twin) as (given, _),
    ):
        yield given


@overload
def profile(module: nn.Module, *inputs: Any, dry_run: Literal[True], **keywords: Any) -> DryRun: ...
@overload
def profile(module: nn.Module, *inputs: Any, **keywords: Any) -> Profile: ...
def profile(
    module: nn.Module,
    *inputs: Any,
    train: bool = False,
    depth: int = 1,
    dry_run: bool = False,
    **keywords: Any,
) -> Profile | DryRun:
    """Measures `module(*inputs, **keywords)`, and with `train` its backward pass too.

    A run without data counts the forward pass's multiply-adds, in the published form. A second pays
    for whatever is imported, compiled or set up only once, and the third is measured. On a CPU
    memory is the process's resident size, so native scratch counts. Layers are grouped by the first
    `depth` parts of their names. The inputs, the module's statistics and gradients, and torch's
    random state are left as they were.

    With `dry_run` nothing is computed. It counts what a GPU would do, on any machine, and the
    inputs may be meta tensors.
    """
    counts = multiply_adds(module, inputs, keywords, depth)
    result = (count_without_data if dry_run else _measure)(module, inputs, keywords, train, depth)
    if counts is not None:
        result.multiply_adds = counts.total()
        for layer in result.layers:
            layer.multiply_adds = counts[layer.layer] or (None if "backward" in layer.layer else 0)
    return result


def _measure(
    module: nn.Module, inputs: tuple[Any, ...], keywords: Mapping[str, Any], train: bool, depth: int
) -> Profile:
    tensors = tensors_in((inputs, keywords, *module.parameters(), *module.buffers()))
    device = tensors[0].device if tensors else torch.device("cpu")
    if device.type == "meta":
        raise ValueError("meta tensors have no data to run on: pass dry_run=True")
    with _undone(module, (inputs, keywords), device) as given:
        run_in_stretches(module, given[0], given[1], train, depth, lambda layer: None)
    with _undone(module, (inputs, keywords), device) as given:
        gauge = _Gauge(device)
        unfused = run_in_stretches(module, given[0], given[1], train, depth, gauge.read)
    layers: dict[str, Stretch] = {}
    for stretch in gauge.timeline:
        layer = layers.setdefault(stretch.layer, Stretch(stretch.layer, 0.0, 0))
        layer.seconds += stretch.seconds
        layer.peak_bytes = max(layer.peak_bytes, stretch.peak_bytes)
    seconds = sum(s.seconds for s in layers.values())
    peak = max(s.peak_bytes for s in layers.values())
    shown = [s for s in layers.values() if not s.layer.startswith("(") or s.seconds > seconds / 500]
    return Profile(seconds, peak, gauge.resident, shown, gauge.timeline, unfused)
