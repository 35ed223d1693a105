"""The four-direction selective scan over a feature map, with its projections.

One product gives every direction's (r, B, C) in pixel order. A direction is then only an index
into x, and Δ is made inside the kernel.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scanfuse import backends
from scanfuse.backends.signatures import Kernels, ScanTensors, Walk
from scanfuse.dispatch.checks import are_tensors, check, check_map, check_positive, has_values
from scanfuse.dispatch.layout import new_map, pixel_count, pixels
from scanfuse.dispatch.precision import in_full_precision
from scanfuse.dispatch.registry import (
    given,
    gradients_like,
    needs_grad,
    register,
    register_gradient,
    spread,
)
from scanfuse.ops.scan.scan_1d import MULTIPLY_ADDS_PER_UPDATE, check_saved, new_saved, result_dtype
from scanfuse.reference import scan as reference

_INPUTS = (
    "Tensor x, Tensor x_proj_weight, Tensor dt_proj_weight, Tensor dt_bias, Tensor A, Tensor? D, "
    "Tensor? orders"
)


def _check(*arguments: Any) -> None:
    x, x_proj, dt_proj, dt_bias, A, D, orders = arguments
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


def _check_permutations(orders: Tensor) -> None:
    """This reads the values, so on a GPU it waits for them."""
    length = orders.shape[-1]
    visited = orders.new_zeros(*orders.shape[:-1], length + 2, dtype=torch.bool)
    visited.scatter_(-1, orders.long().clamp(-1, length) + 1, True)
    if not visited[..., 1:-1].all():
        left_out = int((~visited[..., 1:-1]).nonzero()[0, -1])
        raise ValueError(
            f"orders must hold permutations of 0 to {length - 1}, got one that lacks {left_out}"
        )


def _walk(x: Tensor, orders: Tensor | None) -> Walk:
    if orders is None:
        return Walk(width=x.shape[3])
    _check_permutations(orders)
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


def _sequence(x: Tensor) -> Tensor:
    return pixels(x).view(x.shape[0], 1, -1, x.shape[1])


def _kernel_view(x: Tensor, projected: Tensor, parameters: Sequence[Any]) -> ScanTensors:
    dt_proj, dt_bias, A, D = parameters
    directions, channels, rank = dt_proj.shape
    states = A.shape[1]
    by_direction = pixels(projected).view(x.shape[0], -1, directions, rank + 2 * states)
    r, B, C = by_direction.transpose(1, 2).split_with_sizes([rank, states, states], 3)
    A, D = A.view(directions, channels, states), None if D is None else D.view(directions, channels)
    return ScanTensors(_sequence(x), r, dt_proj, dt_bias, A, B, C, D=D)


def _project(x: Tensor, x_proj: Tensor, kernels: Kernels) -> Tensor:
    projected = new_map(x, x_proj.shape[0] * x_proj.shape[1], torch.float32)
    kernels.matmul(pixels(projected), pixels(x), x_proj.flatten(0, 1).T, False)
    return projected


def _saved_size(kernels: Kernels, x: Tensor, dt_bias: Tensor, A: Tensor) -> int:
    batch, channels, height, width = x.shape
    directions = dt_bias.shape[0]
    sizes = batch, directions, height * width, channels, A.shape[1]
    return kernels.scan_saved_size(*sizes, directions > 1) if batch else 0


def _multiply_adds(x: Any, x_proj: Any, dt_proj: Any, dt_bias: Any, A: Any, *_: Any) -> int:
    per_pixel = math.prod(x_proj) + math.prod(dt_proj) + MULTIPLY_ADDS_PER_UPDATE * math.prod(A)
    return pixel_count(x) * per_pixel


@register("scan", f"({_INPUTS}, bool keep, str backend) -> (Tensor, Tensor)", _multiply_adds)
def _scan_2d(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, x_proj, *parameters, orders, keep, kernels, launch = arguments
    _check(x, x_proj, *parameters, orders)
    y = new_map(x, x.shape[1], torch.float32)
    saved = new_saved(x, _saved_size(kernels, x, *parameters[1:3]) if keep else 0)
    if launch and x.shape[0] > 0:
        walk, x = _walk(x, orders), _walkable(x, kernels)
        inputs = _kernel_view(x, _project(x, x_proj, kernels), parameters)
        kernels.scan_forward(inputs, walk, True, _sequence(y), None, saved if keep else None)
    return y, saved


@register(
    "scan",
    f"({_INPUTS}, Tensor saved, Tensor dy, str backend) -> Tensor[]",
    lambda *shapes: 2 * _multiply_adds(*shapes),
)
def _scan_2d_backward(*arguments: Any) -> list[Tensor]:
    x, x_proj, *parameters, orders, saved, dy, kernels, launch = arguments
    _check(x, x_proj, *parameters, orders)
    check_saved(saved, x, _saved_size(kernels, x, *parameters[1:3]))
    check("dy", dy, x.shape, like=x)
    dx, dx_proj = new_map(x, x.shape[1], torch.float32), x_proj.new_zeros(x_proj.shape)
    dparameters = gradients_like(parameters, zeroed=x.shape[0] == 0)
    if launch and x.shape[0] > 0:
        walk, x, dy = _walk(x, orders), _walkable(x, kernels), _walkable(dy, kernels)
        projected = _project(x, x_proj, kernels)  # cheaper to redo than to keep for every layer
        dprojected = torch.empty_like(projected)
        inputs = _kernel_view(x, projected, parameters)
        grads = _kernel_view(dx, dprojected, dparameters)
        kernels.scan_backward(inputs, walk, True, saved, _sequence(dy), None, grads)
        kernels.matmul(pixels(dx), pixels(dprojected), x_proj.flatten(0, 1), True)
        kernels.outer_sum(dx_proj.flatten(0, 1), pixels(dprojected), pixels(x))
    return given([dx.to(x.dtype), dx_proj, *dparameters])


def _gradient(inputs: Any, kept: Any, dy: Any, _: Any) -> list[Tensor | None]:
    *tensors, orders, keep, backend = inputs
    saved = kept[0] if keep else _scan_2d(*tensors, orders, True, backend)[1]
    return spread(_scan_2d_backward(*tensors, orders, saved.detach(), dy, backend), tensors)


register_gradient(_scan_2d, _gradient, keep=lambda _, output: output[1:])


def selective_scan_2d(
    x: Tensor,
    x_proj_weight: Tensor,
    dt_proj_weight: Tensor,
    dt_bias: Tensor,
    A: Tensor,
    D: Tensor | None = None,
    *,
    orders: Tensor | None = None,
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
        backend: "reference", "cpu", "triton" or "cuda"; the best for the device if None.

    Returns:
        (batch, D, H, W), in x's dtype, or in float32 under autocast.
    """
    tensors = x, x_proj_weight, dt_proj_weight, dt_bias, A, D
    if not are_tensors(*tensors, orders):
        _check(*tensors, orders)
    backend = backends.choose("scan", x, backend)
    if backend != backends.REFERENCE:
        y = _scan_2d(*tensors, orders, needs_grad(*tensors), backend)[0]
        return y if x.dtype == y.dtype else y.to(result_dtype(x))
    _check(*tensors, orders)
    if orders is not None:
        if has_values(orders):
            _check_permutations(orders)
        orders = orders.long()
    return in_full_precision(reference.selective_scan_2d, *tensors, orders).to(result_dtype(x))
