"""Tiles taken apart into rows. A row has a value for each thread of the one warp.

Triton picks each tile's layout itself, and a recurrence across threads would be all shuffles. A
tuple of rows has only one layout: a register per row. So tiles are for loads and stores, and the
states run on rows.
"""

import triton
import triton.language as tl

LANES = tl.constexpr(32)
STEPS = tl.constexpr(16)  # in a chunk


@triton.jit
def _halves(tile: tl.tensor) -> tl.tuple:
    """The upper and the lower half. Triton splits only within a thread, and so moves the columns
    to the threads first if they are not there."""
    return tl.split(tl.permute(tl.reshape(tile, (2, tile.shape[0] // 2, LANES)), (1, 2, 0)))


@triton.jit
def rows_of(tile: tl.tensor) -> tl.tuple:
    parts = (tile,)
    for _ in tl.static_range(4):
        smaller = ()
        for i in tl.static_range(len(parts)):
            smaller += _halves(parts[i])
        parts = smaller  # type: ignore[assignment]
    return [tl.reshape(part, (LANES,)) for part in parts]


@triton.jit
def _columns(rows: tl.tuple) -> tl.tensor:
    """(LANES, STEPS), a row in each column."""
    for _ in tl.static_range(4):
        larger = ()
        for i in tl.static_range(len(rows) // 2):
            larger += (tl.join(rows[i], rows[i + len(rows) // 2]),)  # type: ignore[assignment]
        rows = larger
    return tl.reshape(rows[0], (LANES, STEPS))


@triton.jit
def tile_of(rows: tl.tuple) -> tl.tensor:
    return tl.trans(_columns(rows))


@triton.jit
def repeated(row: tl.tensor) -> tl.tuple:
    rows = ()
    for _ in tl.static_range(STEPS):
        rows += (row,)  # type: ignore[assignment]
    return rows


@triton.jit
def times(first: tl.tuple, second: tl.tuple) -> tl.tuple:
    rows = ()
    for t in tl.static_range(STEPS):
        rows += (first[t] * second[t],)  # type: ignore[assignment]
    return rows


@triton.jit
def multiply_add(first: tl.tuple, second: tl.tuple, sums: tl.tuple) -> tl.tuple:
    rows = ()
    for t in tl.static_range(STEPS):
        rows += (tl.fma(first[t], second[t], sums[t]),)  # type: ignore[assignment]
    return rows


@triton.jit
def shared_rows(values: tl.tensor) -> tl.tuple:
    """STEPS floats from a 16-byte boundary, each of which every thread gets."""
    rows = ()
    places = values + tl.broadcast_to(tl.arange(0, 4)[None, :], (LANES, 4))
    for first in tl.static_range(0, STEPS, 4):
        even, odd = tl.split(tl.reshape(tl.load(places + first), (LANES, 2, 2)))
        even, odd = tl.split(even), tl.split(odd)
        rows += (even[0], odd[0], even[1], odd[1])  # type: ignore[assignment]
    return rows


@triton.jit
def sums_of(first: tl.tuple, second: tl.tuple) -> tl.tensor:
    """The sum of each of 2·STEPS rows. After one transposition each thread adds up one of them."""
    both = tl.permute(tl.join(_columns(first), _columns(second)), (0, 2, 1))
    upper, lower = _halves(tl.reshape(both, (LANES, LANES)))
    return tl.sum(upper + lower, 0)
