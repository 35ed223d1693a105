"""Registers the fused paths with torch.library, so that PyTorch's tools can see them.

An op is a generator whose first parameter is a back end's kernels. It checks its arguments,
allocates its results and yields them. What follows the `yield` launches the kernels that fill
them, and is left out for fake tensors and for an empty batch. Its first tensor is its main one.
On a GPU its launches are replayed, so it may look at no tensor's values but those of `orders`.

An op's count of multiply-adds and its gradient formula name the parameters that they need.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Concatenate, NamedTuple

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from scanfuse import backends
from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch import precision
from scanfuse.dispatch.replay import Replays
from scanfuse.dispatch.schema import Parameters, flatten
from scanfuse.dispatch.torch_private import (
    any_requires_grad,
    autocast_off,
    below_autograd,
    is_captured,
    is_intercepted,
)

type Gradients = Sequence[Tensor | None]  # of an op's leading inputs, with groups spread out
type Steps[**P, R] = Callable[Concatenate[Kernels, P], Iterator[R]]

_library = torch.library.Library("scanfuse", "DEF")


class Route(NamedTuple):
    """Where a call runs, and under which autocast. Its backward pass takes the same route."""

    backend: str
    autocast: torch.dtype | None

    @property
    def is_reference(self) -> bool:
        return self.backend == backends.REFERENCE

    def kernels(self) -> Kernels:
        return backends.kernels(self.backend, functools.partial(precision.operands, self.autocast))


def refuse_second_derivative(*_: object) -> None:
    raise RuntimeError(
        "scanfuse's kernels have no second derivative: "
        'run the forward pass under scanfuse.use_backend("reference")'
    )


def _by_name[R](function: Callable[..., R]) -> Callable[[dict[str, Any]], R]:
    names = list(inspect.signature(function).parameters)
    return lambda values: function(*[values[name] for name in names])


class Op[**P, R]:
    """`torch.ops.scanfuse.<name>`. It is called with a route in place of the kernels."""

    def __init__(
        self,
        steps: Steps[P, R],
        kernel: str,
        count: Callable[[dict[str, Any]], int],
        kernel_optional: bool,
        gradient_of: Parameters | None = None,
    ) -> None:
        self.steps, self.kernel, self.kernel_optional = steps, kernel, kernel_optional
        self.name, self.count = steps.__name__.lstrip("_"), count
        _, *types, (_, yielded) = typing.get_type_hints(steps).items()
        self.inputs = Parameters({"route": Route, **dict(types)})
        (result,) = typing.get_args(yielded)
        self.outputs, self.result = Parameters.of_result(result), result
        self.is_grouped = hasattr(result, "_fields")
        self.returns = len(self.outputs.flat)
        if gradient_of is not None:
            self.returns = len(self.inputs.tensors() & gradient_of.tensors())
        self.replays = Replays([i for i, name in enumerate(self.inputs.flat) if name == "orders"])
        self.with_gradient: Callable[..., Any] | None = None  # takes a replay and its arguments

        schema = self.inputs.schema(self.returns)
        _library.define(self.name + schema, tags=(torch.Tag.pt2_compliant_tag,))
        packet = getattr(torch.ops.scanfuse, self.name)
        self.overload = packet.default
        _library.impl(self.name, self._real, "CompositeExplicitAutograd")
        torch.library.register_fake(self.overload, lambda *flat: self._start(flat)[0], lib=_library)
        register_flop_formula(packet, get_raw=True)(
            lambda *flat, out_val: 2 * count(self.inputs.named(flat))
        )
        OPS[self.name] = self

    def choose(self, x: Tensor, backend: str | None = None, prefer: str | None = None) -> Route:
        return Route(backends.choose(self.kernel, x, backend, prefer), precision.autocast_dtype(x))

    def __call__(self, route: Route, *arguments: P.args, **keywords: P.kwargs) -> R:
        flat = flatten((route, *arguments))
        is_traced = is_captured() or bool(keywords)
        is_tracked = is_traced or (torch.is_grad_enabled() and any_requires_grad(*flat))
        replay = None if is_traced or is_intercepted() else self.replays.find(flat)
        if replay and not is_tracked:
            results = replay(*flat)
        elif replay and self.with_gradient:
            results = self.with_gradient(replay, *flat)
        elif is_tracked:
            results = self.overload(*flat, **keywords)
        else:
            with below_autograd():  # whose wrapper costs a small call more than its kernel does
                results = self.overload(*flat)
        return self.result(**self.outputs.named(results)) if self.is_grouped else results

    def _start(self, flat: Sequence[Any]) -> tuple[Any, Iterator[R]]:
        """The results, not yet filled; and the launches."""
        route, *arguments = self.inputs.named(flat).values()
        launches = self.steps(route.kernels(), *arguments)  # type: ignore[call-arg]
        results: Any = next(launches)
        if self.returns > 1:  # a schema cannot return None
            results = flatten(results)
            results += [None] * (self.returns - len(results))
            results = tuple(flat[2].new_empty(0) if t is None else t for t in results)
        return results, launches

    def run(self, *flat: Any) -> Any:
        """Checks, allocates and launches, on whatever tensors the schema's arguments hold."""
        results, launches = self._start(flat)
        if flat[2].shape[0] > 0:
            next(launches, None)
        else:
            for result in flatten([results]):
                result.zero_()
        return results

    def _real(self, *flat: Any) -> Any:
        backend, _, x = flat[:3]
        if not self.kernel_optional or backend != backends.REFERENCE:
            backends.require(backend, self.kernel, x)
        if backend == "cpu" and not precision.is_autocast(x):
            return self.run(*flat)
        with autocast_off(), torch.cuda.device_of(x):
            return self.replays.run(self.run, flat)

    def backward[**Q](
        self, kernel: Callable[..., None], multiply_adds: Callable[..., int] | None = None
    ) -> Callable[[Steps[Q, Gradients]], "Op[Q, Sequence[Tensor]]"]:
        """Registers an op that yields a gradient for each tensor that it shares with this one.
        For a None it returns an empty tensor. By default it counts twice this op."""

        def decorate(steps: Steps[Q, Gradients]) -> Op[Q, Sequence[Tensor]]:
            count = _by_name(multiply_adds) if multiply_adds else lambda a: 2 * self.count(a)
            op: Any = Op(steps, kernel.__name__, count, self.kernel_optional, self.inputs)
            torch.library.register_autograd(op.overload, refuse_second_derivative, lib=_library)
            return op

        return decorate

    def gradient(self, keep_if: str | None = None) -> Callable[[Callable[..., Gradients]], None]:
        """Registers the backward formula. It may name `route`, any input or output, and an output's
        gradient by a leading d. Only what it names is kept. With `keep_if`, the outputs are None
        unless that input is true."""
        return lambda formula: _register_formula(self, formula, keep_if)


