"""The cluster scan, at the three decoder stages of C²SSM on a 4K frame."""

import functools

import scanfuse as sf
from benchmarks.ledger.budgets import no_slower
from benchmarks.ledger.cases import DEFAULT_AND_CUDA, Case, layer


def stage(shape: tuple[int, ...], **settings: object) -> Case:
    title = " ".join(["ClusterScan", *(f"{name}={value}" for name, value in settings.items())])
    module = functools.partial(sf.nn.ClusterScan, shape[1], **settings)
    return layer(title, module, shape, backends=DEFAULT_AND_CUDA)


BUDGETS = no_slower(
    *stage((1, 32, 1080, 1920), heads=1, fold=4).every_way(),
    stage((1, 64, 540, 960), heads=2, fold=2),
    stage((1, 128, 270, 480), heads=4, fold=1),
    stage((1, 64, 540, 960), heads=2, fold=2, assignment="soft"),
)
