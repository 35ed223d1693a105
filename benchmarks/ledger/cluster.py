"""The cluster scan, at the three decoder stages of C²SSM on a 4K frame."""

import functools

import scanfuse as sf
from benchmarks.ledger.budgets import Budget, no_slower
from benchmarks.ledger.cases import DEFAULT_AND_CUDA, Case, layer


def stage(shape: tuple[int, ...], **settings: object) -> Case:
    title = " ".join(["ClusterScan", *(f"{name}={value}" for name, value in settings.items())])
    module = functools.partial(sf.nn.ClusterScan, shape[1], **settings)
    return layer(title, module, shape, backends=DEFAULT_AND_CUDA)


TOP = stage((1, 32, 1080, 1920), heads=1, fold=4)
MIDDLE = stage((1, 64, 540, 960), heads=2, fold=2)
BOTTOM = stage((1, 128, 270, 480), heads=4, fold=1)
SOFT = stage((1, 64, 540, 960), heads=2, fold=2, assignment="soft")
CROPS = stage((16, 64, 192, 192), heads=2, fold=2).trained()

BUDGETS = [
    # Ten blocks have this layer and the modulator. At 18 launches they leave the rest 120 of 300.
    *(Budget(case, "launches", lambda run: run.launches, 15) for case in (TOP, MIDDLE, BOTTOM)),
    Budget(SOFT, "launches", lambda run: run.launches, 18),
    Budget(TOP, "GB moved", lambda run: run.bytes / 1e9, 3.6),
    Budget(TOP.half(), "GB moved", lambda run: run.bytes / 1e9, 1.85),
    Budget(CROPS, "launches ÷ eager's", lambda run: run.launches / run.plain.launches, 0.2),
    Budget(CROPS, "bytes ÷ eager's", lambda run: run.bytes / run.plain.bytes, 0.5),
    *no_slower(*TOP.every_way(), MIDDLE, BOTTOM, SOFT),
]
