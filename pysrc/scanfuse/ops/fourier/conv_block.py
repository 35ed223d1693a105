"""MambaSR's FFT conv block, as one registered op.

Its gate and last two 1×1 convolutions are one pass, and the Fourier branch's residual is added in
the spectrum. That branch's maps are written and read in the layout that the transforms take.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scanfuse.backends.composed.regions import Boxes
from scanfuse.backends.gpu.fourier import GpuFourier
from scanfuse.backends.gpu.library import Library
from scanfuse.backends.signatures import Kernels, Term
from scanfuse.dispatch.checks import are_tensors, check, check_map
from scanfuse.dispatch.gradients import gradients_like, needs_grad
from scanfuse.dispatch.layout import matrix, new_map, pixel_count, pixels
from scanfuse.dispatch.precision import as_reference
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.ops.conv.conv3x3 import input_gradient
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
    gate: Tensor
    folded: Tensor  # the product of conv3's second half with conv2


class Result(NamedTuple):
    y: Tensor
    kept: Kept  # with empty maps, unless they were asked for


def _check(x: Tensor, weights: Weights) -> None:
    check_map("x", x)
    if x.shape[1] < 2:
        raise ValueError(f"x must have at least 2 channels, got {x.shape[1]}")
    for (name, shape), weight in zip(_shapes(x.shape[1]).items(), weights, strict=True):
        check(name, weight, shape, like=x)


def _small_shapes(x: Tensor) -> list[tuple[int, int]]:
    """Of what is kept beside the maps."""
    batch, channels = x.shape[:2]
    return [(batch, channels), (batch, channels), (channels, channels // 2)]


def _neighbours(by_channel: Tensor) -> Tensor:
    """(batch, C, 3)"""
    return torch.constant_pad_nd(by_channel, (1, 1)).unfold(1, 3, 1)


def _last_terms(s: Tensor, v: Tensor, gate: Tensor, conv3: Tensor, folded: Tensor) -> list[Term]:
    return [Term(s, conv3.narrow(1, 0, s.shape[3]), by_channel=gate), Term(v, folded)]


def _second_half(conv3: Tensor) -> Tensor:
    return matrix(conv3).narrow(1, conv3.shape[0], conv3.shape[0])


def _multiply_adds(x: Tensor, weights: Weights) -> int:
    batch, channels, *sides = x.shape
    convolutions = weights.first, weights.second, weights.conv1, weights.conv2
    per_pixel = sum(w.numel() for w in convolutions) + channels * channels
    spectral = fourier.multiply_adds((batch, channels // 2, *sides), weights.unit)
    return pixel_count(x) * per_pixel + spectral


def _convolutions(kernels: Kernels) -> Kernels:
    return kernels if kernels.has("conv3x3") else Library(kernels)


def _new_branch(kernels: Kernels, x: Tensor) -> Tensor:
    """cuFFT takes half types only at some sizes."""
    dtype = torch.float32 if isinstance(kernels, GpuFourier) else x.dtype
    return fourier.new_transformed(kernels, x, x.shape[1] // 2, dtype)


def _fill_gate(gate: Tensor, means: Tensor, s: Tensor, eca: Tensor, kernels: Kernels) -> None:
    if kernels.has("channel_gate"):
        return kernels.channel_gate(gate, means, s, eca)
    if isinstance(kernels, GpuFourier):
        torch.mean(s, (1, 2), dtype=torch.float32, out=means)
    else:
        kernels.box_means(means[:, None, None], s, *Boxes(1).spans(s))
    torch.sigmoid((_neighbours(means) * eca).sum(2), out=gate)


def _gate_backward(
    ds: Tensor, deca: Tensor, kept: Kept, eca: Tensor, dgate: Tensor, kernels: Kernels
) -> None:
    if kernels.has("channel_gate_backward"):
        return kernels.channel_gate_backward(ds, deca, kept.gate, kept.means, eca, dgate)
    dlogits = _neighbours(torch.ops.aten.sigmoid_backward.default(dgate, kept.gate)).flip(2)
    deca.copy_((dlogits * kept.means.unsqueeze(2)).sum((0, 1)))
    dmeans = (dlogits * eca).sum(2)[:, None, None]
    if isinstance(kernels, GpuFourier):
        ds.add_(dmeans, alpha=1 / ds.shape[1:3].numel())
    else:
        kernels.box_means_backward(ds, dmeans, *Boxes(1).spans(ds))


@register(Kernels.fourier_forward, _multiply_adds)
def _fft_conv_block(kernels: Kernels, x: Tensor, weights: Weights, keep: bool) -> Iterator[Result]:
    _check(x, weights)
    first, first_bias, second, second_bias, conv1, unit, conv2, conv3, eca = weights
    batch, channels, *sides = x.shape
    y, shapes = new_map(x, channels), _small_shapes(x)
    means, gate, folded = small = [x.new_empty(shape, dtype=torch.float32) for shape in shapes]
    if keep:
        maps = [new_map(x, channels) for _ in "hs"] + [_new_branch(kernels, x) for _ in "uv"]
    yield Result(y, Kept._make([*(maps if keep else [x.new_empty(0) for _ in "hsuv"]), *small]))
    convolutions = _convolutions(kernels)
    hidden, s = maps[:2] if keep else (new_map(x, channels), y)  # s then becomes the result
    source, hidden, s = pixels(x), pixels(hidden), pixels(s)
    convolutions.conv3x3(hidden, source, first.flatten(2), first_bias, None, True, False)
    convolutions.conv3x3(s, hidden, second.flatten(2), second_bias, source, False, False)
    _fill_gate(gate, means, s, eca, kernels)
    if keep:
        u, v = maps[2:]
    elif isinstance(kernels, GpuFourier):
        del hidden
        u, v = [_new_branch(kernels, x)] * 2
    else:  # they take the place of the first map
        halves = hidden.view(-1)[: 2 * pixel_count(x) * (channels // 2)]
        u, v = halves.view(2, batch, *sides, -1).movedim(4, 2).unbind()
    convolutions.pointwise(pixels(u), [Term(source, conv1)], None, True)
    fourier.fill(v, kernels.fourier_forward, pixels(u), matrix(unit), None, True)
    kernels.matmul(folded[None, None], _second_half(conv3)[None, None], matrix(conv2), False)
    terms = _last_terms(s, pixels(v), gate, conv3, folded)
    convolutions.pointwise(pixels(y), terms, None, False)


def _through_relu(dy: Tensor, y: Tensor) -> None:
    torch.ops.aten.threshold_backward.grad_input(dy, y, 0, grad_input=dy)


def _last_backward(
    grads: Weights, weights: Weights, kept: Kept, dy: Tensor, kernels: Kernels
) -> tuple[Tensor, Tensor]:
    """Fills the gradients of conv2, conv3 and eca. Returns those of s and v."""
    s, v = pixels(kept.s), pixels(kept.v)
    ds, dv = pixels(new_map(kept.s, s.shape[3])), pixels(_new_branch(kernels, kept.s))
    dgate, dfolded = (t.new_empty(t.shape) for t in (kept.gate, kept.folded))
    terms = _last_terms(s, v, kept.gate, weights.conv3, kept.folded)
    dterms = _last_terms(ds, dv, dgate, grads.conv3, dfolded)
    _convolutions(kernels).pointwise_backward(dterms, terms, pixels(dy))
    conv2, half = matrix(weights.conv2), _second_half(weights.conv3)
    kernels.outer_sum(matrix(grads.conv2), half[None, None], dfolded[None, None])
    kernels.outer_sum(_second_half(grads.conv3), dfolded.T[None, None], conv2.T[None, None])
    _gate_backward(ds, grads.eca, kept, weights.eca, dgate, kernels)
    return ds, dv


@_fft_conv_block.backward(Kernels.fourier_backward)
def _fft_conv_block_backward(
    kernels: Kernels, x: Tensor, weights: Weights, kept: Kept, dy: Tensor
) -> Iterator[Gradients]:
    _check(x, weights)
    batch, channels, *sides = x.shape
    for name, tensor in (("hidden", kept.hidden), ("s", kept.s), ("dy", dy)):
        check(name, tensor, x.shape, like=x)
    for name, tensor in (("u", kept.u), ("v", kept.v)):
        check(name, tensor, (batch, channels // 2, *sides), like=x)
    for name, shape in zip(Kept._fields[4:], _small_shapes(x), strict=True):
        check(name, getattr(kept, name), shape, like=x, dtypes=(torch.float32,))
    dx, grads = new_map(x, channels), gradients_like(weights, torch.contiguous_format)
    yield dx, *grads
    ds, dv = _last_backward(grads, weights, kept, dy, kernels)
    dx, x, hidden, u = (pixels(t) for t in (dx, x, kept.hidden, kept.u))
    du = torch.empty_like(dv)
    kernels.fourier_backward(du, matrix(grads.unit), None, u, matrix(weights.unit), None, True, dv)
    _through_relu(du, u)
    convolutions = _convolutions(kernels)
    convolutions.pointwise_backward([Term(dx, grads.conv1)], [Term(x, weights.conv1)], du)
    dx += ds
    convolutions.conv3x3_backward(grads.second.flatten(2), grads.second_bias, hidden, ds)
    input_gradient(dhidden := torch.empty_like(ds), ds, weights.second, None, convolutions)
    _through_relu(dhidden, hidden)
    convolutions.conv3x3_backward(grads.first.flatten(2), grads.first_bias, x, dhidden)
    input_gradient(dx, dhidden, weights.first, dx, convolutions)


@_fft_conv_block.gradient()
def _gradient(
    route: Route, x: Tensor, weights: Weights, keep: bool, kept: Kept, dy: Tensor
) -> Gradients:
    kept = kept if keep else _fft_conv_block(route, x, weights, True).kept
    return _fft_conv_block_backward(route, x, weights, kept, dy)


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
    route = _fft_conv_block.choose(x, backend)
    if not route.is_reference:
        return _fft_conv_block(route, x, ordered, needs_grad(x, *ordered)).y
    _check(x, ordered)
    return as_reference(reference.fft_conv_block, x, *ordered).to(x.dtype)
