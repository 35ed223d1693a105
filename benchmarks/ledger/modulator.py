"""The modulator, at C²SSM's widest and narrowest stage on a 4K frame."""

import functools

import scanfuse as sf
from benchmarks.ledger.budgets import no_slower
from benchmarks.ledger.cases import layer

CASES = [
    layer("modulator", functools.partial(sf.nn.SpatialChannelModulator, shape[1]), shape)
    for shape in ((1, 32, 1080, 1920), (1, 128, 270, 480))
]

BUDGETS = no_slower(*(way for case in CASES for way in case.every_way()))
