"""A depthwise causal convolution along a path through a sequence, with its SiLU.

A program holds a tile of steps by channels, and reads it once per tap; all but the first of those
reads come from its cache. The input's gradient is the same convolution, run the other way.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.tiles import launch, power_of_2, read, read_row, read_vector, sigmoid, write

TILE = 2048  # values per program


@triton.jit
def _places(
    order: tl.tuple, steps: tl.tensor, c: tl.tensor, length: tl.tensor, C: tl.constexpr
) -> tl.tuple:
    """Where those steps lie, and the mask of a tile of them."""
    inside = (steps >= 0) & (steps < length)
    if order is not None:
        steps = tl.load(order[0] + steps, inside, other=0)
    return steps, inside[:, None] & (c < C)[None, :]


@triton.jit(do_not_specialize=["length"])
def _kernel(
    out: tl.tuple,
    x: tl.tuple,
    taps: tl.tuple,
    bias: tl.tuple,
    order: tl.tuple,
    dy: tl.tuple,
    parts: tl.tuple,
    length: tl.tensor,
    C: tl.constexpr,
    WIDTH: tl.constexpr,
    STEPS: tl.constexpr,
    LANES: tl.constexpr,
    ACTIVATED: tl.constexpr,
    WAY: tl.constexpr,
) -> None:
    """With dy, `out` gets the gradient before the SiLU, and `parts` those of the taps and bias."""
    STRIPS: tl.constexpr = (C + LANES - 1) // LANES
    block, per_item = tl.program_id(0) // STRIPS, tl.cdiv(length, STEPS)
    item, steps = (block // per_item,), block % per_item * STEPS + tl.arange(0, STEPS)
    c = tl.program_id(0) % STRIPS * LANES + tl.arange(0, LANES)
    total = tl.zeros((STEPS, LANES), tl.float32) + read_vector(bias, c, C)
    for w in tl.static_range(WIDTH):
        rows, mask = _places(order, steps - WAY * (WIDTH - 1 - w), c, length, C)
        total += read_row(taps, w, c, c < C) * read(x, item, rows, c, mask)
    own, exists = _places(order, steps, c, length, C)
    if dy is None:
        if ACTIVATED:
            total *= sigmoid(total)
    else:
        slope = 1.0
        if ACTIVATED:
            gate = sigmoid(total)
            slope = gate * (1.0 + total * (1.0 - gate))
        total = tl.where(exists, read(dy, item, own, c, exists) * slope, 0.0)
        for w in tl.static_range(WIDTH + 1):
            terms = total
            if w < WIDTH:
                rows, mask = _places(order, steps - (WIDTH - 1 - w), c, length, C)
                terms *= read(x, item, rows, c, mask)
            part = tl.sum(terms, 0, keep_dims=True)
            write(parts, (block,), tl.full((1,), w, tl.int32), c, (c < C)[None, :], part)
    write(out, item, own, c, exists, total)


def _tiling(x: Tensor) -> tuple[int, int, int]:
    """Channels and steps per program, and the blocks of steps."""
    lanes = min(64, power_of_2(x.shape[2]))
    steps = min(128, TILE // lanes)
    return lanes, steps, x.shape[0] * triton.cdiv(x.shape[1], steps)


def _run(
    out: Tensor, x: Tensor, weight: Tensor, *optional: Tensor | None, activated: bool, way: int = 1
) -> None:
    (lanes, steps, blocks), (channels, width) = _tiling(x), weight.shape
    sizes = {"C": channels, "WIDTH": width, "STEPS": steps, "LANES": lanes}
    programs, arguments = (
        blocks * triton.cdiv(channels, lanes),
        (out, x, weight.T, *optional, x.shape[1]),
    )
    launch(_kernel, programs, *arguments, **sizes, ACTIVATED=activated, WAY=way, warps=8)


def causal_conv(
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    order: Tensor | None,
    activated: bool,
) -> None:
    _run(out, x, weight, bias, order, None, None, activated=activated)


def causal_conv_backward(
    dx: Tensor,
    dweight: Tensor,
    dbias: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    order: Tensor | None,
    activated: bool,
    dy: Tensor,
) -> None:
    channels, width = weight.shape
    before = torch.empty_like(dx)
    parts = x.new_empty(_tiling(x)[2], width + 1, channels, dtype=torch.float32)
    _run(before, x, weight, bias, order, dy, parts, activated=activated)
    _run(dx, before, weight, None, order, None, None, activated=False, way=-1)
    total = parts.sum(0)
    dweight.copy_(total[:width].T)
    if dbias is not None:
        dbias.copy_(total[width])
