"""The registered ops that stream MambaSR's head: each is one pass over the output pixels.

A pixel starts with its first 4·C + 5 inputs (see `inputs`). Each stage but the last appends its
GELU to those, and its width is a multiple of 16. Without a kernel a pass runs in PyTorch, on bands
of rows that fit a memory budget. For gradients each band runs again, on the ops of `stages` where
those have kernels.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.checks import check, check_map, check_positive
from scanfuse.dispatch.gradients import recomputed
from scanfuse.dispatch.layout import pixels
from scanfuse.dispatch.registry import Gradients, Route, refuse_second_derivative, register
from scanfuse.ops.conv.pointwise import pointwise
from scanfuse.ops.head.inputs import ALIGN, EXTRA_INPUTS, head_inputs
from scanfuse.ops.head.stages import (
    FLOAT,
    check_stage,
    moments_of,
    moments_shape,
    stage_gelu,
    stage_moments,
)
from scanfuse.reference.head import corner_weights, neighbours


class Extent(NamedTuple):
    height: int
    width: int
    budget: int  # in bytes, per band


def _positions(features: Tensor, size: Extent, band: range | None) -> tuple[Tensor, Tensor]:
    first, end = (0, size.height) if band is None else (band.start, band.stop)
    device = features.device
    return torch.arange(first, end, device=device), torch.arange(size.width, device=device)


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
    y, x = _positions(features, size, band)
    rows, dy = neighbours(y, height, size.height, torch.float32)
    columns, dx = neighbours(x, width, size.width, torch.float32)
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


def _last_inputs(
    route: Route, features: Tensor, stages: Sequence[Tensor], size: Extent, band: range | None
) -> tuple[Tensor, Tensor]:
    """The band's map for the last stage; and that stage, with zeros for the map's padding."""
    y, x = _positions(features, size, band)
    shape, given = (features.shape[0], *y.shape, size.width), 4 * features.shape[1] + EXTRA_INPUTS
    sizes = torch.cat([y.new_full((1,), side) for side in size[:2]]).expand(shape[0], 2)
    inputs = head_inputs(route, features, y[:, None].expand(shape), x.expand(shape), sizes)
    zeros = stages[0].new_zeros(1, inputs.shape[1] - given, 1)
    *hidden, last = (
        torch.cat([s[:, :given], zeros.expand(s.shape[0], -1, s.shape[2]), s[:, given:]], 1)
        for s in stages
    )
    for stage in hidden:
        inputs = torch.cat([inputs, stage_gelu(route, inputs, stage)], 1)
    return inputs, last


def _band_output(values: Tensor, weight: Tensor, bias: Tensor, width: int) -> Tensor:
    return (F.gelu(values) @ weight + bias).unflatten(1, (-1, width)).movedim(-1, 1)


def _check(features: Tensor, stages: Sequence[Tensor], size: Extent) -> None:
    check_map("features", features)
    for name, count in size._asdict().items():
        check_positive(name, count)
    inputs = 4 * features.shape[1] + EXTRA_INPUTS
    for stage in stages:
        if check_stage("a stage", stage, inputs, features) % ALIGN:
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
    """As `stage_moments` has them, of the last stage."""
    stages, batch = _present(hidden, last), features.shape[0]
    _check(features, stages, size)
    yield (moments := last.new_empty(moments_shape(batch, last.shape[2], heads, depth)))
    if kernels.has("head_moments"):
        kernels.head_moments(moments, pixels(features), stages, *size)
    else:
        wide, bands = features.float(), _bands(size, batch, stages)
        parts = [moments_of(_last_stage(wide, stages, size, b), heads, depth) for b in bands]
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
    check("weight", weight, (stages.last.shape[2], "colours"), like=features, dtypes=FLOAT)
    check_positive("the number of colours", weight.shape[1])
    check("bias", bias, (weight.shape[1],), like=features, dtypes=FLOAT)
    yield (image := weight.new_empty(features.shape[0], weight.shape[1], size.height, size.width))
    if kernels.has("head_output"):
        kernels.head_output(
            pixels(image), pixels(features), list(stages), weight, bias, size.budget
        )
    else:
        wide = features.float()
        for band in _bands(size, features.shape[0], stages):
            values = _last_stage(wide, stages, size, band)
            _rows(image, band).copy_(_band_output(values, weight, bias, size.width))


def _rows(image: Tensor, band: range | None) -> Tensor:
    return image if band is None else image.narrow(2, band.start, len(band))


def _by_band(
    route: Route,
    fused: Callable[..., Tensor],
    plain: Callable[..., Tensor],
    tensors: Sequence[Tensor | None],
    bands: Iterator[range | None],
    dy_of: Callable[[range | None], Tensor],
) -> Gradients:
    """The sum of each band's gradients. Both forms of a pass take a band, and then the tensors."""
    if torch.is_grad_enabled():
        refuse_second_derivative()
    is_fused = backends.has_kernel(route.backend, Kernels.stage_gelu.__name__)
    total: Gradients = [None] * len(tensors)
    for band in bands:
        run = functools.partial(fused if is_fused else plain, band)
        grads = recomputed(run, tensors, dy_of(band), widened=not is_fused)
        total = [b if a is None or b is None else a + b for a, b in zip(total, grads, strict=True)]
    return total


@head_moments.gradient()
def _moments_gradient(
    route: Route,
    features: Tensor,
    hidden: Tensor | None,
    last: Tensor,
    heads: int,
    depth: int,
    size: Extent,
    dy: Tensor,
) -> Gradients:
    def fused(band: range | None, features: Tensor, *stages: Tensor | None) -> Tensor:
        x, stage = _last_inputs(route, features, _present(*stages), size, band)
        return stage_moments(route, x, stage, None, heads, depth)

    def plain(band: range | None, features: Tensor, *stages: Tensor | None) -> Tensor:
        return moments_of(_last_stage(features, _present(*stages), size, band), heads, depth)

    bands = _bands(size, features.shape[0], _present(hidden, last))
    return _by_band(route, fused, plain, (features, hidden, last), bands, lambda _: dy)


@head_output.gradient()
def _output_gradient(
    route: Route,
    features: Tensor,
    stages: Stages,
    weight: Tensor,
    bias: Tensor,
    size: Extent,
    dy: Tensor,
) -> Gradients:
    def fused(band: range | None, features: Tensor, *rest: Tensor) -> Tensor:
        *stages, weight, bias = rest
        hidden = stage_gelu(route, *_last_inputs(route, features, stages, size, band))
        return pointwise(hidden, weight.T, bias, prefer=route.backend)

    def plain(band: range | None, features: Tensor, *rest: Tensor) -> Tensor:
        *stages, weight, bias = rest
        return _band_output(_last_stage(features, stages, size, band), weight, bias, size.width)

    tensors, bands = (features, *stages, weight, bias), _bands(size, features.shape[0], stages)
    return _by_band(route, fused, plain, tensors, bands, functools.partial(_rows, dy))
