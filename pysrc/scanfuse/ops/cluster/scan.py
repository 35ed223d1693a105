"""The scan along each region's centroids, with the projection and convolution that feed it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from scanfuse.backends.signatures import Kernels, ScanTensors, StepWeights, Walk
from scanfuse.dispatch.checks import check, check_positive
from scanfuse.dispatch.gradients import gradients_like, needs_grad
from scanfuse.dispatch.precision import in_full_precision
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.ops.scan.scan_1d import MULTIPLY_ADDS_PER_UPDATE, check_saved, new_saved
from scanfuse.reference import cluster as reference


class Weights(NamedTuple):
    """In the shapes that the published layer holds them."""

    x_proj: Tensor  # (1, R + 2·N, d)
    taps: Tensor  # (R + 2·N, 1, 7)
    taps_bias: Tensor
    dt_proj: Tensor  # (1, d, R)
    dt_bias: Tensor  # (1, d)
    A_logs: Tensor  # (d, N)
    D: Tensor


class Result(NamedTuple):
    y: Tensor
    saved: Tensor  # empty, unless it was asked for


def _check(u: Tensor, weights: Weights) -> None:
    check("u", u, ("sequences", "K", "d"))
    check("dt_proj", weights.dt_proj, (1, depth := u.shape[2], "R"), like=u)
    check("A_logs", weights.A_logs, (depth, "N"), like=u)
    rank, states = weights.dt_proj.shape[2], weights.A_logs.shape[1]
    for name, size in (("K", u.shape[1]), ("d", depth), ("R", rank), ("N", states)):
        check_positive(name, size)
    check("x_proj", weights.x_proj, (1, rank + 2 * states, depth), like=u)
    check("taps", weights.taps, (rank + 2 * states, 1, 7), like=u)
    check("taps_bias", weights.taps_bias, (rank + 2 * states,), like=u)
    check("dt_bias", weights.dt_bias, (1, depth), like=u)
    check("D", weights.D, (depth,), like=u)


def _step_weights(weights: Weights) -> StepWeights:
    return StepWeights(weights.x_proj[0], weights.taps[:, 0], weights.taps_bias, weights.A_logs)


def _new_steps(u: Tensor, weights: Weights) -> tuple[Tensor, Tensor]:
    """(r, B, C) at each centroid, and A."""
    steps = u.new_empty(*u.shape[:2], weights.taps.shape[0], dtype=torch.float32)
    return steps, steps.new_empty(weights.A_logs.shape)


def _kernel_view(u: Tensor, steps: Tensor, A: Tensor, weights: Weights) -> ScanTensors:
    rank, states = weights.dt_proj.shape[2], A.shape[1]
    r, B, C = steps.unsqueeze(1).split_with_sizes([rank, states, states], 3)
    step = weights.dt_proj, weights.dt_bias
    return ScanTensors(u.unsqueeze(1), r, *step, A.unsqueeze(0), B, C, D=weights.D.unsqueeze(0))


def _scan_inputs(kernels: Kernels, u: Tensor, weights: Weights) -> ScanTensors:
    steps, A = _new_steps(u, weights)
    kernels.centroid_steps(steps, A, u, _step_weights(weights))
    return _kernel_view(u, steps, A, weights)


def _saved_size(kernels: Kernels, u: Tensor, weights: Weights) -> int:
    sequences, length, depth = u.shape
    sizes = sequences, 1, length, depth, weights.A_logs.shape[1]
    return kernels.scan_saved_size(*sizes, False) if sequences else 0


def _multiply_adds(u: Tensor, weights: Weights) -> int:
    products = weights.x_proj.numel() + weights.taps.numel() + weights.dt_proj.numel()
    return u.shape[0] * u.shape[1] * (products + MULTIPLY_ADDS_PER_UPDATE * weights.A_logs.numel())


@register(Kernels.centroid_steps, _multiply_adds)
def _centroid_scan(kernels: Kernels, u: Tensor, weights: Weights, keep: bool) -> Iterator[Result]:
    _check(u, weights)
    y = u.new_empty(u.shape, dtype=torch.float32)
    saved = new_saved(u, _saved_size(kernels, u, weights) if keep else 0)
    yield Result(y, saved)
    inputs = _scan_inputs(kernels, u, weights)
    kernels.scan_forward(inputs, Walk(), True, y.unsqueeze(1), None, saved if keep else None)


@_centroid_scan.backward(Kernels.centroid_steps_backward)
def _centroid_scan_backward(
    kernels: Kernels, u: Tensor, weights: Weights, saved: Tensor, dy: Tensor
) -> Iterator[Gradients]:
    _check(u, weights)
    check_saved(saved, u, _saved_size(kernels, u, weights))
    check("dy", dy, u.shape, like=u)
    du, grads = u.new_empty(u.shape), gradients_like(weights)
    yield du, *grads
    inputs, (dsteps, dA) = _scan_inputs(kernels, u, weights), _new_steps(u, weights)
    found = _kernel_view(direct := dsteps.new_empty(u.shape), dsteps, dA, grads)
    kernels.scan_backward(inputs, Walk(), True, saved, dy.unsqueeze(1), None, found)
    torch.mul(dA, inputs.A[0], out=grads.A_logs)
    step_grads, step_weights = _step_weights(grads), _step_weights(weights)
    kernels.centroid_steps_backward(du, step_grads, u, step_weights, dsteps, direct)


@_centroid_scan.gradient()
def _gradient(
    route: Route, u: Tensor, weights: Weights, keep: bool, saved: Tensor, dy: Tensor
) -> Gradients:
    if not keep:
        saved = _centroid_scan(route, u, weights, True).saved
    return _centroid_scan_backward(route, u, weights, saved.detach(), dy)


def centroid_scan(u: Tensor, weights: Weights) -> Tensor:
    """Scans (sequences, K, d) along K. The result is float32, or float64 if u is."""
    route = _centroid_scan.choose(u)
    if route.is_reference:
        _check(u, weights)
        return in_full_precision(reference.centroid_scan, u, *weights)
    return _centroid_scan(route, u, weights, needs_grad(u, *weights)).y
