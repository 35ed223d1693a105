"""Runs the GPU's launch path on meta tensors, which have shapes and no data, and counts it."""

import contextlib
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from scanfuse import backends
from scanfuse.backends.preference import preference, preferring
from scanfuse.measure.dry_run import autocast, stand_ins
from scanfuse.measure.dry_run.meter import Event, Meter, OwnLaunch, allocated
from scanfuse.measure.layers import departures, on_twins, run_in_stretches, without_data
from scanfuse.runtime import memory
from scanfuse.runtime.tables import giga, table

_one_at_a_time = threading.Lock()  # as a dry run puts stand-ins into modules, and takes them out


@dataclass
class Counts:
    """`launches` includes `own_launches`, which are not torch's. `product_flops` is by the type of
    the operands: "float32" misses the tensor cores, and "tf32" is float32 data on them."""

    layer: str
    launches: int
    own_launches: int
    bytes_moved: int
    host_syncs: int
    peak_bytes: int
    product_flops: dict[str, int]
    multiply_adds: int | None = None

    @classmethod
    def of(cls, layer: str, events: Sequence[Event], peak_bytes: int) -> "Counts":
        kinds, flops = Counter(event.kind for event in events), Counter[str]()
        for event in events:
            flops[event.operands] += event.flops
        launches, moved = len(events) - kinds["wait"], sum(event.bytes for event in events)
        return cls(layer, launches, kinds["own"], moved, kinds["wait"], peak_bytes, dict(+flops))


@dataclass
class DryRun(Counts):
    """`peak_bytes` is above `resident_bytes`, which are the inputs and weights. `unfused` names the
    layers that left the fused path, each with the reason."""

    resident_bytes: int = 0
    layers: list[Counts] = field(default_factory=list)
    unfused: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        kinds = sorted(self.product_flops)
        headings = ["layer", "peak memory", "launches", "ours", "GB moved", "waits"]
        headings += ["G multiply-adds", *(f"{kind} GFLOP" for kind in kinds)]
        rows = [
            [
                c.layer,
                memory.spell(c.peak_bytes),
                f"{c.launches:,}",
                f"{c.own_launches:,}",
                giga(c.bytes_moved),
                f"{c.host_syncs:,}",
                giga(c.multiply_adds),
                *(giga(c.product_flops.get(kind, 0)) for kind in kinds),
            ]
            for c in (*self.layers, self)
        ]
        resident = (
            f"The peak is above the {memory.spell(self.resident_bytes)} of weights and input."
        )
        return "\n".join([table(headings, rows), *departures(self.unfused), resident])


@contextlib.contextmanager
def counting(on_launch: Callable[[OwnLaunch], object] = lambda launch: None) -> Iterator[Meter]:
    """Inside, meta tensors take the path that they would on a GPU, under the caller's back end and
    autocast. What `on_launch` returns for a kernel of ours becomes its event's `note`."""
    meter, wanted = Meter(on_launch), preference()
    with (
        backends.pretend_gpu("triton"),
        preferring(wanted if wanted != "cpu" else None),  # type: ignore[arg-type]
        stand_ins.installed(meter),
        autocast.as_on_a_gpu(),
        meter,
    ):
        if not any(b.device == "meta" and not b.missing for b in backends.BACKENDS.values()):
            raise RuntimeError(
                "a dry run needs Triton or the CUDA module, and neither is installed"
            )
        yield meter


def count_without_data(
    module: nn.Module,
    inputs: tuple[object, ...],
    keywords: Mapping[str, object],
    train: bool,
    depth: int,
) -> DryRun:
    events: dict[str, list[Event]] = {}
    peaks = Counter[str]()
    with (
        _one_at_a_time,
        torch.inference_mode(False),
        on_twins(module, (inputs, keywords), without_data) as (given, held),
        counting() as meter,
    ):

        def ended(layer: str) -> None:
            events.setdefault(layer, []).extend(meter.events)
            peaks[layer] = max(peaks[layer], meter.peak)
            meter.restart()

        unfused = run_in_stretches(module, given[0], given[1], train, depth, ended)
    total = Counts.of("total", [*itertools.chain(*events.values())], max(peaks.values()))
    layers = [Counts.of(name, own, peaks[name]) for name, own in events.items() if own]
    resident = sum(map(allocated, held))
    return DryRun(**vars(total), resident_bytes=resident, layers=layers, unfused=unfused)
