"""The four-direction selective scan over a feature map, with its projections.

One product gives every direction's (r, B, C) in pixel order. A direction is then only an index
into x, and Δ is made inside the kernel.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels, ScanTensors, Walk
from scanfuse.dispatch.checks import are_tensors, check, check_map, check_positive, has_values
from scanfuse.dispatch.gradients import gradients_like, needs_grad
from scanfuse.dispatch.layout import new_map, pixel_count, pixels
from scanfuse.dispatch.permutations import check_permutations
from scanfuse.dispatch.precision import in_full_precision
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.ops.scan.scan_1d import MULTIPLY_ADDS_PER_UPDATE, check_saved, new_saved, result_dtype
from scanfuse.reference import scan as reference


class Weights(NamedTuple):
    x_proj: Tensor
    dt_proj: Tensor
    dt_bias: Tensor
    A: Tensor
    D: Tensor | None


class Result(NamedTuple):
    y: Tensor  # (batch, D, H, W); or unmerged, with the directions in the batch: (batch·K, D, H, W)
    saved: Tensor  # empty, unless it was asked for


def _check(x: Tensor, weights: Weights, orders: Tensor | None) -> None:
    x_proj, dt_proj, dt_bias, A, D = weights
    check_map("x", x)
    batch, channels, height, width = x.shape
    shapes = ("K", height * width), (batch, "K", height * width)
    check("orders", orders, *shapes, like=x, dtypes=(torch.int64, torch.int32), optional=True)
    directions = 4 if orders is None else orders.shape[-2]
    check_positive("K, the number of orders,", directions)
    check("dt_proj_weight", dt_proj, (directions, channels, "R"), like=x)
    check("A", A, (directions * channels, "N"), like=x)
    rank, states = dt_proj.shape[2], A.shape[1]
    check_positive("R, the last axis of dt_proj_weight,", rank)
    check_positive("N, the last axis of A,", states)
    check("x_proj_weight", x_proj, (directions, rank + 2 * states, channels), like=x)
    check("dt_bias", dt_bias, (directions, channels), like=x)
    check("D", D, (directions * channels,), like=x, optional=True)


def _walk(x: Tensor, orders: Tensor | None) -> Walk:
    if orders is None:
        return Walk(width=x.shape[3])
    check_permutations(orders)
    return Walk(orders.long().expand(x.shape[0], -1, -1))


def _walkable(x: Tensor, kernels: Kernels) -> Tensor:
    """x, copied if its pixels are not evenly spaced runs of channels."""
    _, channels, height, width = x.shape
    runs = channels == 1 or x.stride(1) <= 1
    if runs and (height == 1 or width == 1 or x.stride(2) == width * x.stride(3)):
        return x
    copy = new_map(x, channels)
    kernels.copy(pixels(copy), pixels(x))
    return copy


def _sequences(maps: Tensor, batch: int) -> Tensor:
    """(batch, 1 or K, L, D)"""
    return pixels(maps).view(batch, maps.shape[0] // batch, -1, maps.shape[1])


def _new_result(x: Tensor, count: int, dtype: torch.dtype) -> Tensor:
    """`count` maps for each item."""
    like = x if count == 1 else x.new_empty(()).expand(x.shape[0] * count, *x.shape[1:])
    return new_map(like, x.shape[1], dtype)


def _kernel_view(u: Tensor, projected: Tensor, weights: Weights) -> ScanTensors:
    _, dt_proj, dt_bias, A, D = weights
    directions, channels, rank = dt_proj.shape
    states = A.shape[1]
    by_direction = pixels(projected).view(u.shape[0], -1, directions, rank + 2 * states)
    r, B, C = by_direction.transpose(1, 2).split_with_sizes([rank, states, states], 3)
    A, D = A.view(directions, channels, states), None if D is None else D.view(directions, channels)
    return ScanTensors(u, r, dt_proj, dt_bias, A, B, C, D=D)


def _project(x: Tensor, x_proj: Tensor, kernels: Kernels) -> Tensor:
    projected = new_map(x, x_proj.shape[0] * x_proj.shape[1], torch.float32)
    kernels.matmul(pixels(projected), pixels(x), x_proj.flatten(0, 1).T, False)
    return projected


def _saved_size(kernels: Kernels, x: Tensor, weights: Weights, merge: bool) -> int:
    batch, channels, height, width = x.shape
    directions = weights.dt_bias.shape[0]
    sizes = batch, directions, height * width, channels, weights.A.shape[1]
    return kernels.scan_saved_size(*sizes, merge and directions > 1) if batch else 0


def _multiply_adds(x: Tensor, weights: Weights) -> int:
    projections = weights.x_proj.numel() + weights.dt_proj.numel()
    return pixel_count(x) * (projections + MULTIPLY_ADDS_PER_UPDATE * weights.A.numel())


@register(Kernels.scan_forward, _multiply_adds)
def _scan_2d(
    kernels: Kernels,
    x: Tensor,
    weights: Weights,
    orders: Tensor | None,
    merge: bool,
    dtype: torch.dtype,
    keep: bool,
) -> Iterator[Result]:
    _check(x, weights, orders)
    batch, count = x.shape[0], 1 if merge else weights.dt_bias.shape[0]
    y = _new_result(x, count, kernels.scan_dtype(dtype))
    check("dtype", y, y.shape, like=x)
    saved = new_saved(x, _saved_size(kernels, x, weights, merge) if keep else 0)
    yield Result(y, saved)
    walk, x = _walk(x, orders), _walkable(x, kernels)
    u = _sequences(x, batch).expand(-1, count, -1, -1)
    inputs = _kernel_view(u, _project(x, weights.x_proj, kernels), weights)
    kernels.scan_forward(inputs, walk, True, _sequences(y, batch), None, saved if keep else None)


@_scan_2d.backward(Kernels.scan_backward)
def _scan_2d_backward(
    kernels: Kernels,
    x: Tensor,
    weights: Weights,
    orders: Tensor | None,
    merge: bool,
    saved: Tensor,
    dy: Tensor,
) -> Iterator[Gradients]:
    _check(x, weights, orders)
    batch, count = x.shape[0], 1 if merge else weights.dt_bias.shape[0]
    check_saved(saved, x, _saved_size(kernels, x, weights, merge))
    check("dy", dy, (batch * count, *x.shape[1:]), like=x)
    dx = _new_result(x, 1, kernels.scan_dtype(x.dtype))
    grads = gradients_like(weights, torch.contiguous_format)
    yield dx, *grads
    walk, x, dy = _walk(x, orders), _walkable(x, kernels), _walkable(dy, kernels)
    projected = _project(x, weights.x_proj, kernels)  # cheaper to redo than to keep for every layer
    dprojected = torch.empty_like(projected, dtype=dx.dtype)
    du = _sequences(dx if merge else _new_result(x, count, dx.dtype), batch)
    inputs = _kernel_view(_sequences(x, batch).expand_as(du), projected, weights)
    results = _kernel_view(du, dprojected, grads)
    kernels.scan_backward(inputs, walk, True, saved, _sequences(dy, batch), None, results)
    if not merge:
        torch.sum(du, 1, keepdim=True, out=_sequences(dx, batch))
    kernels.matmul(pixels(dx), pixels(dprojected), weights.x_proj.flatten(0, 1), True)
    kernels.outer_sum(grads.x_proj.flatten(0, 1), pixels(dprojected), pixels(x))


@_scan_2d.gradient()
def _gradient(
    route: Route,
    x: Tensor,
    weights: Weights,
    orders: Tensor | None,
    merge: bool,
    keep: bool,
    saved: Tensor,
    dy: Tensor,
) -> Gradients:
    if not keep:
        saved = _scan_2d(route, x, weights, orders, merge, x.dtype, True).saved
    return _scan_2d_backward(route, x, weights, orders, merge, saved.detach(), dy)


def selective_scan_2d(
    x: Tensor,
    x_proj_weight: Tensor,
    dt_proj_weight: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor | None = None,
    *,
    orders: Tensor | None = None,
    merge: bool = True,
    backend: str | None = None,
) -> Tensor:
    """Sums selective scans of a map in K directions: rows, columns, and each of those reversed.

    In direction k, a pixel u gives `(r, B, C) = x_proj_weight[k] @ u` and
    `Δ = softplus(dt_proj_weight[k] @ r + dt_bias[k])`. The state runs on across row ends.

    Args:
        x: (batch, D, H, W). Any layout but channels-last costs one copy.
        x_proj_weight: (K, R + 2·N, D).
        dt_proj_weight: (K, D, R).
        dt_bias: (K, D).
        A: (K·D, N).
        D: (K·D,).
        orders: (K, H·W) or (batch, K, H·W) permutations that replace the four directions. Each
            lists the pixels, numbered row by row, in the order in which they are visited.
        merge: if False, the directions are not summed.
        backend: "reference", "cpu", "triton" or "cuda"; the best for the device if None.

    Returns:
        (batch, D, H, W), or unmerged (batch, K, D, H, W) in pixel order. It has x's dtype, or
        float32 under autocast.
    """
    weights, merge = Weights(x_proj_weight, dt_proj_weight, dt_bias, A, D), bool(merge)
    if not are_tensors(x, *weights, orders):
        _check(x, weights, orders)
    route, dtype = _scan_2d.choose(x, backend), result_dtype(x)
    if not route.is_reference:
        y = _scan_2d(route, x, weights, orders, merge, dtype, needs_grad(x, *weights)).y
        y = y if merge else y.unflatten(0, (x.shape[0], dt_bias.shape[0]))
        return y if y.dtype == dtype else y.to(dtype)
    _check(x, weights, orders)
    if orders is not None:
        if has_values(orders):
            check_permutations(orders)
        orders = orders.long()
    y = in_full_precision(reference.selective_scan_2d, x, *weights, orders, merge)
    return y.to(dtype)
