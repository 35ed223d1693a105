"""The algebra on anchors and centroids, forward and backward, always in float32.

A program has 16 points of one head, numbered through the batch, the regions and a region's K. It
goes along their channels in tiles, and through memory where one stage needs all of the last one's.
The weights' gradients are sums over the points, which cuBLAS makes from operands laid out here.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..core.products import dot
from ..core.tiles import bare, launch, origin, read_matrix, read_vector
from .products import LINES, NORM_FLOOR, read_column, read_rows, write_rows

SIDE = tl.constexpr(64)  # of a tile along what a product sums over
RUN = tl.constexpr(32)  # and along its result


def _launch(kernel: Any, given: Any, depth: int, *tensors: Any) -> None:
    heads, regions, count = given.heads, given.fold**2, given.rows * given.columns
    points = given.x.shape[0] * regions * count
    sizes = points, heads, regions, count, given.x.shape[3], depth
    launch(kernel, heads * triton.cdiv(points, LINES.value), *tensors, *sizes)


@triton.jit
def _own(points: tl.tensor, HEADS: tl.constexpr) -> tl.tuple:
    """This program's head, its points, and which of them exist."""
    i = (tl.program_id(0) // HEADS).to(tl.int64) * LINES + tl.arange(0, LINES)
    return tl.program_id(0) % HEADS, i, i < points


@triton.jit
def _by_region(
    matrices: tl.tuple, own: tl.tuple, HEADS: tl.constexpr, K: tl.constexpr, C: tl.constexpr
) -> tl.tuple:
    """The rows of a bare (batch, fold², heads·K, C + 1)."""
    head, i, real = own
    return matrices[0] + ((i // K * HEADS + head) * K + i % K) * (C + 1), real, 1


@triton.jit
def _by_head(
    matrices: tl.tuple, own: tl.tuple, count: tl.tensor, skip: tl.tensor, WIDTH: tl.constexpr
) -> tl.tuple:
    """The rows of a bare (heads, count, WIDTH), after the first `skip`."""
    head, i, real = own
    return matrices[0] + (head.to(tl.int64) * count + skip + i) * WIDTH, real, 1


@triton.jit
def _of_centroids(
    centroids: tl.tuple, own: tl.tuple, REGIONS: tl.constexpr, K: tl.constexpr
) -> tl.tuple:
    head, i, real = own
    return (
        origin(centroids, (i // (REGIONS * K), head, i // K % REGIONS, i % K)),
        real,
        centroids[5],
    )


@triton.jit
def _joined(
    weight: tl.tuple,
    bias: tl.tuple,
    head: tl.tensor,
    d: tl.tensor,
    c: tl.tensor,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """(d, c) of a head's weight, whose column C is the bias. None is the identity."""
    d, end = head * DEPTH + d, (head + 1) * DEPTH
    if weight is None:
        tile = tl.where((d[:, None] == c[None, :]) & (d < end)[:, None], 1.0, 0.0)
    else:
        tile = read_matrix(weight, (), d, end, c, C)
        tile = tl.where((c == C)[None, :], tl.trans(read_vector(bias, d, end)), tile)
    return tile


@triton.jit
def _through(
    rows: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    head: tl.tensor,
    d: tl.tensor,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """(points, d): the points through a head's 1×1 convolution."""
    total = read_column(rows, C)[:, None] * read_vector(bias, head * DEPTH + d, (head + 1) * DEPTH)
    for first in range(0, C, SIDE):
        c = first + tl.arange(0, SIDE)
        matrix = _joined(weight, None, head, d, c, C, DEPTH)
        total = dot(read_rows(rows, c, C), tl.trans(matrix), "float32", total)
    return total


@triton.jit
def _back_through(
    rows: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    head: tl.tensor,
    c: tl.tensor,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """(points, c): the transpose of `_through`."""
    total = tl.zeros((LINES, RUN), tl.float32)
    for first in range(0, DEPTH, SIDE):
        d = first + tl.arange(0, SIDE)
        matrix = _joined(weight, bias, head, d, c, C, DEPTH)
        total = dot(read_rows(rows, d, DEPTH), matrix, "float32", total)
    return total


@triton.jit
def _inner(first_rows: tl.tuple, second_rows: tl.tuple, WIDTH: tl.constexpr) -> tl.tensor:
    total = tl.zeros((LINES, SIDE), tl.float32)
    for first in range(0, WIDTH, SIDE):
        c = first + tl.arange(0, SIDE)
        total += read_rows(first_rows, c, WIDTH) * read_rows(second_rows, c, WIDTH)
    return tl.sum(total, 1, keep_dims=True)


@triton.jit
def _floored(lengths: tl.tensor) -> tl.tensor:
    return tl.maximum(lengths, NORM_FLOOR, tl.PropagateNan.ALL)


@triton.jit
def _totals(sums: tl.tuple, C: tl.constexpr) -> tl.tensor:
    """An empty region's are 0, and so are its sums."""
    return tl.maximum(read_column(sums, C), 1.0, tl.PropagateNan.ALL)[:, None]


@triton.jit(do_not_specialize=["points"])
def _probes_kernel(
    probes: tl.tuple,
    keys: tl.tuple,
    means: tl.tuple,
    key: tl.tuple,
    bias: tl.tuple,
    points: tl.tensor,
    HEADS: tl.constexpr,
    REGIONS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    own = _own(points, HEADS)
    anchors = (means[0] + own[1] * (C + 1), own[2], 1)
    own_keys = _by_head(keys, own, points, 0, DEPTH)
    squares = tl.zeros((LINES, RUN), tl.float32)
    for first in range(0, DEPTH, RUN):
        d = first + tl.arange(0, RUN)
        tile = _through(anchors, key, bias, own[0], d, C, DEPTH)
        write_rows(own_keys, d, DEPTH, tile)
        squares += tile * tile
    lengths = _floored(tl.sqrt_rn(tl.sum(squares, 1, keep_dims=True)))
    tl.debug_barrier()
    for first in range(0, C + 1, RUN):
        c = first + tl.arange(0, RUN)
        tile = _back_through(own_keys, key, bias, own[0], c, C, DEPTH)
        write_rows(_by_region(probes, own, HEADS, K, C), c, C + 1, tile / lengths)


def probes(kept: Any, given: Any) -> None:
    tensors = *bare(kept.probes, kept.keys, kept.means), given.key, given.key_bias
    _launch(_probes_kernel, given, kept.keys.shape[2], *tensors)


@triton.jit(do_not_specialize=["points"])
def _probes_backward_kernel(
    dmeans: tl.tuple,
    left: tl.tuple,
    right: tl.tuple,
    dprobes: tl.tuple,
    dsums: tl.tuple,
    probes: tl.tuple,
    keys: tl.tuple,
    means: tl.tuple,
    key: tl.tuple,
    bias: tl.tuple,
    points: tl.tensor,
    HEADS: tl.constexpr,
    REGIONS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`left` gets the keys' gradients and then their directions, and `right` what each meets."""
    own = _own(points, HEADS)
    incoming = _by_region(dprobes, own, HEADS, K, C)
    own_keys = _by_head(keys, own, points, 0, DEPTH)
    lengths = tl.sqrt_rn(_inner(own_keys, own_keys, DEPTH))
    along = _inner(incoming, _by_region(probes, own, HEADS, K, C), C + 1)
    along, lengths = tl.where(lengths < NORM_FLOOR, 0.0, along), _floored(lengths)
    dkeys = _by_head(left, own, 2 * points, 0, DEPTH)
    for first in range(0, DEPTH, RUN):
        d = first + tl.arange(0, RUN)
        directions = read_rows(own_keys, d, DEPTH) / lengths
        tile = _through(incoming, key, bias, own[0], d, C, DEPTH) - directions * along
        write_rows(dkeys, d, DEPTH, tile / lengths)
        write_rows(_by_head(left, own, 2 * points, points, DEPTH), d, DEPTH, directions)
    tl.debug_barrier()
    for first in range(0, C + 1, RUN):
        c = first + tl.arange(0, RUN)
        tile = _back_through(dkeys, key, bias, own[0], c, C, DEPTH)
        tile += read_rows(_by_region(dsums, own, HEADS, K, C), c, C + 1)
        write_rows(_by_region(dmeans, own, HEADS, K, C), c, C + 1, tile)
        anchors = read_rows((means[0] + own[1] * (C + 1), own[2], 1), c, C + 1)
        write_rows(_by_head(right, own, 2 * points, 0, C + 1), c, C + 1, anchors)
        tile = read_rows(incoming, c, C + 1)
        write_rows(_by_head(right, own, 2 * points, points, C + 1), c, C + 1, tile)


def probes_backward(grads: Any, given: Any, kept: Any) -> Tensor:
    """Adds to the key's gradient. Returns each head's share of the anchors', like the sums."""
    (heads, count, depth), new = kept.keys.shape, kept.keys.new_empty
    left, right = new(heads, 2 * count, depth), new(heads, 2 * count, kept.means.shape[3])
    outputs = (dmeans := new(kept.sums.shape)), left, right
    tensors = bare(*outputs, grads.probes, grads.sums, kept.probes, kept.keys, kept.means)
    _launch(_probes_backward_kernel, given, depth, *tensors, given.key, given.key_bias)
    if grads.key is not None:
        grads.key.baddbmm_(left.mT, right)
    return dmeans


@triton.jit(do_not_specialize=["points"])
def _centroids_kernel(
    centroids: tl.tuple,
    sums: tl.tuple,
    value: tl.tuple,
    bias: tl.tuple,
    points: tl.tensor,
    HEADS: tl.constexpr,
    REGIONS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    own = _own(points, HEADS)
    rows = _by_region(sums, own, HEADS, K, C)
    for first in range(0, DEPTH, RUN):
        d = first + tl.arange(0, RUN)
        tile = _through(rows, value, bias, own[0], d, C, DEPTH) / _totals(rows, C)
        write_rows(_of_centroids(centroids, own, REGIONS, K), d, DEPTH, tile)


def cluster_centroids(out: Tensor, given: Any, kept: Any) -> None:
    tensors = out, *bare(kept.sums), given.value, given.value_bias
    _launch(_centroids_kernel, given, out.shape[4], *tensors)


@triton.jit(do_not_specialize=["points"])
def _centroids_backward_kernel(
    dsums: tl.tuple,
    left: tl.tuple,
    right: tl.tuple,
    sums: tl.tuple,
    dcentroids: tl.tuple,
    value: tl.tuple,
    points: tl.tensor,
    HEADS: tl.constexpr,
    REGIONS: tl.constexpr,
    K: tl.constexpr,
    C: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`left` gets the centroids' gradient, and `right` their points."""
    own = _own(points, HEADS)
    rows, incoming = _by_region(sums, own, HEADS, K, C), _of_centroids(dcentroids, own, REGIONS, K)
    totals, along = _totals(rows, C), tl.zeros((LINES, 1), tl.float32)
    for first in range(0, C + 1, RUN):
        c = first + tl.arange(0, RUN)
        means = read_rows(rows, c, C + 1) / totals
        tile = _back_through(incoming, value, None, own[0], c, C, DEPTH) / totals
        along += tl.sum(tile * means, 1, keep_dims=True)
        tile = tl.where((c == C)[None, :], -along, tile)  # the last column of all; the bias cancels
        write_rows(_by_region(dsums, own, HEADS, K, C), c, C + 1, tile)
        write_rows(_by_head(right, own, points, 0, C + 1), c, C + 1, means)
    for first in range(0, DEPTH, RUN):
        d = first + tl.arange(0, RUN)
        write_rows(_by_head(left, own, points, 0, DEPTH), d, DEPTH, read_rows(incoming, d, DEPTH))


def cluster_centroids_backward(grads: Any, given: Any, kept: Any, dcentroids: Tensor) -> None:
    (heads, count, _), depth, new = kept.keys.shape, dcentroids.shape[4], kept.keys.new_empty
    left, right = new(heads, count, depth), new(heads, count, kept.sums.shape[3])
    tensors = *bare(grads.sums, left, right, kept.sums), dcentroids, given.value
    _launch(_centroids_backward_kernel, given, depth, *tensors)
    if grads.value is not None:
        torch.bmm(left.mT, right, out=grads.value)
