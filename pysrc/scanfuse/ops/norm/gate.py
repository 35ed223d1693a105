"""The norm, gate and projection that close a state-space layer."""

from collections.abc import Iterator

from torch import Tensor

from scanfuse.backends.signatures import GateWeights, Kernels, Norm
from scanfuse.dispatch.checks import check, check_beside, check_map, check_matrix
from scanfuse.dispatch.gradients import gradients_like
from scanfuse.dispatch.layout import matrix, new_map, pixel_count, pixels
from scanfuse.dispatch.precision import as_reference
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.ops.norm.channel import check_norm
from scanfuse.reference import norm as reference


def _kernel_view(weights: GateWeights) -> GateWeights:
    shift, gate, gate_bias, out, out_bias = weights
    return GateWeights(shift, matrix(gate), gate_bias, matrix(out), out_bias)


def _check(y: Tensor, x: Tensor, weights: GateWeights, norm: Norm) -> int:
    """Returns the number of outputs."""
    check_map("y", y)
    check_map("x", x)
    check_beside("x", x, y, x.shape[1])
    check_norm("the norm", norm, y)
    if not norm.centred:
        raise ValueError("the norm must be centred, got an RMS norm")
    wide = y.shape[1]
    check("shift", weights.shift, (wide,), like=y, optional=True)
    check_matrix("gate_weight", weights.gate_weight, wide, x.shape[1], y)
    check("gate_bias", weights.gate_bias, (wide,), like=y, optional=True)
    outputs = check_matrix("out_weight", weights.out_weight, "outputs", wide, y)
    check("out_bias", weights.out_bias, (outputs,), like=y, optional=True)
    return outputs


def _multiply_adds(x: Tensor, weights: GateWeights) -> int:
    return pixel_count(x) * (weights.gate_weight.numel() + weights.out_weight.numel())


@register(Kernels.norm_gate, _multiply_adds)
def _norm_gate(
    kernels: Kernels,
    scanned: Tensor,
    x: Tensor,
    residual: Tensor | None,
    weights: GateWeights,
    norm: Norm,
) -> Iterator[Tensor]:
    outputs = _check(scanned, x, weights, norm)
    check_beside("residual", residual, scanned, outputs)
    yield (y := new_map(x, outputs))
    maps = pixels(y), pixels(scanned), pixels(x)
    kernels.norm_gate(*maps, norm, _kernel_view(weights), pixels(residual))


@_norm_gate.backward(Kernels.norm_gate_backward)
def _norm_gate_backward(
    kernels: Kernels, scanned: Tensor, x: Tensor, weights: GateWeights, norm: Norm, dy: Tensor
) -> Iterator[Gradients]:
    outputs = _check(scanned, x, weights, norm)
    check("dy", dy, (x.shape[0], outputs, *x.shape[2:]), like=scanned)
    dscanned, dx = new_map(scanned, scanned.shape[1]), new_map(x, x.shape[1])
    dweights, dnorm = gradients_like(weights), gradients_like(norm)
    yield dscanned, dx, *dweights, dnorm.weight, dnorm.bias
    results = pixels(dscanned), pixels(dx), dnorm, _kernel_view(dweights)
    inputs = pixels(scanned), pixels(x), norm, _kernel_view(weights)
    kernels.norm_gate_backward(*results, *inputs, pixels(dy))


@_norm_gate.gradient()
def _gradient(
    route: Route, scanned: Tensor, x: Tensor, weights: GateWeights, norm: Norm, dy: Tensor
) -> Gradients:
    dscanned, dx, *grads = _norm_gate_backward(route, scanned, x, weights, norm, dy)
    return dscanned, dx, dy, *grads


def norm_gate(
    y: Tensor,
    x: Tensor,
    norm: tuple[Tensor, Tensor, float],
    gate: tuple[Tensor, Tensor | None],
    out: tuple[Tensor, Tensor | None],
    *,
    shift: Tensor | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`out(norm(y + shift) · SiLU(gate(x))) + residual`, in x's dtype. The norm is a LayerNorm's
    (weight, bias, eps), and gate and out are 1×1."""
    route = _norm_gate.choose(y)
    if route.is_reference:
        arguments = y, x, shift, *norm[:2], *gate, *out, residual, norm[2]
        return as_reference(reference.norm_gate, *arguments).to(x.dtype)
    weights = GateWeights(shift, *gate, *out)
    return _norm_gate(route, y, x, residual, weights, Norm(*norm[:2], True, norm[2]))