OPS: dict[str, Op[..., Any]] = {}


def register[**P, R](
    kernel: Callable[..., None], multiply_adds: Callable[..., int], kernel_optional: bool = False
) -> Callable[[Steps[P, R]], Op[P, R]]:
    """A back end can run the op if it has `kernel`. If that is optional, so can the reference."""
    return lambda steps: Op(steps, kernel.__name__, _by_name(multiply_adds), kernel_optional)


def _register_formula(op: Op[..., Any], formula: Callable[..., Gradients], keep_if: Any) -> None:
    names, call = inspect.signature(formula).parameters, _by_name(formula)
    input_count = len(op.inputs.flat)
    is_named = [
        name in names
        for parameters in (op.inputs, op.outputs)
        for name, (_, place) in parameters.places.items()
        for _ in range(place.start, place.stop)
    ]

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        outputs = flatten([output])
        if keep_if and not inputs[op.inputs.places[keep_if][1].start]:
            outputs = [None] * len(outputs)
        kept = [
            v if named else None for v, named in zip((*inputs, *outputs), is_named, strict=True)
        ]
        ctx.constants = [None if isinstance(v, Tensor) else v for v in kept]
        ctx.wanted = [isinstance(v, Tensor) and v.requires_grad for v in inputs]
        ctx.save_for_backward(*[v if isinstance(v, Tensor) else None for v in kept])
        ctx.set_materialize_grads(False)

    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        grads: list[Tensor | None] = [None] * input_count
        if any(dy is not None for dy in incoming):
            pairs = zip(ctx.constants, ctx.saved_tensors, strict=True)
            kept = [constant if tensor is None else tensor for constant, tensor in pairs]
            values = op.inputs.named(kept) | op.outputs.named(kept[input_count:])
            values |= {f"d{name}": dy for name, dy in op.outputs.named(incoming).items()}
            for i, grad in enumerate(call(values), len(Route._fields)):
                grads[i] = grad if ctx.wanted[i] else None
        return tuple(grads)

    class Replayed(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, replay: Callable[..., Any], *inputs: Any) -> Any:
            setup_context(ctx, inputs, output := replay(*inputs))
            return output

        @staticmethod
        def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
            return None, *backward(ctx, *incoming)

    op.with_gradient = Replayed.apply
    torch.library.register_autograd(
        op.overload, backward, setup_context=setup_context, lib=_library
    )
