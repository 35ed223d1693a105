"""A product of the head on a map, with the GELU or the normalised moments that follow it.

A stage is a matrix, (1 or batch, inputs, width), and its bias is (1 or batch, width). A kernel
keeps the product in registers, and makes it again for the gradient. Without one it is PyTorch's.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.backends.signatures import Kernels, Term
from scanfuse.dispatch.checks import check, check_map, check_positive
from scanfuse.dispatch.layout import new_map, pixel_count, pixels
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.ops.conv.pointwise import pointwise
from scanfuse.ops.head.inputs import aligned
from scanfuse.reference.head import STD_EPS

FLOAT = (torch.float32,)


class Product(NamedTuple):
    x: Tensor
    stage: Tensor
    bias: Tensor | None = None


def check_stage(name: str, stage: Tensor, inputs: int, like: Tensor) -> int:
    """Returns its width."""
    shapes = (1, inputs, "width"), (like.shape[0], inputs, "width")
    check(name, stage, *shapes, like=like, dtypes=FLOAT)
    check_positive(f"the width of {name}", stage.shape[2])
    return stage.shape[2]


def moments_shape(batch: int, width: int, heads: int, depth: int) -> tuple[int, int, int, int]:
    if heads < 1 or depth < 2 or width != 2 * heads * aligned(depth):
        raise ValueError(f"a stage must hold k and v for {heads} heads of {depth}, got {width}")
    return batch, heads, depth + 2, depth


def _check(x: Tensor, stage: Tensor, bias: Tensor | None) -> int:
    check_map("x", x)
    width = check_stage("stage", stage, x.shape[1], x)
    check("bias", bias, (stage.shape[0], width), like=x, dtypes=FLOAT, optional=True)
    return width


def _multiply_adds(given: Product) -> int:
    return pixel_count(given.x) * given.stage.shape[1] * given.stage.shape[2]


def _new_gradients(x: Tensor, stage: Tensor, bias: Tensor | None) -> Product:
    dbias = None if bias is None else bias.new_empty(bias.shape)
    return Product(new_map(x, x.shape[1]), stage.new_empty(stage.shape), dbias)


def _through_product(grads: Product, given: Product, dvalues: Tensor, kernels: Kernels) -> None:
    def term(x: Tensor, stage: Tensor, bias: Tensor | None) -> list[Term]:
        if len(stage) > 1:
            return [Term(pixels(x), stage.mT)]
        return [Term(pixels(x), stage[0].T, None if bias is None else bias[0])]

    kernels.pointwise_backward(term(*grads), term(*given), dvalues)
    if grads.bias is not None and len(given.stage) > 1:
        torch.sum(dvalues, (1, 2), dtype=torch.float32, out=grads.bias)


@register(Kernels.stage_gelu, _multiply_adds)
def _stage_gelu(kernels: Kernels, given: Product) -> Iterator[Tensor]:
    yield (y := new_map(given.x, _check(*given)))
    kernels.stage_gelu(pixels(y), pixels(given.x), given.stage, given.bias, None)


@_stage_gelu.backward(Kernels.stage_gelu)
def _stage_gelu_backward(kernels: Kernels, given: Product, dy: Tensor) -> Iterator[Gradients]:
    x, width = given.x, _check(*given)
    check("dy", dy, (x.shape[0], width, *x.shape[2:]), like=x)
    yield (grads := _new_gradients(*given))
    dvalues = pixels(new_map(x, width))
    kernels.stage_gelu(dvalues, pixels(x), given.stage, given.bias, pixels(dy))
    _through_product(grads, given, dvalues, kernels)


@_stage_gelu.gradient()
def _gelu_gradient(route: Route, given: Product, dy: Tensor) -> Gradients:
    return _stage_gelu_backward(route, given, dy)


@register(
    Kernels.stage_moments,
    lambda given, heads, depth: _multiply_adds(given) + pixel_count(given.x) * heads * depth**2,
)
def _stage_moments(kernels: Kernels, given: Product, heads: int, depth: int) -> Iterator[Tensor]:
    x, width = given.x, _check(*given)
    yield (moments := given.stage.new_empty(moments_shape(x.shape[0], width, heads, depth)))
    kernels.stage_moments(moments, pixels(x), given.stage, given.bias, None)


@_stage_moments.backward(Kernels.stage_moments)
def _stage_moments_backward(
    kernels: Kernels, given: Product, heads: int, depth: int, dy: Tensor
) -> Iterator[Gradients]:
    x, width = given.x, _check(*given)
    check("dy", dy, moments_shape(x.shape[0], width, heads, depth), like=x, dtypes=FLOAT)
    yield (grads := _new_gradients(*given))
    dvalues = pixels(new_map(x, width))
    kernels.stage_moments(dy, pixels(x), given.stage, given.bias, dvalues)
    _through_product(grads, given, dvalues, kernels)


@_stage_moments.gradient()
def _moments_gradient(
    route: Route, given: Product, heads: int, depth: int, dy: Tensor
) -> Gradients:
    return _stage_moments_backward(route, given, heads, depth, dy)


def moments_of(values: Tensor, heads: int, depth: int) -> Tensor:
    """Of (batch, pixels, width) values. It is fastest where the pixels are contiguous."""
    kv = values.mT.unflatten(1, (heads, 2, aligned(depth)))[:, :, :, :depth]
    variance = (kv * kv).sum(3, keepdim=True).clamp(min=1e-30) / (depth - 1)
    units = kv * (variance.sqrt() + STD_EPS).reciprocal()
    k, v = units.unbind(2)
    return torch.cat([k @ v.mT, units.sum(4)], 2)


def stage_gelu(route: Route, x: Tensor, stage: Tensor, bias: Tensor | None = None) -> Tensor:
    if not route.is_reference:
        return _stage_gelu(route, Product(x, stage, bias))
    assert bias is not None
    if stage.shape[0] == 1:
        return F.gelu(pointwise(x, stage[0].T, bias[0]))
    return F.gelu(pointwise(x, stage.mT) + bias[..., None, None])


def stage_moments(
    route: Route, x: Tensor, stage: Tensor, bias: Tensor | None, heads: int, depth: int
) -> Tensor:
    """The stage makes each head's centred k and v, both padded to a multiple of 16. This divides
    each by its deviation, and returns (batch, heads, depth + 2, depth): Σ kᵀv, then Σ k and Σ v."""
    if not route.is_reference:
        return _stage_moments(route, Product(x, stage, bias), heads, depth)
    assert bias is not None
    values = torch.baddbmm(bias[..., None], stage.mT.expand(x.shape[0], -1, -1), x.flatten(2))
    return moments_of(values.mT, heads, depth)


choose_route = _stage_gelu.choose
