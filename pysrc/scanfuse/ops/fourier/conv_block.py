"""MambaSR's FFT conv block. Its gate and last two 1×1 convolutions are one pass.

Where the convolutions have kernels the block is one registered op. Elsewhere they are PyTorch's.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.composed.regions import regions
from scanfuse.backends.signatures import Kernels, Term
from scanfuse.dispatch.checks import are_tensors, check, check_map
from scanfuse.dispatch.gradients import gradients_like, needs_grad
from scanfuse.dispatch.layout import matrix, new_map, pixel_count, pixels
from scanfuse.dispatch.precision import in_full_precision
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.ops.conv.conv3x3 import conv3x3, input_gradient
from scanfuse.ops.conv.pointwise import pointwise
from scanfuse.ops.fourier import unit as fourier
from scanfuse.reference import fourier as reference


def _shapes(channels: int) -> dict[str, tuple[int, ...]]:
    half = channels // 2
    return {
        "main_spatial.0.weight": (channels, channels, 3, 3),
        "main_spatial.0.bias": (channels,),
        "main_spatial.2.weight": (channels, channels, 3, 3),
        "main_spatial.2.bias": (channels,),
        "conv1.0.weight": (half, channels, 1, 1),
        "fu.conv_layer.weight": (2 * half, 2 * half, 1, 1),
        "conv2.weight": (channels, half, 1, 1),
        "conv3.weight": (channels, 2 * channels, 1, 1),
        "eca.conv.weight": (1, 1, 3),
    }


WEIGHT_NAMES = tuple(_shapes(2))


class Weights(NamedTuple):
    first: Tensor
    first_bias: Tensor
    second: Tensor
    second_bias: Tensor
    conv1: Tensor
    unit: Tensor
    conv2: Tensor
    conv3: Tensor
    eca: Tensor


class Kept(NamedTuple):
    hidden: Tensor
    s: Tensor
    u: Tensor
    v: Tensor  # u + fourier_unit(u)
    means: Tensor  # of s


class Result(NamedTuple):
    y: Tensor
    kept: Kept  # with empty maps, unless they were asked for


def _check(x: Tensor, weights: Weights) -> None:
    check_map("x", x)
    if x.shape[1] < 2:
        raise ValueError(f"x must have at least 2 channels, got {x.shape[1]}")
    for (name, shape), weight in zip(_shapes(x.shape[1]).items(), weights, strict=True):
        check(name, weight, shape, like=x)


def _neighbours(by_channel: Tensor) -> Tensor:
    """(batch, C, 3)"""
    return torch.constant_pad_nd(by_channel, (1, 1)).unfold(1, 3, 1)


def _gate(means: Tensor, eca: Tensor) -> Tensor:
    return (_neighbours(means) * eca).sum(2).sigmoid()


def _last_terms(s: Tensor, v: Tensor, gate: Tensor, conv3: Tensor, folded: Tensor) -> list[Term]:
    return [Term(s, conv3.narrow(1, 0, s.shape[3]), by_channel=gate), Term(v, folded[0, 0])]


def _folding(conv2: Tensor, conv3: Tensor) -> list[Term]:
    """The product of conv3's second half, taken as a map of one row, with conv2."""
    channels = conv2.shape[0]
    return [Term(conv3.narrow(1, channels, channels).permute(2, 3, 0, 1), conv2.transpose(0, 1))]


def _fold(conv2: Tensor, conv3: Tensor, kernels: Kernels) -> Tensor:
    folded = conv2.new_empty(1, 1, *conv2.shape[:2], dtype=torch.float32)
    kernels.pointwise(folded, _folding(conv2, conv3), None, False)
    return folded


