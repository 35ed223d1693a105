"""Sums of one or two 1×1 convolutions, with their gates, residual and ReLU; and their gradients.

A program takes a block of one item's pixels and up to 128 output channels, which stay in registers
while it walks along the input channels. Two terms of one map read it once.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import SIDES, pixel_block, planar_or_aligned, read_pixels, write_pixels
from ..core.products import dot
from ..core.sums import OuterSum, Sum, add_up, gated, outer_sums
from ..core.tiles import dot_side, fixed, launch, read_matrix, read_vector, write

WIDEST = 128  # of a program's outputs


class Term(NamedTuple):
    """As in scanfuse.backends.signatures."""

    x: Tensor | None
    weight: Tensor | None
    bias: Tensor | None = None
    by_channel: Tensor | None = None
    by_pixel: Tensor | None = None


ABSENT = Term(None, None)  # Triton 3.6 cannot ask whether a tuple that holds a None is None


@triton.jit
def _matrix(
    weight: tl.tuple, item: tl.tensor, o: tl.tensor, c: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    if len(weight) == 4:
        matrix = read_matrix(weight, (item,), o, SHAPE[0], c, SHAPE[1])
    else:
        matrix = read_matrix(weight, (), o, SHAPE[0], c, SHAPE[1])
    return matrix


@triton.jit
def _add_terms(
    total: tl.tensor,
    term: tl.tuple,
    twin: tl.tuple,
    pixels: tl.tuple,
    width: tl.tensor,
    o: tl.tensor,
    OUTPUTS: tl.constexpr,
    SIZES: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tensor:
    """`twin` is another term of the same map, or ABSENT. SIZES has the weight's inputs and the
    map's channels, which may be padded with zeros."""
    C: tl.constexpr = SIZES[0]
    DEPTH: tl.constexpr = 16 if C <= 16 else 32
    for first in range(0, C, DEPTH):
        c = first + tl.arange(0, DEPTH)
        x = read_pixels(term.x, pixels, c, SIZES[1])
        matrix = tl.trans(_matrix(term.weight, pixels[0], o, c, (OUTPUTS, C)))
        total = dot(gated(x, term, pixels, width, c, C), matrix, OPERANDS, total)
        if twin.weight is not None:
            matrix = tl.trans(_matrix(twin.weight, pixels[0], o, c, (OUTPUTS, C)))
            total = dot(gated(x, twin, pixels, width, c, C), matrix, OPERANDS, total)
    return total


@triton.jit
def finish(
    out: tl.tuple,
    total: tl.tensor,
    residual: tl.tuple,
    pixels: tl.tuple,
    o: tl.tensor,
    OUTPUTS: tl.constexpr,
    RELU: tl.constexpr,
) -> None:
    if residual is not None:
        total += read_pixels(residual, pixels, o, OUTPUTS)
    if RELU:
        total = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
    tl.debug_barrier()  # as `out` may be one of the inputs
    write_pixels(out, pixels, o, OUTPUTS, total)


