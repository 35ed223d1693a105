"""What is benchmarked: ops, layers and models, each beside its baselines."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import scanfuse.nn
from scanfuse import backends, orders
from scanfuse.measure import samples
from scanfuse.measure.bench import peers
from scanfuse.measure.samples import Call, Shape
from scanfuse.models import C2SSM, MambaSR
from scanfuse.models.mambasr import output_size
from scanfuse.ops.scan.scan_2d import selective_scan_2d

OURS, COMPILED = "scanfuse", "torch.compile"
Run = Callable[[], Any]


@dataclass(frozen=True)
class Case:
    op: str
    note: str
    shape: Shape
    draw: Callable[[Shape], Call] = field(repr=False)
    training: bool = False
    dtype: torch.dtype = torch.float32
    channels_last: bool = True
    threads: int | None = None
    states: int = 0  # of a scan

    def __str__(self) -> str:
        batch, channels, height, width = self.shape
        parts = [f"{self.op} {batch}×{channels}×{width}x{height}", self.note]
        parts += [str(self.dtype).removeprefix("torch.")] * (self.dtype != torch.float32)
        parts += ["NCHW"] * (not self.channels_last)
        parts += [f"threads={self.threads}"] * bool(self.threads)
        return ", ".join([*filter(None, parts), "training" if self.training else "forward"])

    def contenders(self, device: torch.device) -> dict[str, Callable[[Shape], Run]]:
        """Each sets up a run at a shape. Ours comes first."""

        def entry(**settings: Any) -> Callable[[Shape], Run]:
            return functools.partial(self._prepare, device, **settings)

        found = {OURS: entry(channels_last=self.channels_last)}
        if device.type == "cuda":
            usable = [n for n in ("triton", "cuda") if not backends.BACKENDS[n].why_unavailable()]
            found |= {
                f"{OURS}, {name}": entry(channels_last=self.channels_last, backend=name)
                for name in usable[1:]
            }
        if self.op == "orders":
            return found | {"built-in four": entry(channels_last=True, function=_without_orders)}
        if self.op == "scan":
            return found | {name: entry(function=f) for name, f in peers.pipelines(device).items()}
        if self.op == "scan1d":
            return found | {
                n: entry(function=peers.as_1d(f)) for n, f in peers.scans(device).items()
            }
        plain = functools.partial(entry, backend=backends.REFERENCE)
        if self.op in ("ss2d", "mambasr"):  # a loop over time cannot be compiled
            others = peers.pipelines(device) | {
                "our scan": functools.partial(selective_scan_2d, backend=_scan_backend(device))
            }
            others.pop("mambapy", None)
            return found | {f"eager, {name}": plain(scan=scan) for name, scan in others.items()}
        found |= {"eager": plain(), "channels-last": plain(channels_last=True)}
        return found | {COMPILED: plain(channels_last=True, compiled=True)}

    def _prepare(
        self,
        device: torch.device,
        shape: Shape,
        channels_last: bool = False,
        backend: str | None = None,
        function: Callable[..., Any] | None = None,
        scan: Callable[..., Any] | None = None,
        compiled: bool = False,
    ) -> Run:
        torch.manual_seed(0)
        call = self.draw(shape)
        layout = torch.channels_last if channels_last else torch.contiguous_format

        def place(tensor: Tensor) -> Tensor:
            if not tensor.is_floating_point():
                return tensor.to(device)
            tensor = tensor.to(device, self.dtype)
            is_map = tensor.ndim == 4 and self.op != "scan1d"
            tensor = tensor.contiguous(memory_format=layout) if is_map else tensor
            return tensor.requires_grad_(self.training)

        tensors = {name: place(tensor) for name, tensor in call.tensors.items()}
        leaves, run = [t for t in tensors.values() if t.requires_grad], function or call.function
        if isinstance(run, nn.Module):
            module: Any = run.train(self.training)
            leaves += module.to(device, self.dtype, memory_format=layout).parameters()
        run = torch.compile(run, dynamic=False) if compiled else run
        incoming: list[Tensor] = []

        def once() -> Any:
            with contextlib.ExitStack() as stack, torch.set_grad_enabled(self.training):
                if backend:
                    stack.enter_context(backends.use_backend(backend))
                if scan:
                    stack.enter_context(mock.patch("scanfuse.nn.ss2d.selective_scan_2d", scan))
                result = run(**tensors)
                if not self.training:
                    return result
                result = result[-1] if isinstance(result, tuple) else result
                incoming[:] = incoming or [torch.randn_like(result)]
                return torch.autograd.grad(result, leaves, incoming)

        return once


def _scan_backend(device: torch.device) -> str:
    return backends.choose("scan_forward", torch.empty(0, device=device))


def _without_orders(orders: Tensor, **tensors: Any) -> Tensor:
    return selective_scan_2d(**tensors)


class _Applied(nn.Module):
    def __init__(self, layer: nn.Module, how: Callable[..., Tensor]) -> None:
        super().__init__()
        self.layer, self.how = layer, how

    def forward(self, **tensors: Tensor) -> Tensor:
        return self.how(self.layer, **tensors)


def layer(
    kind: Callable[..., nn.Module], how: Callable[..., Tensor] = lambda m, x: m(x), **settings: Any
) -> Callable[[Shape], Call]:
    return lambda shape: Call(
        "", _Applied(kind(shape[1], **settings), how), {"x": torch.randn(shape)}
    )


def ss2d(**settings: Any) -> Callable[[Shape], Call]:
    return layer(scanfuse.nn.SS2D, lambda m, x: m(x.movedim(1, -1)), **settings)


def c2ssm(**config: Any) -> Callable[[Shape], Call]:
    return lambda shape: Call("", C2SSM(**config), {"image": torch.rand(shape)})


def mambasr(scale: float = 4, queries: bool = False, **config: Any) -> Callable[[Shape], Call]:
    def draw(shape: Shape) -> Call:
        tensors, (batch, _, height, width) = {"image": torch.rand(shape)}, shape
        if queries:
            tensors["queries"] = (
                torch.rand(batch, height * width, 2) * torch.tensor(output_size(shape[2:], scale))
            ).long()
        return Call(
            "", _Applied(MambaSR(**config), lambda m, **given: m(scale=scale, **given)), tensors
        )

    return draw


def scan_case(note: str, shape: Shape, states: int, rank: int, **settings: Any) -> Case:
    draw = functools.partial(samples.selective_scan_2d, states=states, rank=rank)
    return Case("scan", f"N={states} {note}".strip(), shape, draw, states=4 * states, **settings)


def scan1d_case(shape: Shape, states: int, **settings: Any) -> Case:
    draw = functools.partial(samples.selective_scan, states=states, extras=("D", "z", "delta_bias"))
    return Case("scan1d", f"N={states}", shape, draw, states=states, **settings)


def _hilbert(shape: Shape) -> Call:
    return samples.selective_scan_2d(shape, 16, 4, orders.hilbert(*shape[2:]))


def standard_cases(device: torch.device, small: bool = False) -> list[Case]:
    """On a CPU the training batches are cut. `small` also shrinks the maps."""

    def at(batch: int, channels: int, height: int, width: int, cut: int | None = None) -> Shape:
        shrink = max(1, round((height * width / 2400) ** 0.5)) if small else 1
        batch = min(batch, 2) if small else (cut or batch) if device.type == "cpu" else batch
        return batch, channels, height // shrink, width // shrink

    both = [
        scan_case("MambaSR", at(64, 128, 48, 48, cut=8), 16, 4),
        scan_case("MambaIR", at(4, 360, 64, 64, cut=2), 16, 12),
        scan_case("MambaIR-light", at(8, 72, 64, 64), 10, 4),
        scan_case("VMamba-T", at(128, 96, 56, 56, cut=16), 1, 6),
        scan_case("VMamba-T", at(128, 768, 7, 7, cut=16), 1, 48),
        scan_case("vanilla VMamba-T", at(128, 768, 14, 14, cut=8), 16, 24),
        scan1d_case(at(8, 512, 32, 64, cut=2), 16),
        Case("ss2d", "", at(64, 64, 48, 48, cut=4), ss2d()),
    ]
    fourier = functools.partial(samples.fourier_unit, bias=False)
    head = functools.partial(samples.streamed_head, scale=4, width=256, heads=16)
    large = [
        scan_case("MambaSR to 4K", at(1, 128, 540, 960), 16, 4),
        scan_case("4K", at(1, 64, 2160, 3840), 16, 2),
        Case("c2ssm", "", at(1, 3, 2160, 3840), c2ssm()),
        Case("fourier", "", at(1, 32, 339, 510), fourier),
    ]
    cases = [
        *(
            dataclasses.replace(case, training=training)
            for case in both
            for training in (False, True)
        ),
        Case("orders", "N=16 Hilbert", at(1, 128, 180, 320), _hilbert),
        Case("cluster", "ClusterScan", at(1, 32, 544, 960), layer(scanfuse.nn.ClusterScan, fold=4)),
        Case("modulator", "", at(1, 32, 544, 960), layer(scanfuse.nn.SpatialChannelModulator)),
        Case("ffn", "", at(1, 32, 544, 960), layer(scanfuse.nn.GatedFFN)),
        Case("ffn", "", at(1, 128, 270, 480), layer(scanfuse.nn.GatedFFN)),
        Case("c2ssm", "", at(1, 3, 544, 960), c2ssm()),
        Case("c2ssm", "", at(2, 3, 256, 256), c2ssm(), training=True),
        Case("fourier", "", at(64, 32, 48, 48), fourier),
        Case("fourier", "", at(1, 32, 270, 480), fourier),
        Case("fftconv", "", at(1, 64, 270, 480), layer(scanfuse.nn.FFTConv)),
        Case("head", "×4", at(1, 64, 64, 96), head),
        Case("mambasr", "×4", at(1, 3, 64, 96), mambasr()),
        Case("mambasr", "×4, query points", at(2, 3, 48, 48), mambasr(queries=True), training=True),
        *([] if small else large),
    ]
    ops = list(dict.fromkeys(case.op for case in cases))
    return sorted(cases, key=lambda case: ops.index(case.op))
