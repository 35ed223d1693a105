"""The modulator, at C²SSM's widest and narrowest stage on a 4K frame."""

import functools

import scanfuse as sf
from benchmarks.ledger.budgets import Budget, no_slower
from benchmarks.ledger.cases import layer

CASES = [
    layer("modulator", functools.partial(sf.nn.SpatialChannelModulator, shape[1]), shape)
    for shape in ((1, 32, 1080, 1920), (1, 128, 270, 480))
]

TOP = CASES[0]

BUDGETS = [
    *(Budget(case, "launches", lambda run: run.launches, 3) for case in CASES),
    Budget(TOP, "GB moved", lambda run: run.bytes / 1e9, 0.87),
    Budget(TOP.half(), "GB moved", lambda run: run.bytes / 1e9, 0.46),
    Budget(TOP.trained(), "launches", lambda run: run.launches, 11),
    Budget(TOP.trained(), "bytes ÷ eager's", lambda run: run.bytes / run.plain.bytes, 0.5),
    *no_slower(*(way for case in CASES for way in case.every_way())),
]
