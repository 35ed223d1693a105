"""The time and true peak memory of a module, in total and per layer."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from scanfuse.data import images
from scanfuse.data.files import PathLike
from scanfuse.inference import footprint
from scanfuse.inference.footprint import Size
from scanfuse.inference.running import Weights, model_for
from scanfuse.models import MambaSR
from scanfuse.models.mambasr import output_size
from scanfuse.nn.watching import unfused_layers, watch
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


class _Recorder:
    """Cuts the run into stretches wherever a module starts or ends, forward or backward."""

    def __init__(self, device: torch.device, depth: int) -> None:
        self.device, self.depth = device, depth
        self.timeline: list[Stretch] = []
        self.active: list[str] = []
        memory.release_freed()
        self.resident, self.layer = memory.in_use(device), "(start)"
        self._restart()

    def _restart(self) -> None:
        memory.reset_peak(self.device)
        self.began = time.perf_counter()

    def switch(self, layer: str) -> None:
        processes.synchronise(self.device)
        seconds, peak = time.perf_counter() - self.began, memory.peak(self.device) - self.resident
        self.timeline.append(Stretch(self.layer, seconds, max(0, peak)))
        self.layer = layer
        self._restart()

    def _mark_backward(self, values: Any) -> None:
        """The gradient of what the stretch has just made starts that stretch's backward pass."""
        label = f"{self.layer} backward"
        for tensor in tree_leaves(values):
            if (
                isinstance(tensor, Tensor)
                and tensor.grad_fn
                and self.marked.setdefault(tensor.grad_fn, label) is label
            ):
                tensor.register_hook(lambda _: self.switch(label))

    def enter(self, name: str, inputs: Any) -> None:
        self._mark_backward(inputs)
        self.active.append(".".join(name.split(".")[: self.depth]))
        self.switch(self.active[-1])

    def leave(self, _: str, outputs: Any) -> None:
        self._mark_backward(outputs)
        name = self.active.pop()
        self.switch(self.active[-1] if self.active else f"(after {name})")

    def run(self, module: nn.Module, inputs: Any, keywords: Any) -> None:
        self.marked: dict[Any, str] = {}
        outputs = module(*inputs, **keywords)
        if torch.is_grad_enabled():
            self._mark_backward(outputs)
            self.marked.clear()
            total = sum(
                y.float().mean()
                for y in tree_leaves(outputs)
                if isinstance(y, Tensor) and y.requires_grad
            )
            leaves = [
                t
                for t in (*module.parameters(), *tree_leaves(inputs))
                if isinstance(t, Tensor) and t.requires_grad
            ]
            if not isinstance(total, Tensor):
                raise ValueError("train needs a parameter or an input that requires a gradient")
            del outputs
            torch.autograd.grad(total, leaves, allow_unused=True)
        self.switch("")


def profile(
    module: nn.Module, *inputs: Any, train: bool = False, depth: int = 1, **keywords: Any
) -> Profile:
    """Runs `module(*inputs, **keywords)` once, and with `train` its backward pass too.

    On a CPU memory is the process's resident size, so native scratch counts. Layers are grouped by
    the first `depth` parts of their names. The module's mode and gradients are left as they were.
    """
    if depth < 1:
        raise ValueError(f"depth must be at least 1, got {depth}")
    tensors = [t for t in (*tree_leaves(inputs), *module.parameters()) if isinstance(t, Tensor)]
    recorder = _Recorder(tensors[0].device if tensors else torch.device("cpu"), depth)
    with (
        watch(module, recorder.enter, recorder.leave),
        unfused_layers(module) as unfused,
        torch.set_grad_enabled(train),
    ):
        recorder.run(module, inputs, keywords)
    layers: dict[str, Stretch] = {}
    for stretch in recorder.timeline:
        layer = layers.setdefault(stretch.layer, Stretch(stretch.layer, 0.0, 0))
        layer.seconds += stretch.seconds
        layer.peak_bytes = max(layer.peak_bytes, stretch.peak_bytes)
    seconds = sum(s.seconds for s in layers.values())
    peak = max(s.peak_bytes for s in layers.values())
    shown = [s for s in layers.values() if not s.layer.startswith("(") or s.seconds > seconds / 500]
    return Profile(seconds, peak, recorder.resident, shown, recorder.timeline, unfused)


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
    device: processes.Device = None,
) -> tuple[Profile, Size, Size]:
    """Profiles "c2ssm" or "mambasr" on an image file or on noise. Returns the input's and the
    output's sizes too. `size` is the output's, and the image is resized to suit it."""
    device = processes.pick_device(device)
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
    needed = footprint.estimate(model, sides, size)
    needed += footprint.estimate(model, sides, (1, 1), training=True) if train else 0
    if train and isinstance(model, MambaSR):  # the head's gradient runs in bands
        needed += model.memory_budget
    memory.require(needed, device, f"{name} at {size[1]}x{size[0]}")
    x = images.read_image(image).rgb() if image else torch.rand(1, *sides, 3).permute(0, 3, 1, 2)
    x = (x if x.shape[2:] == sides else images.bicubic(x, sides)).to(device)
    keywords: dict[str, Any] = {"train": train, "depth": depth}
    keywords |= {"size": size} if enlarging else {}
    if device.type == "cuda":  # kernels are compiled at their first call
        profile(model, x, **keywords)
    return profile(model, x, **keywords), sides, size
