"""Registers the fused paths with torch.library, so that PyTorch's tools can see them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from scanfuse import backends
from scanfuse.dispatch.precision import in_full_precision, is_autocast

_library = torch.library.Library("scanfuse", "DEF")

# Whether tensors without data reach the launchers. Only for compiling kernels without a GPU.
LAUNCH_ON_META = False

# For each registered op, its multiply-adds as a function of its arguments, tensors given as shapes.
MULTIPLY_ADDS: dict[str, Callable[..., int]] = {}


def refuse_second_derivative(*_: Any) -> None:
    raise RuntimeError(
        "scanfuse's kernels have no second derivative: "
        'run the forward pass under scanfuse.use_backend("reference")'
    )


class Op:
    """Calls a registered op. Where no graph is being captured it goes round torch.library's
    autograd wrapper, which costs a small call more than its kernel does."""

    def __init__(self, overload: Any) -> None:
        self.overload = overload
        self.recorded: Callable[..., Any] = overload

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or torch._C._is_tracing():
            return self.overload(*arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return self.recorded(*arguments)
        return self.unrecorded(*arguments)

    def unrecorded(self, *arguments: Any) -> Any:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            return self.overload(*arguments)


def register(
    family: str, schema: str, multiply_adds: Callable[..., int], kernel_optional: bool = False
) -> Callable[[Callable[..., Any]], Op]:
    """Makes a function the op `torch.ops.scanfuse.<its name>`.

    The schema starts with the op's main tensor and ends with `str backend`. The function gets,
    in place of that name, the back end's kernels and whether to launch them. It checks its
    arguments and allocates its results either way, and so is its own fake implementation.
    Where the kernel is optional, the back end may be "reference", and the kernels are then None.
    """

    def decorate(function: Callable[..., Any]) -> Op:
        name = function.__name__.lstrip("_")

        def kernels_of(backend: str) -> Any:
            absent = kernel_optional and backend == backends.REFERENCE
            return None if absent else backends.kernels(backend)

        def real(*arguments: Any) -> Any:
            x, backend = arguments[0], arguments[-1]
            if not kernel_optional or backend != backends.REFERENCE:
                backends.require(backend, family, x)
            if x.is_cpu and not is_autocast(x):
                return function(*arguments[:-1], kernels_of(backend), True)
            with torch.autocast(x.device.type, enabled=False), torch.cuda.device_of(x):
                return function(*arguments[:-1], kernels_of(backend), True)

        def fake(*arguments: Any) -> Any:
            return function(*arguments[:-1], kernels_of(arguments[-1]), LAUNCH_ON_META)

        _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, real, "CompositeExplicitAutograd")
        torch.library.register_fake(f"scanfuse::{name}", fake, lib=_library)
        packet = getattr(torch.ops.scanfuse, name)
        MULTIPLY_ADDS[name] = multiply_adds
        register_flop_formula(packet)(lambda *shapes, out_shape: 2 * multiply_adds(*shapes))
        if name.endswith("_backward"):
            torch.library.register_autograd(packet.default, refuse_second_derivative, lib=_library)
        return Op(packet.default)

    return decorate


def register_gradient(
    op: Op,
    backward: Callable[..., Sequence[Tensor | None]],
    keep: Callable[[Any, Any], Sequence[Tensor | None]] = lambda inputs, output: (),
) -> None:
    """`backward(inputs, kept, *output gradients)` gives the gradients of the leading inputs.

    `keep(inputs, output)` picks the outputs that it needs.
    """

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.constants = [None if isinstance(a, Tensor) else a for a in inputs]
        tensors = [a if isinstance(a, Tensor) else None for a in inputs]
        ctx.save_for_backward(*tensors, *keep(inputs, output))
        ctx.set_materialize_grads(False)

    def run_forward(ctx: Any, *inputs: Any) -> Any:
        output = op.unrecorded(*inputs)
        setup_context(ctx, inputs, output)
        return output

    def run_backward(ctx: Any, *output_grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.constants)
        if not given(output_grads):
            return (None,) * count
        inputs = [c if t is None else t for c, t in zip(ctx.constants, saved, strict=False)]
        grads = backward(inputs, saved[count:], *output_grads)
        return (*grads, *[None] * (count - len(grads)))

    torch.library.register_autograd(
        op.overload, run_backward, setup_context=setup_context, lib=_library
    )
    methods = {"forward": staticmethod(run_forward), "backward": staticmethod(run_backward)}
    function: Any = type(op.overload.name(), (torch.autograd.Function,), methods)
    op.recorded = function.apply


def recomputed(composition: Callable[..., Any]) -> Callable[..., Sequence[Tensor | None]]:
    """A backward that runs the op's plain PyTorch form again, and differentiates that."""

    def backward(inputs: Any, kept: Any, *output_grads: Tensor | None) -> list[Tensor | None]:
        again = torch.is_grad_enabled()
        wanted = [a if isinstance(a, Tensor) and a.requires_grad else None for a in inputs[:-1]]
        with torch.enable_grad():
            # A view hides from autograd how one input depends on another.
            leaves = [t if t is None else t.view_as(t) for t in wanted]
            arguments = [a if t is None else t for a, t in zip(inputs, leaves, strict=False)]
            results = in_full_precision(composition, *arguments)
        results = results if isinstance(results, tuple) else (results,)
        pairs = zip(results, output_grads, strict=True)
        used = [(y, dy.to(y.dtype)) for y, dy in pairs if dy is not None and y.requires_grad]
        if not used:
            return []
        outputs, incoming = zip(*used, strict=True)
        grads = torch.autograd.grad(
            outputs, given(leaves), incoming, create_graph=again, allow_unused=True
        )
        return spread(grads, leaves)

    return backward


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def gradients_like(
    tensors: Sequence[Tensor | None],
    zeroed: bool = False,
    memory_format: torch.memory_format = torch.preserve_format,
) -> list[Any]:
    make = torch.zeros_like if zeroed else torch.empty_like
    return [None if t is None else make(t, memory_format=memory_format) for t in tensors]


def given(tensors: Sequence[Tensor | None]) -> list[Tensor]:
    """A schema cannot return None, so a backward op returns only the gradients that exist…"""
    return [t for t in tensors if t is not None]


def spread(grads: Sequence[Tensor], inputs: Sequence[Tensor | None]) -> list[Tensor | None]:
    """…and this puts them back in their inputs' places."""
    remaining = iter(grads)
    return [None if t is None else next(remaining) for t in inputs]
