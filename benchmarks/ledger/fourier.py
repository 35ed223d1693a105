"""The FFT conv block."""

import scanfuse as sf
from benchmarks.ledger.budgets import Budget, no_slower
from benchmarks.ledger.cases import DEFAULT_AND_CUDA, layer

BLOCK, CROPS = (
    layer("FFTConv", lambda: sf.nn.FFTConv(64), shape, backends=DEFAULT_AND_CUDA)
    for shape in ((1, 64, 270, 480), (64, 64, 48, 48))
)

BUDGETS = [
    Budget(BLOCK, "launches", lambda run: run.launches, 14),
    Budget(BLOCK, "GB moved", lambda run: run.bytes / 1e9, 0.55),
    *no_slower(BLOCK, BLOCK.half(), CROPS.trained(), CROPS.mixed().trained()),
]