def _multiply_adds(x: Tensor, weights: Weights) -> int:
    batch, channels, *sides = x.shape
    convolutions = weights.first, weights.second, weights.conv1, weights.conv2
    per_pixel = sum(w.numel() for w in convolutions) + channels * channels
    spectral = fourier.multiply_adds((batch, channels // 2, *sides), weights.unit)
    return pixel_count(x) * per_pixel + spectral


@register(Kernels.conv3x3, _multiply_adds)
def _fft_conv_block(kernels: Kernels, x: Tensor, weights: Weights, keep: bool) -> Iterator[Result]:
    _check(x, weights)
    first, first_bias, second, second_bias, conv1, unit, conv2, conv3, eca = weights
    batch, channels, *sides = x.shape
    widths = channels, channels, channels // 2, channels // 2
    y, means = new_map(x, channels), x.new_empty(batch, channels, dtype=torch.float32)
    kept = Kept._make([*(new_map(x, width) if keep else x.new_empty(0) for width in widths), means])
    yield Result(y, kept)
    source, result = pixels(x), pixels(y)
    if keep:
        hidden, s, u, v = (pixels(t) for t in kept[:4])
    else:  # s becomes the result, and u and v take the place of the first map
        hidden, s = pixels(new_map(x, channels)), result
        halves = hidden.view(-1)[: 2 * pixel_count(x) * (channels // 2)]
        u, v = halves.view(2, batch, *sides, -1).unbind()
    kernels.conv3x3(hidden, source, first.flatten(2), first_bias, None, True, False)
    kernels.conv3x3(s, hidden, second.flatten(2), second_bias, source, False, False)
    kernels.box_means(means.view(batch, 1, 1, -1), s, *regions(x.device, x.shape[2:], 1).whole)
    kernels.pointwise(u, [Term(source, conv1)], None, True)
    kernels.fourier_forward(v, u, matrix(unit), None)
    terms = _last_terms(s, v.add_(u), _gate(means, eca), conv3, _fold(conv2, conv3, kernels))
    kernels.pointwise(result, terms, None, False)


def _through_relu(dy: Tensor, y: Tensor) -> None:
    torch.ops.aten.threshold_backward.grad_input(dy, y, 0, grad_input=dy)


def _last_backward(
    grads: Weights, weights: Weights, kept: Kept, dy: Tensor, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    """Fills the gradients of conv2, conv3 and eca. Returns those of s and v."""
    (*_, dconv2, dconv3, deca), (*_, conv2, conv3, eca), (_, s, _, v, means) = grads, weights, kept
    gate, folded = _gate(means, eca), _fold(conv2, conv3, kernels)
    ds, dv = (pixels(new_map(t, t.shape[1])) for t in (s, v))
    dgate, dfolded = torch.empty_like(gate), torch.empty_like(folded)
    terms = _last_terms(pixels(s), pixels(v), gate, conv3, folded)
    kernels.pointwise_backward(_last_terms(ds, dv, dgate, dconv3, dfolded), terms, pixels(dy))
    kernels.pointwise_backward(_folding(dconv2, dconv3), _folding(conv2, conv3), dfolded)
    dlogits = _neighbours(torch.ops.aten.sigmoid_backward.default(dgate, gate)).flip(2)
    deca.copy_((dlogits * means.unsqueeze(2)).sum((0, 1)))
    dmeans = (dlogits * eca).sum(2).view(s.shape[0], 1, 1, -1)
    kernels.box_means_backward(ds, dmeans, *regions(s.device, s.shape[2:], 1).whole)
    return ds, dv


@_fft_conv_block.backward(Kernels.conv3x3_backward)
def _fft_conv_block_backward(
    kernels: Kernels, x: Tensor, weights: Weights, kept: Kept, dy: Tensor
) -> Iterator[Gradients]:
    _check(x, weights)
    batch, channels, *sides = x.shape
    for name, tensor in (("hidden", kept.hidden), ("s", kept.s), ("dy", dy)):
        check(name, tensor, x.shape, like=x)
    for name, tensor in (("u", kept.u), ("v", kept.v)):
        check(name, tensor, (batch, channels // 2, *sides), like=x)
    check("means", kept.means, (batch, channels), like=x, dtypes=(torch.float32,))
    dx, grads = new_map(x, channels), gradients_like(weights, torch.contiguous_format)
    yield dx, *grads
    ds, dv = _last_backward(grads, weights, kept, dy, kernels)
    dx, x, hidden, u = (pixels(t) for t in (dx, x, kept.hidden, kept.u))
    du = torch.empty_like(dv)
    kernels.fourier_backward(du, matrix(grads.unit), None, u, matrix(weights.unit), None, dv)
    _through_relu(du.add_(dv), u)
    kernels.pointwise_backward([Term(dx, grads.conv1)], [Term(x, weights.conv1)], du)
    dx += ds
    kernels.conv3x3_backward(grads.second.flatten(2), grads.second_bias, hidden, ds)
    input_gradient(dhidden := torch.empty_like(ds), ds, weights.second, None, kernels)
    _through_relu(dhidden, hidden)
    kernels.conv3x3_backward(grads.first.flatten(2), grads.first_bias, x, dhidden)
    input_gradient(dx, dhidden, weights.first, dx, kernels)


@_fft_conv_block.gradient()
def _gradient(
    route: Route, x: Tensor, weights: Weights, keep: bool, kept: Kept, dy: Tensor
) -> Gradients:
    kept = kept if keep else _fft_conv_block(route, x, weights, True).kept
    return _fft_conv_block_backward(route, x, weights, kept, dy)


def _last_matrices(means: Tensor, conv2: Tensor, conv3: Tensor, eca: Tensor) -> Tensor:
    """(batch, C, C + C / 2)"""
    spatial, spectral = matrix(conv3).chunk(2, dim=1)
    folded = (spectral @ matrix(conv2)).expand(means.shape[0], -1, -1)
    return torch.cat([spatial * _gate(means, eca)[:, None], folded], 2)


def _around_the_fourier_kernel(x: Tensor, weights: Weights, backend: str) -> Tensor:
    first, first_bias, second, second_bias, conv1, unit, *last = weights
    s = conv3x3(x, first, first_bias, relu=True, prefer=backend)
    s = conv3x3(s, second, second_bias, residual=x, prefer=backend)
    u = pointwise(x, conv1, relu=True, prefer=backend)
    v = fourier.fourier_unit(u, unit, backend=backend).add_(u)
    matrices = in_full_precision(_last_matrices, s.mean((2, 3), dtype=torch.float32), *last)
    return pointwise(s, matrices, other=v, prefer=backend).to(x.dtype)


def fft_conv_block(x: Tensor, *, backend: str | None = None, **weights: Tensor) -> Tensor:
    """`conv3([g·s, conv2(u + fourier_unit(u))])`, for a residual 3×3 branch s with ECA gate g and
    `u = ReLU(conv1(x))`.

    Args:
        x: (batch, C, H, W), with C ≥ 2.
        backend: "reference", "cpu", "triton" or "cuda"; the best for the device if None.
        weights: those of `scanfuse.nn.FFTConv(C)`, under the names in its state dict.

    Returns:
        (batch, C, H, W), in x's dtype.
    """
    for name in weights:
        if name not in WEIGHT_NAMES:
            raise TypeError(f"weights must be named {list(WEIGHT_NAMES)}, got {name!r}")
    found: list[Any] = [weights.get(name) for name in WEIGHT_NAMES]
    ordered = Weights(*found)
    if not are_tensors(x, *ordered):
        _check(x, ordered)
    backend = backends.choose(Kernels.fourier_forward.__name__, x, backend)
    if backends.has_kernel(backend, _fft_conv_block.kernel):
        route = _fft_conv_block.choose(x, backend)
        return _fft_conv_block(route, x, ordered, needs_grad(x, *ordered)).y
    _check(x, ordered)
    if backend == backends.REFERENCE:
        return in_full_precision(reference.fft_conv_block, x, *ordered).to(x.dtype)
    return _around_the_fourier_kernel(x, ordered, backend)
