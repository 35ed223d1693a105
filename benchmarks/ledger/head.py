"""MambaSR's head, at ×4."""

from torch import Tensor

import scanfuse as sf
from benchmarks.ledger.budgets import CODE, Budget, no_slower
from benchmarks.ledger.cases import layer
from scanfuse.ops.head.folding import head


def enlarge(model: sf.models.MambaSR, features: Tensor) -> Tensor:
    size = 4 * features.shape[2], 4 * features.shape[3]
    return head(features, size, model.head_weights(), model.memory_budget)


LARGE, SMALL = (
    layer("head", lambda: sf.models.MambaSR(groups=0, encoder_blocks=1), shape, enlarge)
    for shape in ((1, 64, 540, 960), (1, 64, 64, 96))
)

BUDGETS = [
    Budget(SMALL, "launches", lambda run: run.launches, 60),
    *no_slower(*SMALL.every_way()),
    Budget(LARGE, "launches", lambda run: run.launches, 500),
    Budget(LARGE, "GB moved", lambda run: run.bytes / 1e9, 120),
    Budget(LARGE, "GiB at the peak", lambda run: run.peak_bytes / 2**30, 2),
    Budget(LARGE, "estimate ÷ free elementwise ops'", lambda r: r.estimate / r.ideal, 0.5, CODE),
]
