"""Adds up the parts of the scan's gradients in a fixed order, and deals out the columns."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ..core.tiles import address, launch, loose, origin, power_of_2, tight

TILE = 2048


@triton.jit(do_not_specialize=("count", "directions", "height"))
def _add_up_kernel(
    parts: tl.tuple,
    targets: tl.tuple,
    count: tl.tensor,
    directions: tl.tensor,
    height: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each target is its first column, its width and its tensor."""
    parts = tight(parts)
    across, down = tl.cdiv(WIDTH, COLUMNS), tl.cdiv(height, ROWS)
    band, columns = (
        tl.program_id(0) // across,
        tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS),
    )
    top = band % down * ROWS
    rows = top + tl.arange(0, ROWS)
    b, k, exists = band // down // directions, band // down % directions, (rows < height)[:, None]
    offsets = tl.arange(0, ROWS)[:, None] * WIDTH + columns[None, :]
    first, mask = origin(parts, (0, b, k, top)), exists & (columns < WIDTH)[None, :]
    total, part = tl.zeros((ROWS, COLUMNS), tl.float32), 0
    while part < count:
        total += tl.load(first + offsets, mask, other=0.0)
        first += parts[1]
        part += 1
    for i in tl.static_range(0, len(targets), 3):
        own, target = columns - targets[i], tight(targets[i + 2])
        inside = exists & ((own >= 0) & (own < targets[i + 1]))[None, :]
        tl.store(address(target, (b, k), rows, own), total, inside)


def scan_add_up(parts: Tensor, targets: Sequence[tuple[int, Tensor]]) -> None:
    count, batch, directions, height, width = parts.shape
    columns = min(power_of_2(width), 128)
    programs = (
        batch * directions * triton.cdiv(height, TILE // columns) * triton.cdiv(width, columns)
    )
    listed = [
        field
        for first, t in targets
        for field in (tl.constexpr(first), tl.constexpr(t.shape[3]), loose(t))
    ]
    sizes = count, directions, height, width, TILE // columns, columns
    launch(_add_up_kernel, programs, loose(parts), tuple(listed), *sizes)
