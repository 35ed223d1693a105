"""What is benchmarked: ops, layers and models, each beside its baselines."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse import backends
from scanfuse.dispatch import precision
from scanfuse.measure import samples
from scanfuse.measure.bench import peers, runtimes
from scanfuse.measure.samples.record import Applied, Call, Shape, Workload
from scanfuse.models import C2SSM, MambaSR
from scanfuse.models.mambasr import output_size
from scanfuse.nn import SS2D
from scanfuse.ops.scan.scan_2d import selective_scan_2d

OURS, COMPILED = "scanfuse", "torch.compile"
Run = Callable[[], Any]
_AS_IT_IS = contextlib.nullcontext()


def is_compiled(contender: str) -> bool:
    """Whether it takes seconds or minutes to get ready for a shape."""
    names = COMPILED, peers.ASSOCIATIVE, peers.SEQUENTIAL, runtimes.OPENVINO, runtimes.ONNX_RUNTIME
    return any(name in contender for name in names)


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
    autocast: torch.dtype | None = None
    guests: Mapping[str, Callable[..., Any]] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        batch, channels, height, width = self.shape
        parts = [f"{self.op} {batch}×{channels}×{width}x{height}", self.note]
        parts += [str(self.dtype).removeprefix("torch.")] * (self.dtype != torch.float32)
        parts += [f"{self.autocast} autocast".removeprefix("torch.")] * bool(self.autocast)
        parts += ["NCHW"] * (not self.channels_last)
        parts += [f"threads={self.threads}"] * bool(self.threads)
        return ", ".join([*filter(None, parts), "training" if self.training else "forward"])

    def contenders(self, device: torch.device) -> dict[str, Callable[[Shape], Run]]:
        """Each sets up a run at a shape. Ours comes first."""

        def entry(**settings: Any) -> Callable[..., Run]:
            return functools.partial(self._prepare, device, **settings)

        found = {OURS: entry(channels_last=self.channels_last)}
        if device.type == "cuda":
            usable = [n for n in ("triton", "cuda") if not backends.BACKENDS[n].why_unavailable()]
            found |= {
                f"{OURS}, {name}": entry(channels_last=self.channels_last, backend=name)
                for name in (usable if len(usable) > 1 else ())
            }
        found |= {
            f"{name} (yours)": entry(channels_last=self.channels_last, guest=guest)
            for name, guest in self.guests.items()
        }
        if self.op == "orders":
            return found | {"built-in four": entry(channels_last=True, function=_without_orders)}
        if self.op == "scan":
            return found | {name: entry(function=f) for name, f in peers.pipelines(device).items()}
        if self.op == "scan1d":
            return found | {
                n: entry(function=peers.as_1d(f)) for n, f in peers.scans(device).items()
            }
        plain = {
            name: entry(backend=backends.REFERENCE, **settings)
            for name, settings in self._plain_forms(device).items()
        }
        if device.type != "cpu":
            return found | plain
        if self.autocast or self.dtype != torch.float32:  # which many CPUs only emulate
            plain |= {
                f"{name}, in float32": functools.partial(prepare, widened=True)
                for name, prepare in plain.items()
            }
        return found | plain | ({} if self.training else self._exports())

    def _plain_forms(self, device: torch.device) -> dict[str, dict[str, Any]]:
        """The settings of each way to run the reference."""
        last: dict[str, Any] = {"channels_last": True}
        if self.op not in ("ss2d", "mambasr"):
            return {"eager": {}, "channels-last": last, COMPILED: last | {"compiled": True}}
        ours = functools.partial(selective_scan_2d, backend=_scan_backend(device))
        scans = peers.pipelines(device) | {"our scan": ours}
        forms: dict[str, dict[str, Any]] = {
            f"eager, {name}": {"scan": scans[name]} for name in scans if name != "mambapy"
        }
        if "mamba_ssm" in scans:  # its kernel ends each graph; a loop could not be compiled at all
            forms[f"{COMPILED}, mamba_ssm"] = {"scan": scans["mamba_ssm"], "compiled": True, **last}
        return forms

    def _exports(self) -> dict[str, Callable[[Shape], Run]]:
        @functools.cache
        def export(shape: Shape) -> tuple[bytes, list[Any]]:
            torch.manual_seed(0)
            call = self.draw(shape)
            tensors = {name: tensor.contiguous() for name, tensor in call.tensors.items()}
            module, tensors = runtimes.as_module(call.function, tensors)
            graph = runtimes.exported(module.eval(), tensors, self.op in ("cluster", "c2ssm"))
            return graph, [tensor.numpy() for tensor in tensors.values()]

        def prepare(start: runtimes.Runtime, shape: Shape) -> Run:
            return start(*export(shape), torch.bfloat16 in (self.dtype, self.autocast))

        return {name: functools.partial(prepare, f) for name, f in runtimes.installed().items()}

    def _prepare(
        self,
        device: torch.device,
        shape: Shape,
        channels_last: bool = False,
        backend: str | None = None,
        function: Callable[..., Any] | None = None,
        scan: Callable[..., Any] | None = None,
        compiled: bool = False,
        widened: bool = False,
        guest: Callable[..., Any] | None = None,
    ) -> Run:
        torch.manual_seed(0)
        with device:  # a 4K map takes a CPU seconds to draw
            call = self.draw(shape)
        function = _hosted(guest, call) if guest else function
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
            for layer in module.modules() if scan else ():
                if isinstance(layer, SS2D):
                    vars(layer)["scan"] = scan
        run = torch.compile(run, dynamic=False) if compiled else run
        incoming: list[Tensor] = []

        def once() -> Any:
            with contextlib.ExitStack() as stack, torch.set_grad_enabled(self.training):
                if backend:
                    stack.enter_context(backends.use_backend(backend))
                if backend == backends.REFERENCE and not widened:
                    stack.enter_context(precision.unwidened())
                with torch.autocast(device.type, self.autocast) if self.autocast else _AS_IT_IS:
                    result = run(**tensors)
                if not self.training:
                    return result
                result = result[-1] if isinstance(result, tuple) else result
                incoming[:] = incoming or [torch.randn_like(result)]
                return torch.autograd.grad(result, leaves, incoming, allow_unused=bool(guest))

        return once


def _hosted(guest: Any, call: Call) -> nn.Module:
    """The user's own, called as our layer is, or with our op's tensors in order."""
    guest = copy.deepcopy(guest) if isinstance(guest, nn.Module) else guest
    if isinstance(call.function, Applied):
        return Applied(guest, call.function.how)
    return Applied(guest, lambda function, **tensors: function(*tensors.values()))


def _scan_backend(device: torch.device) -> str:
    return backends.choose("scan_forward", torch.empty(0, device=device))


def _without_orders(orders: Tensor, **tensors: Any) -> Tensor:
    return selective_scan_2d(**tensors)


def c2ssm(shape: Shape, **config: Any) -> Call:
    return Call("", C2SSM(**config), {"image": torch.rand(shape)})


def mambasr(shape: Shape, scale: float = 4, queries: bool = False, **config: Any) -> Call:
    tensors, (batch, _, height, width) = {"image": torch.rand(shape)}, shape
    if queries:
        sides = torch.tensor(output_size(shape[2:], scale))
        tensors["queries"] = (torch.rand(batch, height * width, 2) * sides).long()
    return Call(
        "",
        Applied(MambaSR(**config), lambda m, image, **more: m(image, scale=scale, **more)),
        tensors,
    )


def scan_case(note: str, shape: Shape, states: int, rank: int, **settings: Any) -> Case:
    draw = functools.partial(samples.selective_scan_2d, states=states, rank=rank)
    return Case("scan", f"N={states} {note}".strip(), shape, draw, states=4 * states, **settings)


def scan1d_case(shape: Shape, states: int, **settings: Any) -> Case:
    draw = functools.partial(samples.selective_scan, states=states, extras=("D", "z", "delta_bias"))
    return Case("scan1d", f"N={states}", shape, draw, states=states, **settings)


MODEL_WORKLOADS = [
    Workload("c2ssm", "", (1, 3, 544, 960), draw=c2ssm),
    Workload("c2ssm", "", (2, 3, 256, 256), draw=c2ssm, training=[True]),
    Workload("c2ssm", "", (1, 3, 2160, 3840), draw=c2ssm, is_large=True),
    Workload("mambasr", "×4", (1, 3, 64, 96), settings={"scale": 4}, draw=mambasr),
    Workload(
        "mambasr",
        "×4, query points",
        (2, 3, 48, 48),
        settings={"queries": True},
        draw=mambasr,
        training=[True],
    ),
]


def _shape(workload: Workload, device: torch.device, small: bool) -> Shape:
    batch, channels, height, width = workload.shape
    if small:
        shrink = max(1, round((height * width / 2400) ** 0.5))
        return min(batch, 2), channels, height // shrink, width // shrink
    return (device.type == "cpu" and workload.cpu_batch) or batch, channels, height, width


def workloads() -> list[Workload]:
    """Each with its draw. The scans come first, and the models last."""
    of_ops = [
        dataclasses.replace(w, draw=w.draw or record.draw)
        for record in samples.RECORDS.values()
        for w in record.workloads
    ]
    return [*sorted(of_ops, key=lambda w: not w.states), *MODEL_WORKLOADS]


def standard_cases(device: torch.device, small: bool = False) -> list[Case]:
    """On a CPU the training batches are cut. `small` also shrinks the maps."""
    return [
        Case(
            w.name,
            w.note,
            _shape(w, device, small),
            functools.partial(w.draw, **w.settings),
            training,
            states=w.states,
        )
        for w in workloads()
        for training in w.training
        if w.draw and not (small and w.is_large)
    ]
