"""The gated FFN, at C²SSM's three widths on a 4K frame; and its first and last convolutions."""

import functools

from torch import Tensor

import scanfuse as sf
from benchmarks.ledger.budgets import CODE, Budget, no_slower
from benchmarks.ledger.cases import layer
from benchmarks.ledger.run import Run
from scanfuse.ops.conv import resample

FFNS = [
    layer("GatedFFN", functools.partial(sf.nn.GatedFFN, shape[1]), shape)
    for shape in ((1, 32, 1080, 1920), (1, 64, 540, 960), (1, 128, 270, 480))
]


def ends(model: sf.models.C2SSM, image: Tensor) -> Tensor:
    convs = model.input_proj, model.down.body[1], model.up.body[0], model.output_proj
    first, down, up, last = ((conv.weight, conv.bias) for conv in convs)
    return resample.up_then_conv(resample.conv_then_down(image, first, down), up, last, image)


ENDS = layer("C²SSM's first and last steps", sf.models.C2SSM, (1, 3, 2160, 3840), ends)


def blocks(run: Run) -> int:
    return min(kernel.resident_blocks for kernel in run.main_kernels)


def useful(run: Run) -> float:
    """The plain form's products, over the kernels'. Those include the patches' rims and padding."""
    needed = sum(event.flops for event in run.plain.events())
    return needed / sum(kernel.matrix_flops.total() for kernel in run.kernels)


BUDGETS = [
    *(Budget(case, "launches", lambda run: run.launches, 2) for case in FFNS),
    Budget(ENDS, "GB moved", lambda run: run.bytes / 1e9, 0.85),
    *(Budget(case, "blocks per SM", blocks, 2, CODE, "≥") for case in FFNS),
    *(Budget(case, "useful share of a patch", useful, 0.8, CODE, "≥") for case in FFNS),
    *no_slower(*(way for case in FFNS for way in case.every_way()), ENDS),
]
