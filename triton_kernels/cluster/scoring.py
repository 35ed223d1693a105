"""What hard and soft assignment share: alpha, beta, and the gradient through a key's length."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from ..core.sums import add_up
from ..core.tiles import origin
from .products import NORM_FLOOR
from .regions import Work


@triton.jit
def alpha_of(alpha: tl.tuple, region: tl.tensor) -> tl.tensor:
    return tl.load(origin(alpha, (region,))).to(tl.float32)


@triton.jit
def length_factor(along: tl.tensor, length: tl.tensor) -> tl.tensor:
    """`along` is Σ cosine · the gradient of its dot product."""
    return tl.where(length <= NORM_FLOOR, 0.0, -along / length)


def new_scoring(work: Work, grads: Any) -> Tensor:
    """Each program's part of the gradients of alpha and beta, with the regions innermost."""
    return grads.sums.new_empty(2, work.programs)


@triton.jit
def write_scoring(
    parts: tl.tuple, dalpha: tl.tensor, dbeta: tl.tensor, per_region: tl.tensor, FOLD: tl.constexpr
) -> None:
    """`per_region` is the number of programs that a region of one batch item has."""
    group, own = tl.program_id(0) // per_region, tl.program_id(0) % per_region
    row = (group // (FOLD * FOLD) * per_region + own) * (FOLD * FOLD) + group % (FOLD * FOLD)
    tl.store(parts[0] + row, dalpha)
    tl.store(parts[0] + tl.num_programs(0) + row, dbeta)


def add_up_scoring(grads: Any, parts: Tensor) -> None:
    pairs = zip((grads.alpha, grads.beta), parts, strict=True)
    add_up(*((grad, own.view(-1, grad.numel())) for grad, own in pairs))
