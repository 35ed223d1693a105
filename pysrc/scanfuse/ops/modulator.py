"""C²SSM's modulator in two passes: one finds the gates, and one applies them and the two 1×1s."""

from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Gates, ModulatorWeights, Term
from scanfuse.dispatch.checks import check, check_beside, check_map, check_matrix
from scanfuse.dispatch.layout import matrix, new_map, pixel_count, pixels
from scanfuse.dispatch.precision import in_full_precision
from scanfuse.dispatch.registry import gradients_like, register, register_gradient
from scanfuse.reference import modulator as reference

Affine = tuple[Tensor, Tensor]

_INPUTS = (
    "Tensor x, Tensor squeeze, Tensor excite, Tensor spatial, Tensor channel_weight,"
    " Tensor channel_bias, Tensor spatial_weight, Tensor spatial_bias"
)
_GATES = "Tensor by_channel, Tensor by_pixel, Tensor pools"


def _check(x: Any, squeeze: Any, excite: Any, spatial: Any, *convs: Any) -> None:
    check_map("x", x)
    channels = x.shape[1]
    narrow = check_matrix("squeeze", squeeze, "narrow", channels, x)
    check_matrix("excite", excite, channels, narrow, x)
    check("spatial", spatial, (1, 2, 7, 7), like=x)
    for weight, bias in (convs[:2], convs[2:]):
        check_matrix("a convolution's weight", weight, channels, channels, x)
        check("a convolution's bias", bias, (channels,), like=x)


def _gate_shapes(x: Tensor) -> list[tuple[int, ...]]:
    batch, channels, height, width = x.shape
    return [(batch, channels), (batch, height * width), (batch, 2, channels)]


def _new_gates(x: Tensor) -> Gates:
    return Gates._make([x.new_empty(shape, dtype=torch.float32) for shape in _gate_shapes(x)])


def _kernel_view(x: Tensor, weights: Any, gates: Gates) -> tuple[ModulatorWeights, list[Term]]:
    squeeze, excite, spatial, first, first_bias, second, second_bias = weights
    terms = [
        Term(x, first, first_bias, by_channel=gates.by_channel),
        Term(x, second, second_bias, by_pixel=gates.by_pixel),
    ]
    return ModulatorWeights(matrix(squeeze), matrix(excite), spatial.select(0, 0)), terms


def _multiply_adds(x: Any, *_: Any) -> int:
    return pixel_count(x) * 2 * (7 * 7 + x[1] * x[1])


@register(
    "modulator",
    f"({_INPUTS}, Tensor? residual, str backend) -> (Tensor y, {_GATES})",
    _multiply_adds,
)
def _modulator(*arguments: Any) -> tuple[Tensor, ...]:
    x, *tensors, residual, kernels, launch = arguments
    _check(x, *tensors)
    check_beside("residual", residual, x, x.shape[1])
    y, gates = new_map(x, x.shape[1]), _new_gates(x)
    if launch and x.shape[0] > 0:
        weights, terms = _kernel_view(x := pixels(x), tensors, gates)
        kernels.modulator_gates(gates, x, weights)
        kernels.pointwise(pixels(y), terms, pixels(residual), False)
    return y, *gates


@register(
    "modulator",
    f"({_INPUTS}, {_GATES}, Tensor dy, str backend) -> Tensor[]",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _modulator_backward(*arguments: Any) -> list[Tensor]:
    x, *tensors = arguments[:8]
    gates = Gates(*arguments[8:11])
    dy, kernels, launch = arguments[11:]
    _check(x, *tensors)
    for name, gate, shape in zip(gates._fields, gates, _gate_shapes(x), strict=True):
        check(name, gate, shape, like=x)
    check("dy", dy, x.shape, like=x)
    dx, grads = new_map(x, x.shape[1]), gradients_like(tensors, zeroed=x.shape[0] == 0)
    if launch and x.shape[0] > 0:
        dweights, dterms = _kernel_view(result := pixels(dx), grads, dgates := _new_gates(x))
        weights, terms = _kernel_view(x := pixels(x), tensors, gates)
        kernels.pointwise_backward(dterms, terms, pixels(dy))
        kernels.modulator_gates_backward(result, dweights, x, weights, gates, dgates)
    return [dx, *grads]


def _gradient(inputs: Any, kept: Any, dy: Tensor, *_: Any) -> list[Tensor | None]:
    *tensors, residual, backend = inputs
    return [*_modulator_backward(*tensors, *kept, dy, backend), None if residual is None else dy]


register_gradient(_modulator, _gradient, keep=lambda _, output: output[1:])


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
    tensors = x, squeeze, excite, spatial_weight, *channel_conv, *spatial_conv
    backend = backends.choose("modulator", x)
    if backend != backends.REFERENCE:
        return _modulator(*tensors, residual, backend)[0]
    y = in_full_precision(reference.modulate, *tensors)
    return (y if residual is None else y + residual).to(x.dtype)
