"""The Triton back end."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor

from scanfuse.backends.gpu import GpuKernels
from scanfuse.backends.gpu.library import Library
from scanfuse.backends.signatures import DepthwiseWeights, Norm, Operands, Term
from scanfuse.backends.tape import STREAM, recording

if TYPE_CHECKING:  # the same package, under its name in the source tree
    import triton_kernels as launchers
else:
    from scanfuse import _triton as launchers

# Of a weight. Past it the products are the limit and not memory, and cuDNN is better at those.
LARGEST_3X3 = 64 * 64 * 9


def _start(kernel: Any, programs: int, arguments: list[Any], named: dict[str, Any]) -> None:
    if (tape := recording.tape) is None:
        return _start_untaped(kernel, programs, arguments, named)
    with tape.paused():
        code = _start_untaped(kernel, programs, arguments, named)
    if code is None:  # the interpreter's
        return tape.add(kernel[(programs,)], "tensor", *arguments, **named)
    values = [*arguments, *(named.get(p.name, p.default) for p in kernel.params[len(arguments) :])]
    place, hooks = (programs, 1, 1, STREAM), (None, None, None)
    tape.add(code.run, "address", *place, code.function, code.packed_metadata, *hooks, *values)
    tape.keep(code)


_start_untaped, launchers.Launching.start = launchers.Launching.start, _start  # type: ignore[method-assign]


def _with_rule(launcher: Callable[..., None]) -> Callable[..., None]:
    """For a launcher that takes the precision policy as its last argument."""
    return lambda kernels, *arguments: launcher(*arguments, kernels.operands)


class TritonKernels(GpuKernels):
    keeps_half = True

    scan_clear = staticmethod(launchers.scan_clear)
    scan_summarise = staticmethod(launchers.scan_summarise)
    scan_sweep = staticmethod(launchers.scan_sweep)
    scan_reverse = staticmethod(launchers.scan_reverse)
    scan_add_up = staticmethod(launchers.scan_add_up)

    cluster_anchors = staticmethod(launchers.cluster_anchors)
    cluster_centroids = staticmethod(launchers.cluster_centroids)
    cluster_centroids_backward = staticmethod(launchers.cluster_centroids_backward)
    cluster_assign = _with_rule(launchers.cluster_assign)
    cluster_assign_backward = _with_rule(launchers.cluster_assign_backward)
    cluster_anchors_backward = _with_rule(launchers.cluster_anchors_backward)
    cluster_diffuse = _with_rule(launchers.cluster_diffuse)
    cluster_diffuse_backward = _with_rule(launchers.cluster_diffuse_backward)
    centroid_steps = staticmethod(launchers.centroid_steps)
    centroid_steps_backward = staticmethod(launchers.centroid_steps_backward)

    modulator_gates = staticmethod(launchers.modulator_gates)
    modulator_gates_backward = staticmethod(launchers.modulator_gates_backward)

    spectral_product = _with_rule(launchers.spectral_product)
    spectral_weight_parts = _with_rule(launchers.spectral_weight_parts)
    hermitian_step = staticmethod(launchers.hermitian_step)
    finish_convolution = staticmethod(launchers.finish_convolution)
    channel_gate = staticmethod(launchers.channel_gate)
    channel_gate_backward = staticmethod(launchers.channel_gate_backward)

    def pointwise(
        self, out: Tensor, terms: list[Term], residual: Tensor | None, relu: bool
    ) -> None:
        launchers.pointwise(out, terms, residual, relu, self.operands(terms[0].x, "conv"))

    def pointwise_backward(self, grads: list[Term], terms: list[Term], dy: Tensor) -> None:
        launchers.pointwise_backward(grads, terms, dy, self.operands(terms[0].x, "conv"))

    def conv3x3(self, out: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> None:
        if weight.numel() > LARGEST_3X3:
            return Library(self).conv3x3(out, x, weight, *rest)
        launchers.convolve(self.operands(x, "conv"), out, x, weight.unflatten(2, (3, 3)), *rest)

    def conv3x3_backward(
        self, dweight: Tensor, dbias: Tensor | None, x: Tensor, dy: Tensor
    ) -> None:
        if dweight.numel() > LARGEST_3X3:
            return Library(self).conv3x3_backward(dweight, dbias, x, dy)
        grads = dweight.unflatten(2, (3, 3)), dbias, None
        launchers.window_sums(self.operands(x, "conv"), *grads, dy, x)

    def shrink(self, small: Tensor, large: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        launchers.convolve(self.operands(small, "conv"), small, large, weight, bias)

    def grow(self, large: Tensor, small: Tensor, *rest: Any) -> None:
        launchers.convolve_transposed(self.operands(small, "conv"), large, small, *rest)

    def resample_sums(self, *tensors: Any) -> None:
        launchers.window_sums(self.operands(tensors[-2], "conv"), *tensors)

    def _depthwise_operands(self, x: Tensor, weights: DepthwiseWeights) -> Operands:
        """A state-space layer opens with a Linear, and the gated FFN with a convolution."""
        return self.operands(x, "matmul" if weights.out_weight is None else "conv")

    def depthwise_forward(
        self, out: Tensor, x: Tensor, norm: Norm, weights: DepthwiseWeights, residual: bool
    ) -> None:
        operands = self._depthwise_operands(x, weights)
        launchers.depthwise_forward(out, x, norm, weights, residual, operands)

    def depthwise_backward(
        self, dx: Tensor, grads: DepthwiseWeights, x: Tensor, weights: DepthwiseWeights, dy: Tensor
    ) -> None:
        operands = self._depthwise_operands(dy, weights)
        launchers.depthwise_backward(dx, grads, x, weights, dy, operands)

    causal_conv = staticmethod(launchers.causal_conv)
    causal_conv_backward = staticmethod(launchers.causal_conv_backward)

    channel_norm = staticmethod(launchers.channel_norm)
    channel_norm_backward = staticmethod(launchers.channel_norm_backward)

    def norm_gate(self, out: Tensor, y: Tensor, x: Tensor, *rest: Any) -> None:
        launchers.norm_gate(self.operands(x, "matmul"), out, y, x, *rest)

    def norm_gate_backward(self, dy: Tensor, dx: Tensor, *rest: Any) -> None:
        launchers.norm_gate_backward(self.operands(dx, "matmul"), dy, dx, *rest)

    head_inputs = staticmethod(launchers.head_inputs)
    head_inputs_backward = staticmethod(launchers.head_inputs_backward)
    head_moments = _with_rule(launchers.head_moments)
    head_output = _with_rule(launchers.head_output)
    stage_gelu = _with_rule(launchers.stage_gelu)
    stage_moments = _with_rule(launchers.stage_moments)


bind = TritonKernels
