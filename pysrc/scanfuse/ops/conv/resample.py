"""C²SSM's changes of resolution. The first and last never make a wide map at full size."""

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse import backends
from scanfuse.dispatch.precision import in_full_precision, like
from scanfuse.ops.conv.conv3x3 import conv3x3
from scanfuse.ops.conv.padding import crop_or_pad
from scanfuse.ops.conv.strided import grow, shrink
from scanfuse.reference import conv as reference

Affine = tuple[Tensor, Tensor]


def down(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Pixel-unshuffle by 2, then 1×1."""
    if backends.wants_reference(x):
        return reference.down(x, *like(x, weight, bias))
    return shrink(x, weight.reshape(weight.shape[0], -1, 2, 2), bias)


def up(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """1×1, then pixel-shuffle by 2."""
    if backends.wants_reference(x):
        return reference.up(x, *like(x, weight, bias))
    return grow(x, weight.flatten(1).T.unflatten(1, (-1, 2, 2)), bias.unflatten(0, (-1, 2, 2)))


def _overlap(squares: Tensor, taps: Tensor) -> Tensor:
    """Joins (a, between, 4) and (b, 3, 3, between) into (a, b, 4, 4): each of a square's four
    pixels has its 3×3."""
    taps = taps.reshape(-1, squares.shape[1]).expand(len(squares), -1, -1)
    return F.fold(taps.bmm(squares), (4, 4), 3)


def _fold_stem(conv: Tensor, conv_bias: Tensor, mix: Tensor, mix_bias: Tensor) -> Affine:
    mix = mix.reshape(len(mix), -1, 4)
    return _overlap(mix, conv.movedim(0, -1)), mix_bias.addmv(mix.sum(2), conv_bias)


def conv_then_down(x: Tensor, conv: Affine, mix: Affine) -> Tensor:
    """3×3 and `down`, as one 4×4 convolution of stride 2."""
    if backends.wants_reference(x):
        return down(conv3x3(x, *conv), *mix)
    return shrink(x, *in_full_precision(_fold_stem, *conv, *mix))


def _fold_tail(mix: Tensor, mix_bias: Tensor, conv: Tensor, conv_bias: Tensor) -> Affine:
    """The bias of the 1×1 is one more input channel: ones on the map, and zeros beyond it. That of
    the 3×3 joins its middle taps, which cover each output pixel once."""
    squares = torch.cat([mix.flatten(1).T, mix_bias[None]]).unflatten(1, (-1, 4))
    weight, spread = _overlap(squares, conv.flip(2, 3).movedim(1, -1)).split(len(squares) - 1)
    return weight, spread[0] + F.pad(conv_bias[:, None, None].expand(-1, 2, 2), (1, 1, 1, 1))


def up_then_conv(x: Tensor, mix: Affine, conv: Affine, residual: Tensor) -> Tensor:
    """`up` and 3×3, as one transposed 4×4 convolution; cropped to the residual, and added to it."""
    if backends.wants_reference(x):
        y = conv3x3(up(x, *mix), *conv)
        return residual + crop_or_pad(y, residual.shape[2], residual.shape[3])
    weight, spread = in_full_precision(_fold_tail, *mix, *conv)
    return grow(x, weight, spread, residual)
