"""C²SSM's changes of resolution. The first and last never make a wide map at full size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse import backends
from scanfuse.dispatch.precision import in_full_precision, like
from scanfuse.ops.conv.conv3x3 import conv3x3
from scanfuse.ops.conv.pointwise import pointwise
from scanfuse.reference import conv as reference

Affine = tuple[Tensor, Tensor]


def _strided(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    x = x.contiguous(memory_format=torch.channels_last)
    return F.conv2d(x, weight.to(x.dtype), bias.to(x.dtype), stride=2, padding=padding)


def down(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Pixel-unshuffle by 2, then 1×1."""
    if backends.wants_reference(x):
        return reference.down(x, *like(x, weight, bias))
    return _strided(x, weight.reshape(weight.shape[0], -1, 2, 2), bias, 0)


def up(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """1×1, then pixel-shuffle by 2."""
    return F.pixel_shuffle(pointwise(x, weight, bias), 2)


def _taps(like: Tensor) -> Tensor:
    """[a, u, t] is 1 where tap u, from pixel a of a pair, lands on the t-th of the four it sees."""
    steps = torch.arange(4, device=like.device)
    return (steps[:2, None, None] + steps[:3, None] == steps).to(like.dtype)


def _fold_stem(conv: Tensor, conv_bias: Tensor, mix: Tensor, mix_bias: Tensor) -> Affine:
    mix, taps = mix.reshape(mix.shape[0], -1, 2, 2), _taps(conv)
    product = torch.einsum("ocab,ciuv->oiaubv", mix, conv)
    weight = taps.flatten(0, 1).T @ product.flatten(4).flatten(2, 3) @ taps.flatten(0, 1)
    return weight, mix_bias + (mix * conv_bias[:, None, None]).sum((1, 2, 3))


def conv_then_down(x: Tensor, conv: Affine, mix: Affine) -> Tensor:
    """3×3 and `down`, as one 4×4 convolution of stride 2."""
    if backends.wants_reference(x):
        return down(conv3x3(x, *conv), *mix)
    weight, bias = in_full_precision(_fold_stem, *conv, *mix)
    return _strided(x, weight, bias, 1)


def _fold_tail(mix: Tensor, mix_bias: Tensor, conv: Tensor, height: int, width: int) -> Affine:
    # The bias of the 1×1 is one more input channel: ones on the map, and zeros beyond it.
    mix = torch.cat([mix.flatten(1), mix_bias[:, None]], 1).unflatten(0, (-1, 2, 2))
    taps = F.pad(_taps(conv), (1, 1)).unflatten(2, (3, 2))
    spread = torch.einsum("cmuv,aupe->cmvape", conv, taps)
    spread = torch.einsum("cmvape,bvqf->cabpqmef", spread, taps)
    weight = torch.einsum("cabpqmef,mefi->cabipq", spread, mix).flatten(0, 2)
    rows, columns = (
        F.pad(conv.new_ones(size), (1, 1))[
            torch.arange(size, device=conv.device)[:, None] + torch.arange(3, device=conv.device)
        ]
        for size in (height, width)
    )
    by_row = torch.einsum("yp,cpq->yqc", rows, weight[:, -1])
    return weight[:, :-1], (columns @ by_row).movedim(-1, 0)


def up_then_conv(x: Tensor, mix: Affine, conv: Affine) -> Tensor:
    """`up` and 3×3, as one 3×3 convolution at half size."""
    if backends.wants_reference(x):
        return conv3x3(up(x, *mix), *conv)
    weight, bias_map = in_full_precision(_fold_tail, *mix, conv[0], x.shape[2], x.shape[3])
    bias_map = bias_map.expand(x.shape[0], -1, -1, -1)
    return F.pixel_shuffle(conv3x3(x, weight, conv[1].repeat_interleave(4), residual=bias_map), 2)
