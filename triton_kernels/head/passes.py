"""Divides a pass of the head into bands of rows, whose maps fit a budget of bytes.

Each stage but the last leaves its GELU in the band's map, for the next ones to multiply. Where a
cell has many output pixels, its products are made once, in a table. Where it has few, the map
starts with each pixel's own inputs instead.
"""

import itertools
from collections.abc import Iterator

import torch
import triton
from torch import Tensor

from ..cluster.products import Rule
from .inputs import head_axes, head_inputs
from .moments import head_moment_parts
from .stages import head_colours, head_gelu
from .values import PIXELS, ROWS, Blend, Product, Values, head_pack, head_table

SHARED = 6  # output pixels per cell, from which a table takes less time than it saves


def _stored(operands: str) -> torch.dtype:
    return getattr(torch, operands) if operands in ("bfloat16", "float16") else torch.float32


def _packed(stages: list[Tensor], inputs: int, operands: str) -> Tensor:
    """`inputs` is the room for the first stage's."""
    widths, batch = [stage.shape[2] for stage in stages], max(map(len, stages))
    shape = batch, sum(widths), inputs + sum(widths[:-1])
    head_pack(packed := stages[0].new_empty(shape, dtype=_stored(operands)), stages, operands)
    return packed


def _aligned(count: int) -> int:
    return 16 * triton.cdiv(count, 16)


def _cell_after(i: int, n: int, m: int) -> int:
    return ((2 * i + 1) * n + m + n * m // 10**6) // (2 * m)


class _Pass:
    def __init__(
        self, features: Tensor, stages: list[Tensor], size: tuple[int, int], operands: str
    ) -> None:
        self.features, self.size, self.operands = features, size, operands
        (_, *sides, channels), (height, width) = features.shape, size
        self.inputs = _aligned(4 * channels + 7)
        self.packed = _packed(stages, self.inputs, operands)
        self.starts = [0, *itertools.accumulate(stage.shape[2] for stage in stages)]
        self.has_table = height * width >= SHARED * sides[0] * sides[1]
        if self.has_table:
            cells = features.new_empty(height + width, 2, dtype=torch.int32)
            self.axes = cells, torch.empty_like(cells, dtype=torch.float32)
            rows = (stage[:, 4 * channels : 4 * channels + 5] for stage in stages)
            self.vectors = [v if v.stride(2) == 1 else v.contiguous() for v in rows]
            head_axes(*self.axes, size, features)
        else:
            self.steps = torch.arange(max(size), device=features.device)
            self.sizes = self.steps.new_full((1, 2), height)
            self.sizes[:, 1].fill_(width)

    def bands(self, budget: int, per_pixel: float = 0) -> list[range]:
        """`per_pixel` is the caller's own bytes."""
        (batch, rows, columns, _), (height, width) = self.features.shape, self.size
        per_row, rim = width * (self.packed.itemsize * self.starts[-2] + per_pixel), 0
        if self.has_table:
            per_cell_row = self.packed.itemsize * columns * 4 * self.starts[-1]
            per_row, rim = per_row + per_cell_row * rows / height, 2 * per_cell_row
        else:
            per_row += width * self.packed.itemsize * self.inputs
        most = max(1, int((budget / batch - rim) / per_row))
        step = most if most < ROWS.value else most // ROWS.value * ROWS.value
        return [range(top, min(top + step, height)) for top in range(0, height, step)]

    def _blends(self, band: range) -> tuple[Iterator[Blend], tuple[int, int, int]]:
        (batch, rows, columns, channels), height = self.features.shape, self.size[0]
        first = min(max(_cell_after(band[0], rows, height) - 1, 0), rows - 1)
        cells = self.features[:, first : _cell_after(band[-1], rows, height) + 1]
        table = self.packed.new_empty(batch, cells.shape[1], columns, 4, self.starts[-1])
        head_table(table.flatten(3), cells, self.packed[..., : 4 * channels], self.operands)
        blends = (
            Blend(table[..., start:end], vectors, *self.axes)
            for vectors, (start, end) in zip(
                self.vectors, itertools.pairwise(self.starts), strict=True
            )
        )
        return blends, (band.start, first, height)

    def last_values(self, band: range) -> Values:
        """Runs the stages before it."""
        sides, own = (len(band), self.size[1]), 0 if self.has_table else self.inputs
        maps = self.packed.new_empty(len(self.features), *sides, own + self.starts[-2])
        blends: Iterator[Blend | None] = itertools.repeat(None)
        place = band.start, 0, 0
        if self.has_table:
            blends, place = self._blends(band)
        else:
            y = self.steps[band.start : band.stop].view(1, -1, 1)
            x = self.steps[: sides[1]].view(1, 1, -1)
            head_inputs(maps[..., :own], self.features, y, x, self.sizes, self.operands)
        for (start, end), blend in zip(itertools.pairwise(self.starts), blends, strict=False):
            matrix = self.packed[:, start:end, self.inputs - own : self.inputs + start]
            product = Product(maps[..., : own + start], matrix) if own + start else None
            values = Values(sides, self.operands, product, True, blend, place)
            if end < self.starts[-1]:
                head_gelu(maps[..., own + start : own + end], values)
        return values


def _add_moments(out: Tensor, values: Values, pairs: str) -> None:
    parts = out.new_empty(len(out), values.tiles, *out.shape[1:])
    head_moment_parts(parts.flatten(0, 1), values, pairs)
    torch.sum(parts, 1, out=out)


def head_moments(
    moments: Tensor,
    features: Tensor,
    stages: list[Tensor],
    height: int,
    width: int,
    budget: int,
    rule: Rule,
) -> None:
    own = _Pass(features, stages, (height, width), rule(features, "conv"))
    bands = own.bands(budget, moments[0].nbytes / PIXELS.value)
    totals = moments[None] if len(bands) == 1 else moments.new_empty(len(bands), *moments.shape)
    for band, total in zip(bands, totals, strict=True):
        _add_moments(total, own.last_values(band), rule(features, "matmul"))
    if len(bands) > 1:
        torch.sum(totals, 0, out=moments)


def head_output(
    image: Tensor,
    features: Tensor,
    stages: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    budget: int,
    rule: Rule,
) -> None:
    own = _Pass(features, stages, (image.shape[1], image.shape[2]), rule(features, "conv"))
    for band in own.bands(budget):
        head_colours(image[:, band.start : band.stop], own.last_values(band), weight, bias)


def _of_map(x: Tensor, stage: Tensor, bias: Tensor | None, rule: Rule) -> Values:
    operands = rule(x, "conv")
    packed = _packed([stage], _aligned(x.shape[3]), operands)
    return Values((x.shape[1], x.shape[2]), operands, Product(x, packed, bias))


def stage_gelu(
    out: Tensor, x: Tensor, stage: Tensor, bias: Tensor | None, dy: Tensor | None, rule: Rule
) -> None:
    head_gelu(out, _of_map(x, stage, bias, rule), dy)


def stage_moments(
    moments: Tensor,
    x: Tensor,
    stage: Tensor,
    bias: Tensor | None,
    dvalues: Tensor | None,
    rule: Rule,
) -> None:
    values, pairs = _of_map(x, stage, bias, rule), rule(x, "matmul")
    if dvalues is None:
        _add_moments(moments, values, pairs)
    else:  # the gradient of a sum over many pixels is too small for float16
        head_moment_parts(moments, values, "tf32" if pairs == "float16" else pairs, dvalues)
