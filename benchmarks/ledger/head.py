"""MambaSR's head, at ×4 unless said."""

import functools

import torch
from torch import Tensor

import scanfuse as sf
from benchmarks.ledger.budgets import CODE, Budget, no_slower
from benchmarks.ledger.cases import layer
from scanfuse.ops.head.folding import head, head_at


def enlarge(model: sf.models.MambaSR, features: Tensor, scale: int = 4) -> Tensor:
    size = scale * features.shape[2], scale * features.shape[3]
    return head(features, size, model.head_weights(), model.memory_budget)


def at_queries(model: sf.models.MambaSR, features: Tensor) -> Tensor:
    queries, sizes = (features.new_empty(64, *s, dtype=torch.int64) for s in ((48 * 48, 2), (2,)))
    return head_at(features, queries, sizes, model.head_weights())


SRNO = functools.partial(sf.models.MambaSR, groups=0, encoder_blocks=1)
LARGE, SMALL = (layer("head", SRNO, (1, 64, *size), enlarge) for size in ((540, 960), (64, 96)))
TWICE = layer("head at ×2", SRNO, (1, 64, 540, 960), functools.partial(enlarge, scale=2))
QUERIES = layer("head at query points", SRNO, (64, 64, 48, 48), at_queries).trained()

BUDGETS = [
    Budget(SMALL, "launches", lambda run: run.launches, 60),
    *no_slower(*SMALL.every_way(), TWICE, QUERIES, QUERIES.mixed()),
    Budget(LARGE, "launches", lambda run: run.launches, 500),
    Budget(LARGE, "GB moved", lambda run: run.bytes / 1e9, 120),
    Budget(LARGE, "GiB at the peak", lambda run: run.peak_bytes / 2**30, 2),
    Budget(LARGE, "estimate ÷ free elementwise ops'", lambda r: r.estimate / r.ideal, 0.5, CODE),
]
