"""The time and true peak memory of a module, in total and per layer."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from scanfuse.data import images
from scanfuse.data.files import PathLike
from scanfuse.dispatch.checks import check_choice, check_positive
from scanfuse.inference import footprint
from scanfuse.inference.footprint import Size
from scanfuse.inference.running import Weights, model_for
from scanfuse.measure.dry_run import DryRun, count_without_data
from scanfuse.measure.layers import on_twins, run_in_stretches, tensors_in
from scanfuse.models import MambaSR
from scanfuse.models.mambasr import output_size
from scanfuse.runtime import memory, processes


@dataclass
class Stretch:
    layer: str
    seconds: float
    peak_bytes: int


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
    multiply_adds: int = 0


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

    It runs twice: the first run counts the multiply-adds, and pays for whatever is imported,
    compiled or set up only once. On a CPU memory is the process's resident size, so native scratch
    counts. Layers are grouped by the first `depth` parts of their names. The inputs, the module's
    statistics and gradients, and torch's random state are left as they were.

    With `dry_run` nothing is computed. It counts what a GPU would do, on any machine, and the
    inputs may be meta tensors.
    """
    if dry_run:
        return count_without_data(module, inputs, keywords, train, depth)
    tensors = tensors_in((inputs, keywords, *module.parameters(), *module.buffers()))
    device = tensors[0].device if tensors else torch.device("cpu")
    if device.type == "meta":
        raise ValueError("meta tensors have no data to run on: pass dry_run=True")
    with (
        _undone(module, (inputs, keywords), device) as given,
        FlopCounterMode(display=False) as flops,
    ):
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
    return Profile(
        seconds, peak, gauge.resident, shown, gauge.timeline, unfused, flops.get_total_flops() // 2
    )


def _require_memory(
    model: Any, job: str, sides: Size, size: Size, batch: int, device: torch.device
) -> None:
    needed = footprint.estimate(model, sides, size, batch=batch)
    if model.training:
        needed += footprint.estimate(model, sides, (1, 1), training=True, batch=batch)
        needed += model.memory_budget if isinstance(model, MambaSR) else 0  # the head's bands
    memory.require(needed, device, job)


def profile_model(
    name: str,
    image: PathLike | None = None,
    size: Size | None = None,
    scale: float | None = None,
    *,
    weights: Weights | None = None,
    config: Mapping[str, Any] | None = None,
    train: bool = False,
    depth: int = 1,
    batch: int = 1,
    dtype: str = "float32",
    autocast: bool = False,
    device: processes.Device = None,
    dry_run: bool = False,
) -> tuple[Profile | DryRun, Size, Size]:
    """Profiles "c2ssm" or "mambasr" on an image file or on noise. Returns the input's and the
    output's sizes too. `size` is the output's, and the image is resized to suit it. With
    `autocast` the weights stay float32, and `dtype` is autocast's."""
    check_positive("batch", batch)
    check_choice("dtype", dtype, ("bfloat16", "float16", *["float32"] * (not autocast)))
    if dry_run and device is not None:
        raise ValueError("a dry run takes no device: it counts for a GPU, on any machine")
    device = torch.device("cpu") if dry_run else processes.pick_device(device)
    model = model_for(name, config, weights, device).train(train)
    enlarging = isinstance(model, MambaSR)
    if scale is not None and not enlarging:
        raise ValueError("scale is for mambasr; c2ssm keeps the image's size")
    factor = scale if scale is not None else 4 if enlarging else 1
    output_size((1 << 20, 1 << 20), factor)
    if size is None and image is not None:
        sides = images.read_size(image)
        size = output_size(sides, factor)
    else:
        size = size or (2160, 3840)
        sides = max(1, round(size[0] / factor)), max(1, round(size[1] / factor))
    if dry_run:
        x = torch.empty(1, *sides, 3, device="meta").permute(0, 3, 1, 2)
    else:
        _require_memory(model, f"{name} at {size[1]}x{size[0]}", sides, size, batch, device)
        x = images.read_image(image).rgb() if image else torch.rand(1, *sides, 3).movedim(3, 1)
        x = (x if x.shape[2:] == sides else images.bicubic(x, sides)).to(device)
    stored = torch.float32 if autocast else getattr(torch, dtype)
    x = torch.cat([x] * batch).to(stored)
    keywords: dict[str, Any] = {"train": train, "depth": depth, "dry_run": dry_run}
    keywords |= {"size": size} if enlarging else {}
    with torch.autocast(device.type, getattr(torch, dtype) if autocast else None, autocast):
        return profile(model.to(stored), x, **keywords), sides, size
