"""The registered ops that stream MambaSR's head: each is one pass over the output pixels.

A pixel starts with 4·C + 5 inputs: its four cells' weighted features, its offsets dy−, dy+, dx−
and dx+, and a 1. A stage is a matrix, (1 or batch, inputs, width). Each but the last appends its
GELU to the inputs. The CPU has a kernel for a pass. Elsewhere, and for gradients, a pass runs in
PyTorch on bands of rows that fit a memory budget.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.backends.signatures import Axis
from scanfuse.dispatch.checks import check, check_map, check_positive
from scanfuse.dispatch.layout import pixels
from scanfuse.dispatch.registry import (
    recomputed,
    refuse_second_derivative,
    register,
    register_gradient,
)
from scanfuse.reference.head import STD_EPS, corner_weights, neighbours

ALIGN = 16  # a stage's width, and in the last one of `moments` each k and v, is a multiple of this
EXTRA_INPUTS = 5
_FLOAT = (torch.float32,)


def aligned(count: int) -> int:
    return (count + ALIGN - 1) // ALIGN * ALIGN


def _axis(features: Tensor, axis: int, size: int, outputs: range | None = None) -> Axis:
    first, end = (0, size) if outputs is None else (outputs.start, outputs.stop)
    positions = torch.arange(first, end, device=features.device)
    return Axis(*neighbours(positions, features.shape[axis], size, torch.float32))


def _bands(size: Sequence[int], batch: int, stages: Sequence[Tensor], budget: int) -> Iterator[Any]:
    """Runs of output rows, or None for them all."""
    if isinstance(size[0] * size[1] * batch, torch.SymInt):
        yield None
        return
    per_row = 4 * 6 * max(1, batch) * size[1] * sum(stage.shape[2] for stage in stages)
    rows = max(1, budget // per_row)
    yield from (range(top, min(top + rows, size[0])) for top in range(0, size[0], rows))


def _last_stage(
    features: Tensor, stages: Sequence[Tensor], size: Sequence[int], band: Any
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


def _check(features: Any, stages: Sequence[Any], height: int, width: int, budget: int) -> None:
    check_map("features", features)
    for name, count in (("height", height), ("width", width), ("budget", budget)):
        check_positive(name, count)
    inputs = 4 * features.shape[1] + EXTRA_INPUTS
    for stage in stages:
        shapes = (1, inputs, "width"), (features.shape[0], inputs, "width")
        check("a stage", stage, *shapes, like=features, dtypes=_FLOAT)
        if stage.shape[2] == 0 or stage.shape[2] % ALIGN:
            raise ValueError(f"a stage's width must be a multiple of {ALIGN}, got {stage.shape[2]}")
        inputs += stage.shape[2]


def _multiply_adds(features: Any, stages: Sequence[Any], outputs: int) -> int:
    batch, channels, height, width = features
    by_cell = sum(4 * channels * stage[2] for stage in stages)
    by_pixel = sum((stage[1] - 4 * channels + 3) * stage[2] for stage in stages)
    return batch * (height * width * by_cell + outputs * by_pixel)


def _present(*stages: Any) -> list[Any]:
    return [stage for stage in stages if stage is not None]


_SIZE = "SymInt height, SymInt width, int budget, str backend"


@register(
    "head",
    f"(Tensor features, Tensor? hidden, Tensor last, int heads, int depth, {_SIZE}) -> Tensor",
    lambda features, hidden, last, heads, depth, height, width, *_: (
        _multiply_adds(features, _present(hidden, last), height * width)
        + features[0] * height * width * heads * depth * depth
    ),
    kernel_optional=True,
)
def head_moments(*arguments: Any) -> Tensor:
    """The last stage holds each head's centred k and v. Divides each by its deviation, and returns
    (batch, heads, depth + 2, depth): the rows of Σ kᵀv, then Σ k and Σ v."""
    features, hidden, last, heads, depth, *size, budget, kernels, launch = arguments
    stages, batch = _present(hidden, last), features.shape[0]
    _check(features, stages, size[0], size[1], budget)
    if heads < 1 or depth < 2 or last.shape[2] != 2 * heads * aligned(depth):
        raise ValueError(
            f"last must hold k and v for {heads} heads of {depth}, got {last.shape[2]}"
        )
    moments = last.new_zeros(batch, heads, depth + 2, depth)
    if launch and batch > 0 and kernels:
        axes = _axis(features, 2, size[0]), _axis(features, 3, size[1])
        kernels.head_moments(moments, pixels(features), *axes, stages)
    elif launch and batch > 0:
        wide = features.float()
        bands = _bands(size, batch, stages, budget)
        parts = [band_moments(_last_stage(wide, stages, size, b), heads, depth) for b in bands]
        torch.sum(torch.stack(parts), 0, out=moments)
    return moments


@register(
    "head",
    "(Tensor features, Tensor first, Tensor second, Tensor last, Tensor weight, Tensor bias,"
    f" {_SIZE}) -> Tensor",
    lambda features, first, second, last, weight, _, height, width, *__: (
        _multiply_adds(features, (first, second, last), height * width)
        + features[0] * height * width * weight[0] * weight[1]
    ),
    kernel_optional=True,
)
def head_output(*arguments: Any) -> Tensor:
    """`GELU(last stage) @ weight + bias`, as a float32 image."""
    features, *stages, weight, bias, height, width, budget, kernels, launch = arguments
    size, batch = (height, width), features.shape[0]
    _check(features, stages, height, width, budget)
    check("weight", weight, (stages[-1].shape[2], "colours"), like=features, dtypes=_FLOAT)
    check("bias", bias, (weight.shape[1],), like=features, dtypes=_FLOAT)
    image = weight.new_empty(batch, weight.shape[1], height, width)
    if launch and image.numel() > 0 and kernels:
        axes = _axis(features, 2, height), _axis(features, 3, width)
        kernels.head_output(pixels(image), pixels(features), *axes, stages, weight, bias)
    elif launch and image.numel() > 0:
        wide = features.float()
        for band in _bands(size, batch, stages, budget):
            values = _last_stage(wide, stages, size, band)
            image[:, :, band.start : band.stop] = _band_output(values, weight, bias, width)
    return image


def _band_by_band(
    inputs: Any, stage_count: int, finish: Callable[..., Tensor], incoming: Callable[[Any], Tensor]
) -> Any:
    if torch.is_grad_enabled():
        refuse_second_derivative()
    *tensors, height, width, budget, backend = inputs
    total: Any = None
    stages = _present(*tensors[1 : 1 + stage_count])
    for band in _bands((height, width), tensors[0].shape[0], stages, budget):

        def run(features: Tensor, *rest: Any, band: Any = band) -> Tensor:
            values = _last_stage(features, _present(*rest[:stage_count]), (height, width), band)
            return finish(values, *rest[stage_count:])

        grads: Any = recomputed(run)([*tensors, backend], None, incoming(band))
        pairs = zip(total or grads, grads, strict=True)
        total = grads if total is None else [a if a is None else a + b for a, b in pairs]
    return total


def _output_gradient(inputs: Any, _: Any, dy: Tensor) -> Any:
    return _band_by_band(
        inputs,
        3,
        lambda values, weight, bias: _band_output(values, weight, bias, dy.shape[3]),
        lambda band: dy if band is None else dy[:, :, band.start : band.stop],
    )


register_gradient(
    head_moments, lambda inputs, _, dy: _band_by_band(inputs, 2, band_moments, lambda _: dy)
)
register_gradient(head_output, _output_gradient)
