"""C²SSM's modulator in two passes: one finds the gates, and one is a 1×1 with them folded in."""

from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.ops.checks import check, check_map
from scanfuse.ops.conv import gated_pointwise
from scanfuse.ops.layout import new_map, pixel_count, pixels
from scanfuse.ops.precision import in_full_precision
from scanfuse.ops.registry import or_zeros, register, register_gradient
from scanfuse.reference import modulator as reference

Affine = tuple[Tensor, Tensor]


def _check(x: Any, weight: Any) -> None:
    check_map("x", x)
    check("weight", weight, (1, 2, 7, 7), like=x)


@register(
    "modulator",
    "(Tensor x, Tensor weight, str backend) -> (Tensor, Tensor)",
    lambda x, *_: pixel_count(x) * 2 * 7 * 7,
)
def _modulator_pools(x: Tensor, weight: Tensor, kernels: Any, launch: bool) -> Affine:
    _check(x, weight)
    batch, channels, height, width = x.shape
    pooled = x.new_empty(batch, 2, channels, dtype=torch.float32)
    gate = x.new_empty(batch, 1, height, width, dtype=torch.float32)
    if launch and batch > 0:
        kernels.modulator_pools(pooled, gate[:, 0], pixels(x), weight.reshape(2 * 7, 7))
    return pooled, gate


@register(
    "modulator",
    "(Tensor x, Tensor weight, Tensor pooled, Tensor dpooled, Tensor dlogits,"
    " str backend) -> (Tensor, Tensor)",
    lambda x, *_: 2 * pixel_count(x) * 2 * 7 * 7,
)
def _modulator_pools_backward(x: Tensor, weight: Tensor, *arguments: Any) -> Affine:
    pooled, dpooled, dlogits, kernels, launch = arguments
    _check(x, weight)
    for name, tensor in (("pooled", pooled), ("dpooled", dpooled)):
        check(name, tensor, (x.shape[0], 2, x.shape[1]), like=x)
    check("dlogits", dlogits, (x.shape[0], 1, *x.shape[2:]), like=x)
    dx, dweight = new_map(x, x.shape[1]), weight.new_zeros(weight.shape)
    if launch and x.shape[0] > 0:
        taps = dweight.view(2 * 7, 7), pixels(x), weight.reshape(2 * 7, 7)
        kernels.modulator_pools_backward(pixels(dx), *taps, pooled, dpooled, dlogits[:, 0])
    return dx, dweight


def _gradient(inputs: Any, kept: Any, *incoming: Any) -> Affine:
    dpooled, dgate = or_zeros(incoming, kept)
    dlogits = torch.ops.aten.sigmoid_backward(dgate, kept[1])
    return _modulator_pools_backward(*inputs[:2], kept[0], dpooled, dlogits, inputs[2])


register_gradient(_modulator_pools, _gradient, keep=lambda _, output: output)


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
    if backends.wants_reference(x):
        gates = squeeze, excite, spatial_weight
        y = in_full_precision(reference.modulate, x, *gates, *channel_conv, *spatial_conv)
        return (y if residual is None else y + residual).to(x.dtype)
    backend = backends.choose("modulator", x)
    if backend == backends.REFERENCE:
        pooled, gate = reference.pools(x, spatial_weight.to(x.dtype))
    else:
        pooled, gate = _modulator_pools(x, spatial_weight, backend)
    by_channel = in_full_precision(reference.channel_gate, pooled, squeeze, excite)[:, None]
    weights, bias = (
        (channel_conv[0].flatten(1), spatial_conv[0].flatten(1)),
        channel_conv[1] + spatial_conv[1],
    )
    return gated_pointwise(
        x, by_channel, *weights, bias=bias, other=x, other_scale=gate, residual=residual
    )
