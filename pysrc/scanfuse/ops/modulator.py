"""C²SSM's modulator in two passes: one finds the gates, and one is a 1×1 with them folded in."""

from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.ops.checks import check, check_map
from scanfuse.ops.conv import pointwise
from scanfuse.ops.layout import pixel_count, pixels
from scanfuse.ops.precision import in_full_precision
from scanfuse.ops.registry import recomputed, register, register_gradient
from scanfuse.reference import modulator as reference

Affine = tuple[Tensor, Tensor]


@register(
    "modulator",
    "(Tensor x, Tensor weight, str backend) -> (Tensor, Tensor)",
    lambda x, *_: pixel_count(x) * 2 * 7 * 7,
)
def _modulator_pools(x: Tensor, weight: Tensor, kernels: Any, launch: bool) -> Affine:
    check_map("x", x)
    check("weight", weight, (1, 2, 7, 7), like=x)
    batch, channels, height, width = x.shape
    pooled = x.new_empty(batch, 2, channels, dtype=torch.float32)
    gate = x.new_empty(batch, 1, height, width, dtype=torch.float32)
    if launch and batch > 0:
        kernels.modulator_pools(pooled, gate[:, 0], pixels(x), weight.reshape(2 * 7, 7))
    return pooled, gate


register_gradient(_modulator_pools, recomputed(reference.pools))


def _fold(pooled: Tensor, squeeze: Tensor, excite: Tensor, first: Tensor, second: Tensor) -> Tensor:
    gated = first.flatten(1) * reference.channel_gate(pooled, squeeze, excite)[:, None]
    return torch.cat([gated, second.flatten(1).expand_as(gated)], 2)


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
    weight = in_full_precision(_fold, pooled, squeeze, excite, channel_conv[0], spatial_conv[0])
    bias = channel_conv[1] + spatial_conv[1]
    return pointwise(x, weight, bias, other=x, other_scale=gate, residual=residual)
