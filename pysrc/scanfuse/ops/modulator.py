"""C²SSM's modulator in two passes: one finds the gates, and one applies them and the two 1×1s."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from scanfuse.backends.signatures import Gates, Kernels, ModulatorWeights, Term
from scanfuse.dispatch.checks import check, check_beside, check_map, check_matrix
from scanfuse.dispatch.gradients import gradients_like
from scanfuse.dispatch.layout import matrix, new_map, pixel_count, pixels
from scanfuse.dispatch.precision import as_reference
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.reference import modulator as reference

Affine = tuple[Tensor, Tensor]


class Weights(NamedTuple):
    squeeze: Tensor
    excite: Tensor
    spatial: Tensor
    first: Tensor  # the 1×1 after the channel gate
    first_bias: Tensor
    second: Tensor  # and after the spatial one
    second_bias: Tensor


class Result(NamedTuple):
    y: Tensor
    gates: Gates


def _check(x: Tensor, weights: Weights) -> None:
    check_map("x", x)
    channels = x.shape[1]
    narrow = check_matrix("squeeze", weights.squeeze, "narrow", channels, x)
    check_matrix("excite", weights.excite, channels, narrow, x)
    check("spatial", weights.spatial, (1, 2, 7, 7), like=x)
    for weight, bias in (
        (weights.first, weights.first_bias),
        (weights.second, weights.second_bias),
    ):
        check_matrix("a convolution's weight", weight, channels, channels, x)
        check("a convolution's bias", bias, (channels,), like=x)


def _gate_shapes(x: Tensor) -> list[tuple[int, ...]]:
    batch, channels, height, width = x.shape
    return [(batch, channels), (batch, height * width), (batch, 2, channels)]


def _new_gates(x: Tensor) -> Gates:
    return Gates._make([x.new_empty(shape, dtype=torch.float32) for shape in _gate_shapes(x)])


def _kernel_view(x: Tensor, weights: Weights, gates: Gates) -> tuple[ModulatorWeights, list[Term]]:
    squeeze, excite, spatial, first, first_bias, second, second_bias = weights
    terms = [
        Term(x, first, first_bias, by_channel=gates.by_channel),
        Term(x, second, second_bias, by_pixel=gates.by_pixel),
    ]
    return ModulatorWeights(matrix(squeeze), matrix(excite), spatial.select(0, 0)), terms


@register(Kernels.modulator_gates, lambda x: pixel_count(x) * 2 * (7 * 7 + x.shape[1] ** 2))
def _modulator(
    kernels: Kernels, x: Tensor, weights: Weights, residual: Tensor | None
) -> Iterator[Result]:
    _check(x, weights)
    check_beside("residual", residual, x, x.shape[1])
    y, gates = new_map(x, x.shape[1]), _new_gates(x)
    yield Result(y, gates)
    gating, terms = _kernel_view(x := pixels(x), weights, gates)
    kernels.modulator_gates(gates, x, gating)
    kernels.pointwise(pixels(y), terms, pixels(residual), False)


@_modulator.backward(Kernels.modulator_gates_backward)
def _modulator_backward(
    kernels: Kernels, x: Tensor, weights: Weights, gates: Gates, dy: Tensor
) -> Iterator[Gradients]:
    _check(x, weights)
    for name, gate, shape in zip(gates._fields, gates, _gate_shapes(x), strict=True):
        check(name, gate, shape, like=x)
    check("dy", dy, x.shape, like=x)
    dx, grads = new_map(x, x.shape[1]), gradients_like(weights)
    yield dx, *grads
    dgating, dterms = _kernel_view(dx := pixels(dx), grads, dgates := _new_gates(x))
    gating, terms = _kernel_view(x := pixels(x), weights, gates)
    kernels.pointwise_backward(dterms, terms, pixels(dy))
    kernels.modulator_gates_backward(dx, dgating, x, gating, gates, dgates)


@_modulator.gradient()
def _gradient(route: Route, x: Tensor, weights: Weights, gates: Gates, dy: Tensor) -> Gradients:
    return *_modulator_backward(route, x, weights, gates, dy), dy


def modulate(
    x: Tensor,
    squeeze: Tensor,
    excite: Tensor,
    spatial_weight: Tensor,
    channel_conv: Affine,
    spatial_conv: Affine,
    residual: Tensor | None = None,
) -> Tensor:
    """`channel_conv(g_c · x) + spatial_conv(g_s · x) + residual`"""
    weights = Weights(squeeze, excite, spatial_weight, *channel_conv, *spatial_conv)
    route = _modulator.choose(x)
    if not route.is_reference:
        return _modulator(route, x, weights, residual).y
    y = as_reference(reference.modulate, x, *weights)
    return (y if residual is None else y + residual).to(x.dtype)
