"""The registered ops that stream MambaSR's head: each is one pass over the output pixels.

A pixel starts with 4·C + 5 inputs: its four cells' weighted features, its offsets dy−, dy+, dx−
and dx+, and a 1. A stage is a matrix, (1 or batch, inputs, width). Each but the last appends its
GELU to the inputs. The CPU has a kernel for a pass. Elsewhere, and for gradients, a pass runs in
PyTorch on bands of rows that fit a memory budget.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.backends.signatures import Axis, Kernels
from scanfuse.dispatch.checks import check, check_map, check_positive
from scanfuse.dispatch.gradients import recomputed
from scanfuse.dispatch.layout import pixels
from scanfuse.dispatch.registry import Gradients, refuse_second_derivative, register
from scanfuse.reference.head import STD_EPS, corner_weights, neighbours

ALIGN = 16  # a stage's width, and in the last one of `moments` each k and v, is a multiple of this
EXTRA_INPUTS = 5
_FLOAT = (torch.float32,)


class Extent(NamedTuple):
    height: int
    width: int
    budget: int  # in bytes, per band


def aligned(count: int) -> int:
    return (count + ALIGN - 1) // ALIGN * ALIGN


def _axis(features: Tensor, axis: int, size: int, outputs: range | None = None) -> Axis:
    first, end = (0, size) if outputs is None else (outputs.start, outputs.stop)
    positions = torch.arange(first, end, device=features.device)
    return Axis(*neighbours(positions, features.shape[axis], size, torch.float32))


def _bands(size: Extent, batch: int, stages: Sequence[Tensor]) -> Iterator[range | None]:
    """Runs of output rows, or None for them all."""
    if isinstance(size[0] * size[1] * batch, torch.SymInt):
        yield None
        return
    per_row = 4 * 6 * max(1, batch) * size[1] * sum(stage.shape[2] for stage in stages)
    rows = max(1, size.budget // per_row)
    yield from (range(top, min(top + rows, size[0])) for top in range(0, size[0], rows))


def _last_stage(
    features: Tensor, stages: Sequence[Tensor], size: Extent, band: range | None
) -> Tensor:
    """(batch, pixels of the band, width), before any activation."""
    batch, channels, height, width = features.shape
    (rows, dy), (columns, dx) = _axis(features, 2, size[0], band), _axis(features, 3, size[1])
    if band is not None:
        top = max(0, band.start * height // size[0] - 1)
        features, rows = features[:, :, top : band.stop * height // size[0] + 3], rows - top
    cells = pixels(features).flatten(1, 2)[:, None]
    count = cells.shape[2]
    index = (rows[:, None, :, None] * width + columns[None, :, None, :]).flatten(2).flatten(0, 1)
    index = index + count * torch.arange(4 * batch, device=index.device).view(batch, 1, 4)
    shares = corner_weights(dy[:, None], dx[None]).flatten(0, 1).repeat(batch, 1)
    offsets = torch.cat(torch.broadcast_tensors(dy[:, None], dx[None]), 2).flatten(0, 1)
    inputs = F.pad(offsets, (0, 1), value=1.0).expand(batch, -1, -1)
    for number, stage in enumerate(stages):
        table = cells @ stage[:, : 4 * channels].unflatten(1, (4, channels))
        blend = F.embedding_bag(
            index.flatten(0, 1), table.flatten(0, 2), per_sample_weights=shares, mode="sum"
        )
        rest = stage[:, 4 * channels :].expand(batch, -1, -1)
        values = torch.baddbmm(blend.unflatten(0, index.shape[:2]), inputs, rest)
        if number + 1 < len(stages):
            inputs = torch.cat([inputs, F.gelu(values)], 2)
    return values


def band_moments(values: Tensor, heads: int, depth: int) -> Tensor:
    """Of (batch, pixels, width) values. It is fastest where the pixels are contiguous."""
    kv = values.mT.unflatten(1, (heads, 2, aligned(depth)))[:, :, :, :depth]
    variance = (kv * kv).sum(3, keepdim=True).clamp(min=1e-30) / (depth - 1)
    units = kv * (variance.sqrt() + STD_EPS).reciprocal()
    k, v = units.unbind(2)
    return torch.cat([k @ v.mT, units.sum(4)], 2)


def _band_output(values: Tensor, weight: Tensor, bias: Tensor, width: int) -> Tensor:
    return (F.gelu(values) @ weight + bias).unflatten(1, (-1, width)).movedim(-1, 1)


def _check(features: Tensor, stages: Sequence[Tensor], size: Extent) -> None:
    check_map("features", features)
    for name, count in size._asdict().items():
        check_positive(name, count)
    inputs = 4 * features.shape[1] + EXTRA_INPUTS
    for stage in stages:
        shapes = (1, inputs, "width"), (features.shape[0], inputs, "width")
        check("a stage", stage, *shapes, like=features, dtypes=_FLOAT)
        if stage.shape[2] == 0 or stage.shape[2] % ALIGN:
            raise ValueError(f"a stage's width must be a multiple of {ALIGN}, got {stage.shape[2]}")
        inputs += stage.shape[2]


def _present(*stages: Tensor | None) -> list[Tensor]:
    return [stage for stage in stages if stage is not None]


def _multiply_adds(features: Tensor, stages: Sequence[Tensor], size: Extent, last: int) -> int:
    """`last` is what follows the stages, per pixel."""
    batch, channels, height, width = features.shape
    by_cell = sum(4 * channels * stage.shape[2] for stage in stages)
    by_pixel = sum((stage.shape[1] - 4 * channels + 3) * stage.shape[2] for stage in stages)
    return batch * (height * width * by_cell + size.height * size.width * (by_pixel + last))


@register(
    Kernels.head_moments,
    lambda features, hidden, last, heads, depth, size: _multiply_adds(
        features, _present(hidden, last), size, heads * depth * depth
    ),
    kernel_optional=True,
)
def head_moments(
    kernels: Kernels,
    features: Tensor,
    hidden: Tensor | None,
    last: Tensor,
    heads: int,
    depth: int,
    size: Extent,
) -> Iterator[Tensor]:
    """The last stage holds each head's centred k and v. Divides each by its deviation, and returns
    (batch, heads, depth + 2, depth): the rows of Σ kᵀv, then Σ k and Σ v."""
    stages, batch = _present(hidden, last), features.shape[0]
    _check(features, stages, size)
    if heads < 1 or depth < 2 or last.shape[2] != 2 * heads * aligned(depth):
        raise ValueError(
            f"last must hold k and v for {heads} heads of {depth}, got {last.shape[2]}"
        )
    yield (moments := last.new_zeros(batch, heads, depth + 2, depth))
    if kernels.has("head_moments"):
        axes = _axis(features, 2, size.height), _axis(features, 3, size.width)
        kernels.head_moments(moments, pixels(features), *axes, stages)
    else:
        wide, bands = features.float(), _bands(size, batch, stages)
        parts = [band_moments(_last_stage(wide, stages, size, b), heads, depth) for b in bands]
        torch.sum(torch.stack(parts), 0, out=moments)


class Stages(NamedTuple):
    first: Tensor
    second: Tensor
    last: Tensor


@register(
    Kernels.head_output,
    lambda features, stages, weight, size: _multiply_adds(features, stages, size, weight.numel()),
    kernel_optional=True,
)
def head_output(
    kernels: Kernels, features: Tensor, stages: Stages, weight: Tensor, bias: Tensor, size: Extent
) -> Iterator[Tensor]:
    """`GELU(last stage) @ weight + bias`, as a float32 image."""
    _check(features, stages, size)
    check("weight", weight, (stages.last.shape[2], "colours"), like=features, dtypes=_FLOAT)
    check_positive("the number of colours", weight.shape[1])
    check("bias", bias, (weight.shape[1],), like=features, dtypes=_FLOAT)
    yield (image := weight.new_empty(features.shape[0], weight.shape[1], size.height, size.width))
    if kernels.has("head_output"):
        axes = _axis(features, 2, size.height), _axis(features, 3, size.width)
        kernels.head_output(pixels(image), pixels(features), *axes, list(stages), weight, bias)
    else:
        wide = features.float()
        for band in _bands(size, features.shape[0], stages):
            values = _last_stage(wide, stages, size, band)
            _rows(image, band).copy_(_band_output(values, weight, bias, size.width))


def _rows(image: Tensor, band: range | None) -> Tensor:
    return image if band is None else image.narrow(2, band.start, len(band))


def _summed(parts: Iterator[Gradients]) -> Gradients:
    if torch.is_grad_enabled():
        refuse_second_derivative()
    total = next(parts)
    for grads in parts:
        total = [a if a is None or b is None else a + b for a, b in zip(total, grads, strict=True)]
    return total


@head_moments.gradient()
def _moments_gradient(
    features: Tensor,
    hidden: Tensor | None,
    last: Tensor,
    heads: int,
    depth: int,
    size: Extent,
    dy: Tensor,
) -> Gradients:
    def of_band(band: range | None) -> Gradients:
        def run(features: Tensor, *stages: Tensor | None) -> Tensor:
            return band_moments(_last_stage(features, _present(*stages), size, band), heads, depth)

        return recomputed(run, (features, hidden, last), dy)

    return _summed(map(of_band, _bands(size, features.shape[0], _present(hidden, last))))


@head_output.gradient()
def _output_gradient(
    features: Tensor, stages: Stages, weight: Tensor, bias: Tensor, size: Extent, dy: Tensor
) -> Gradients:
    def of_band(band: range | None) -> Gradients:
        def run(features: Tensor, *rest: Tensor) -> Tensor:
            *stages, weight, bias = rest
            return _band_output(_last_stage(features, stages, size, band), weight, bias, size.width)

        return recomputed(run, (features, *stages, weight, bias), _rows(dy, band))

    return _summed(map(of_band, _bands(size, features.shape[0], stages)))
