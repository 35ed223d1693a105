"""A convolution of stride 2, and its transpose. Each is the other's gradient.

The weight is (small map's channels, large one's, S, S): S is 2, or 4 with a padding of 1. Without
a kernel they are made of other convolutions, in the input's dtype or autocast's.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.checks import check, check_map, check_positive
from scanfuse.dispatch.layout import new_map, pixel_count, pixels
from scanfuse.dispatch.precision import as_autocast_would, in_full_precision, like
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.ops.conv.conv3x3 import conv3x3
from scanfuse.ops.conv.padding import crop_or_pad
from scanfuse.ops.conv.pointwise import pointwise
from scanfuse.reference.conv import pixel_shuffle


def _check_weight(weight: Tensor, small: int | str, large: int | str, x: Tensor) -> None:
    check("weight", weight, (small, large, 2, 2), (small, large, 4, 4), like=x)
    check_positive("the size of weight", weight.numel())


def _small_shape(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[int, int, int, int]:
    check_map("x", x)
    _check_weight(weight, "outputs", x.shape[1], x)
    check("bias", bias, weight.shape[:1], like=x)
    batch, _, height, width = x.shape
    if height % 2 or width % 2:
        raise ValueError(f"x must have even sides, got {height} and {width}")
    return batch, weight.shape[0], height // 2, width // 2


@register(Kernels.shrink, lambda x, weight: pixel_count(x) // 4 * weight.numel())
def _shrink(kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor) -> Iterator[Tensor]:
    _, outputs, height, width = _small_shape(x, weight, bias)
    yield (y := new_map(x, outputs, sides=(height, width)))
    kernels.shrink(pixels(y), pixels(x), weight, bias)


@_shrink.backward(
    Kernels.resample_sums, lambda dy, weight, of_x: (1 + of_x) * pixel_count(dy) * weight.numel()
)
def _shrink_backward(
    kernels: Kernels, x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor, of_x: bool
) -> Iterator[Gradients]:
    check("dy", dy, _small_shape(x, weight, bias), like=x)
    dx = new_map(x, x.shape[1]) if of_x else None
    dweight, dbias = torch.empty_like(weight), torch.empty_like(bias)
    yield dx, dweight, dbias
    if dx is not None:
        kernels.grow(pixels(dx), pixels(dy), weight, None, None)
    kernels.resample_sums(dweight, dbias, None, pixels(dy), pixels(x))


@_shrink.gradient()
def _shrink_gradient(
    route: Route, x: Tensor, weight: Tensor, bias: Tensor, dy: Tensor
) -> Gradients:
    return _shrink_backward(route, x, weight, bias, dy, x.requires_grad)


def shrink(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Halves the sides, which are even."""
    route = _shrink.choose(x)
    if not route.is_reference:
        return _shrink(route, as_autocast_would(x), weight, bias)
    x = x.contiguous(memory_format=torch.channels_last)
    weight, bias = like(x, weight, bias)
    return F.conv2d(x, weight, bias, stride=2, padding=weight.shape[2] // 4)


def _check_growth(
    x: Tensor, weight: Tensor, spread: Tensor, name: str, large: Tensor | None
) -> None:
    check_map("x", x)
    _check_weight(weight, x.shape[1], "outputs", x)
    check("spread", spread, weight.shape[1:], like=x)
    check(name, large, (x.shape[0], weight.shape[1], "H", "W"), like=x, optional=name != "dy")
    for axis in (2, 3) if large is not None else ():
        assert large is not None
        if large.shape[axis] > 2 * x.shape[axis]:
            raise ValueError(f"{name} must be at most twice x's size, got {tuple(large.shape)}")


@register(Kernels.grow, lambda x, weight: pixel_count(x) * weight.numel())
def _grow(
    kernels: Kernels, x: Tensor, weight: Tensor, spread: Tensor, residual: Tensor | None
) -> Iterator[Tensor]:
    _check_growth(x, weight, spread, "residual", residual)
    if residual is None:
        y = new_map(x, weight.shape[1], sides=(2 * x.shape[2], 2 * x.shape[3]))
    else:
        y = torch.empty_like(residual, dtype=torch.promote_types(x.dtype, residual.dtype))
    yield y
    kernels.grow(pixels(y), pixels(x), weight, spread, pixels(residual))


@_grow.backward(Kernels.resample_sums)
def _grow_backward(
    kernels: Kernels, x: Tensor, weight: Tensor, spread: Tensor, dy: Tensor
) -> Iterator[Gradients]:
    _check_growth(x, weight, spread, "dy", dy)
    dx, dweight, dspread = new_map(x, x.shape[1]), *map(torch.empty_like, (weight, spread))
    yield dx, dweight, dspread
    kernels.shrink(pixels(dx), pixels(dy), weight, None)
    kernels.resample_sums(dweight, None, dspread, pixels(x), pixels(dy))


@_grow.gradient()
def _grow_gradient(
    route: Route, x: Tensor, weight: Tensor, spread: Tensor, dy: Tensor
) -> Gradients:
    return *_grow_backward(route, x, weight, spread, dy), dy


def _as_3x3(weight: Tensor) -> Tensor:
    """(..., outputs, 4, 4) as (4·outputs, ..., 3, 3), of a convolution before a pixel-shuffle."""
    pairs = F.pad(weight, (1, 1, 1, 1)).unflatten(-1, (3, 2)).unflatten(-3, (3, 2))
    return pairs.flip(-4, -2).movedim((-5, -3, -1), (0, 1, 2)).flatten(0, 2)


def _spread_map(spread: Tensor, height: int, width: int) -> Tensor:
    """What a map of ones adds, before the shuffle."""
    rows, columns = (
        F.pad(spread.new_ones(size), (1, 1))[
            torch.arange(size, device=spread.device)[:, None]
            + torch.arange(3, device=spread.device)
        ]
        for size in (height, width)
    )
    return (columns @ torch.einsum("yp,cpq->yqc", rows, _as_3x3(spread))).movedim(-1, 0)


def grow(x: Tensor, weight: Tensor, spread: Tensor, residual: Tensor | None = None) -> Tensor:
    """Doubles the sides; or crops that to a residual's, and adds it. `spread` (outputs, S, S) is
    the weight of one more input channel, which is all ones."""
    route = _grow.choose(x)
    if not route.is_reference:
        return _grow(route, as_autocast_would(x), weight, spread, residual)
    if weight.shape[2] == 2:
        y = pointwise(x, weight.flatten(1).T, spread.flatten())
    else:
        ones = in_full_precision(_spread_map, spread, x.shape[2], x.shape[3])
        y = conv3x3(x, _as_3x3(weight), residual=ones.expand(x.shape[0], -1, -1, -1))
    y = pixel_shuffle(y)
    return (
        y if residual is None else residual + crop_or_pad(y, residual.shape[2], residual.shape[3])
    )
