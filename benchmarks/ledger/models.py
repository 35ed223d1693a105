"""The two models, whole."""

import torch
from torch import Tensor

import scanfuse as sf
from benchmarks.ledger.budgets import CODE, Budget, no_slower
from benchmarks.ledger.cases import DEFAULT_AND_CUDA, Case, layer
from benchmarks.ledger.run import Run

SIZES = [(2160, 3840), (1080, 1920), (720, 1280), (480, 640), (768, 768), (256, 256), (544, 960)]
SIZES += [(400, 600), (339, 510), (719, 1279), (1000, 1000), (3024, 4032)]


def c2ssm(batch: int, height: int, width: int) -> Case:
    return layer("C²SSM", sf.models.C2SSM, (batch, 3, height, width), backends=DEFAULT_AND_CUDA)


def at_queries(model: sf.models.MambaSR, image: Tensor) -> Tensor:
    queries, size = (image.new_empty(64, *s, dtype=torch.int64) for s in ((48 * 48, 2), (2,)))
    return model(image, size=size, queries=queries)


def off_the_tensor_cores(run: Run) -> float:
    return max(0, run.flops("float32") - run.plain.flops("float32")) / 1e9


def extra_kernels(run: Run) -> int:
    found = [Run(c2ssm(1, *size), run.backend).specialisations() for size in SIZES]
    return len(set().union(*found)) - len(found[0])


FRAME, STEP = c2ssm(1, 2160, 3840), c2ssm(16, 768, 768).trained()
ENLARGE = layer("MambaSR ×4", sf.models.MambaSR, (1, 3, 64, 96), lambda m, x: m(x, scale=4))
QUERIES = layer("MambaSR at query points", sf.models.MambaSR, (64, 3, 48, 48), at_queries).trained()
TWELVE = layer("C²SSM over 12 sizes from", sf.models.C2SSM, (1, 3, *SIZES[0]))

BUDGETS = [
    Budget(FRAME, "launches", lambda run: run.launches, 300),
    Budget(FRAME, "GB moved", lambda run: run.bytes / 1e9, 40),
    Budget(FRAME, "GFLOP off the tensor cores, beyond plain's", off_the_tensor_cores, 20),
    Budget(FRAME, "estimate ÷ free elementwise ops'", lambda r: r.estimate / r.ideal, 0.5, CODE),
    Budget(FRAME.half(), "GB moved", lambda run: run.bytes / 1e9, 21),
    Budget(STEP, "launches ÷ eager's", lambda run: run.launches / run.plain.launches, 0.5),
    Budget(STEP, "bytes ÷ eager's", lambda run: run.bytes / run.plain.bytes, 0.5),
    Budget(TWELVE, "kernels compiled beyond one size's", extra_kernels, 4),
    *no_slower(FRAME.mixed(), STEP, STEP.mixed(), ENLARGE, QUERIES, QUERIES.mixed()),
]