@triton.jit(do_not_specialize=SIDES)
def _pointwise_kernel(
    out: tl.tuple,
    first: tl.tuple,
    twin: tl.tuple,
    second: tl.tuple,
    residual: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    OUTPUTS: tl.constexpr,
    FIRST: tl.constexpr,
    SECOND: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    RELU: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    pixels = pixel_block(tl.program_id(0) // TILES, height, width, PIXELS)
    o = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((PIXELS, BLOCK), tl.float32)
    total = _add_terms(total, first, twin, pixels, width, o, OUTPUTS, FIRST, OPERANDS)
    total += read_vector(first.bias, o, OUTPUTS)
    if twin.weight is not None:
        total += read_vector(twin.bias, o, OUTPUTS)
    if second.weight is not None:
        total = _add_terms(total, second, twin, pixels, width, o, OUTPUTS, SECOND, OPERANDS)
        total += read_vector(second.bias, o, OUTPUTS)
    finish(out, total, residual, pixels, o, OUTPUTS, RELU)


def _is_same(a: Tensor, b: Tensor) -> bool:
    places = [(t.storage_offset(), t.shape, t.stride()) for t in (a, b)]
    return a.untyped_storage() is b.untyped_storage() and places[0] == places[1]


def _passed(term: Any) -> Any:
    return (
        ABSENT
        if term is None
        else term._replace(x=planar_or_aligned(term.x), weight=fixed(term.weight))
    )


def _sizes(term: Any) -> tuple[int, int]:
    return term.weight.shape[1 + (term.weight.ndim == 3)], term.x.shape[3]


def tiling(outputs: int, operands: str) -> tuple[int, int]:
    """A program's pixels and output channels."""
    block = dot_side(outputs, WIDEST // 2 if operands == "float32" else WIDEST)
    return 128 if block <= 32 else 64, block


def pointwise(
    out: Tensor, terms: list[Any], residual: Tensor | None, relu: bool, operands: str
) -> None:
    batch, height, width, outputs = out.shape
    first, second = terms[0], terms[1] if len(terms) > 1 else None
    (pixels, block), twin = tiling(outputs, operands), None
    if second is not None and _is_same(first.x, second.x):
        twin, second = second._replace(x=None), None
    if outputs > block and _is_same(out, first.x):  # another program would overwrite it
        first = first._replace(x=first.x.clone())
    programs = batch * triton.cdiv(height * width, pixels) * triton.cdiv(outputs, block)
    sizes = height, width, outputs, _sizes(first), second and _sizes(second), pixels, block
    tensors = (
        planar_or_aligned(out),
        *map(_passed, (first, twin, second)),
        planar_or_aligned(residual),
    )
    launch(_pointwise_kernel, programs, *tensors, *sizes, relu, operands)


@triton.jit
def _through_term(
    term: tl.tuple,
    grad: tl.tuple,
    x: tl.tuple,
    dy: tl.tuple,
    pixels: tl.tuple,
    width: tl.tensor,
    c: tl.tensor,
    OUTPUTS: tl.constexpr,
    C: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> tl.tuple:
    """The gradient of the channels c of the term's map, and their share of its pixel gate's."""
    PIXELS: tl.constexpr = pixels[1].shape[0]
    DEPTH: tl.constexpr = 16 if OUTPUTS <= 16 else 32
    total, share = tl.zeros((PIXELS, c.shape[0]), tl.float32), tl.zeros((1, PIXELS), tl.float32)
    for first in range(0, OUTPUTS, DEPTH):
        o = first + tl.arange(0, DEPTH)
        matrix = _matrix(term.weight, pixels[0], o, c, (OUTPUTS, C))
        total = dot(read_pixels(dy, pixels, o, OUTPUTS), matrix, OPERANDS, total)
    if grad.by_channel is not None:
        by_channel = tl.sum(total * read_pixels(x, pixels, c, C), 0, keep_dims=True)
        part = tl.min(pixels[1] * width + pixels[2]) // PIXELS
        write(
            grad.by_channel, (part,), pixels[0] + tl.arange(0, 1), c, (c < C)[None, :], by_channel
        )
    if grad.by_pixel is not None:
        share = tl.sum(total * read_pixels(x, pixels, c, C), 1)[None, :]
    return gated(total, term, pixels, width, c, C), share


@triton.jit
def _write_gate(grad: tl.tuple, pixels: tl.tuple, width: tl.tensor, values: tl.tensor) -> None:
    if grad.by_pixel is not None:
        item, p = pixels[0] + tl.arange(0, 1), pixels[1] * width + pixels[2]
        write(grad.by_pixel, (), item, p, pixels[3][None, :], values)


@triton.jit(do_not_specialize=SIDES)
def _input_gradient_kernel(
    dx: tl.tuple,
    x: tl.tuple,
    dy: tl.tuple,
    term: tl.tuple,
    grad: tl.tuple,
    twin: tl.tuple,
    twin_grad: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    OUTPUTS: tl.constexpr,
    C: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """A program takes all the channels, as a pixel gate's gradient is a sum over them."""
    pixels = pixel_block(tl.program_id(0), height, width, PIXELS)
    own, twins = tl.zeros((1, PIXELS), tl.float32), tl.zeros((1, PIXELS), tl.float32)
    for first in range(0, C, BLOCK):
        c = first + tl.arange(0, BLOCK)
        total, share = _through_term(term, grad, x, dy, pixels, width, c, OUTPUTS, C, OPERANDS)
        own += share
        if twin.weight is not None:
            more, share = _through_term(
                twin, twin_grad, x, dy, pixels, width, c, OUTPUTS, C, OPERANDS
            )
            total += more
            twins += share
        write_pixels(dx, pixels, c, C, total)
    _write_gate(grad, pixels, width, own)
    if twin.weight is not None:
        _write_gate(twin_grad, pixels, width, twins)


def _input_gradient(grads: list[Any], terms: list[Any], dy: Tensor, operands: str) -> list[Sum]:
    """Of one term, or of two that share a map and its gradient."""
    dx, (batch, height, width, outputs) = grads[0].x, dy.shape
    is_gated = any(t.by_channel is not None or t.by_pixel is not None for t in terms)
    if len(terms) == 1 and not is_gated:
        weight = terms[0].weight
        weight = weight.mT if weight.ndim == 3 else weight.transpose(0, 1)
        pointwise(dx, [Term(dy, weight)], None, False, operands)
        return []
    channels, pixels = dx.shape[3], 64
    blocks, sums = triton.cdiv(height * width, pixels), []
    given: list[Any] = []
    for term, grad in zip(terms, grads, strict=True):
        parts = None
        if grad.by_channel is not None:
            parts = dy.new_empty(blocks, batch, channels, dtype=torch.float32)
            sums.append((grad.by_channel, parts))
        given += (
            _passed(term._replace(x=None, bias=None)),
            Term(None, None, None, parts, grad.by_pixel),
        )
    tensors = *map(planar_or_aligned, (dx, terms[0].x, dy)), *(*given, ABSENT, ABSENT)[:4]
    sizes = height, width, outputs, channels, pixels, dot_side(channels, 64)
    launch(_input_gradient_kernel, batch * blocks, *tensors, *sizes, operands)
    return sums


def pointwise_backward(grads: list[Any], terms: list[Any], dy: Tensor, operands: str) -> None:
    sums = []
    wanted = [(grad, term) for grad, term in zip(grads, terms, strict=True) if grad.x is not None]
    if len(wanted) == 2 and _is_same(grads[0].x, grads[1].x):
        sums += _input_gradient(grads, terms, dy, operands)
    else:
        for grad, term in wanted:
            sums += _input_gradient([grad], [term], dy, operands)
    products = (
        OuterSum(grad.weight, dy, term.x, grad.bias, gate=term, per_item=grad.weight.ndim == 3)
        for grad, term in zip(grads, terms, strict=True)
    )
    add_up(*sums, *outer_sums(operands, *products))
