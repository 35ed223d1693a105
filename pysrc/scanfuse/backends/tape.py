"""Records what one call of an op allocates and launches, as a function that does only that.

Checking the arguments, dividing the work and finding the compiled kernel take the host ten times
as long as a launch, and often longer than the GPU takes. They depend only on the tensors' layouts,
so a later call with the same layouts can skip them.
"""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from scanfuse.dispatch import torch_private
from scanfuse.dispatch.torch_private import OpOverload, tree_leaves

# How a step takes its tensors: as they are, by address, or as (address, dtype, shape, strides).
type Passing = Literal["tensor", "address", "layout"]
type Replay = Callable[..., Any]

STREAM = object()  # among a step's arguments: the stream that is current at the replay
ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}


class _Recording(threading.local):
    tape: "Tape | None" = None


recording = _Recording()


class _Variable(NamedTuple):
    """The tensor by which a replay holds a storage."""

    name: str
    start: int  # in bytes
    layout: tuple[Any, ...]


def _start(x: Tensor) -> int:
    return int(x.storage_offset()) * x.itemsize


def _layout(x: Tensor) -> tuple[Any, ...]:
    return x.dtype, tuple(x.shape), x.stride()


def _view(base: Tensor, moved: int, dtype: torch.dtype, shape: Any, strides: Any) -> Tensor:
    offset = (_start(base) + moved) // dtype.itemsize
    if dtype == base.dtype:
        return base.as_strided(shape, strides, offset)
    return base.new_empty(0, dtype=dtype).set_(base.untyped_storage(), offset, shape, strides)


def _restrided(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """A library's result may change its layout with torch's settings."""
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def _isolated(x: Tensor) -> Tensor:
    """The same memory as a storage of its own, so that its views can be told from another's."""
    storage = x.untyped_storage()[_start(x) :] if x.numel() else x.new_empty(0).untyped_storage()
    return x.new_empty(0).set_(storage, 0, x.shape, x.stride())


class Tape(torch_private.PlainDispatchMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device, self.lines = device, list[str]()
        self.constants: dict[str, Any] = {}
        self.variables: dict[int, _Variable] = {}  # by the id of the storage
        self.addressed: set[str] = set()
        self.is_faithful, self.calls_torch = True, False

    def _constant(self, value: Any) -> str:
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def _hold(self, x: Tensor, name: str) -> None:
        storage = x.untyped_storage()
        self.variables[id(storage)] = _Variable(name, _start(x), _layout(x))
        weakref.finalize(storage, self._release, id(storage))

    def _release(self, storage: int) -> None:
        self.lines.append(f"del {self.variables.pop(storage).name}")

    def _assign(self, x: Tensor, expression: str) -> None:
        self._hold(x, name := f"t{len(self.lines)}")
        self.lines.append(f"{name} = {expression}")

    def _tensor(self, x: Tensor, passing: Passing) -> str:
        variable = self.variables.get(id(x.untyped_storage()))
        if variable is None or x.is_conj() or x.is_neg():
            self.is_faithful = False
            return "None"
        name, moved, layout = variable.name, _start(x) - variable.start, _layout(x)
        if passing == "tensor":
            if (moved, layout) == (0, variable.layout):
                return name
            self.calls_torch = True
            return f"{self._constant(_view)}({name}, *{self._constant((moved, *layout))})"
        if name not in self.addressed:
            self.addressed.add(name)
            self.lines.append(f"at_{name} = {name}.data_ptr()")
        address = f"at_{name} + {moved}" if moved else f"at_{name}"
        if passing == "address":
            return address
        return f"({address}, {', '.join(map(self._constant, layout))})"

    def _spell(self, value: Any, passing: Passing) -> str:
        if isinstance(value, Tensor):
            return self._tensor(value, passing)
        if value is STREAM:
            return "stream"
        if not any(x is STREAM or isinstance(x, Tensor) for x in tree_leaves(value)):
            return self._constant(value)
        items = f"({''.join(f'{self._spell(item, passing)}, ' for item in value)})"
        if passing != "address" and hasattr(value, "_fields"):
            return f"tuple.__new__({self._constant(type(value))}, {items})"
        return items

    def _call(self, function: Any, passing: Passing, arguments: Sequence[Any], named: Any) -> str:
        given = [self._spell(argument, passing) for argument in arguments]
        given += [f"{key}={self._spell(value, passing)}" for key, value in named.items()]
        return f"{self._constant(function)}({', '.join(given)})"

    def add(self, function: Any, passing: Passing, *arguments: Any, **named: Any) -> None:
        """Notes a launch."""
        self.lines.append(self._call(function, passing, arguments, named))

    def keep(self, owner: object) -> None:
        """Keeps it alive for as long as the replay."""
        self._constant(owner)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        before, recording.tape = recording.tape, None
        try:
            yield
        finally:
            recording.tape = before

    def __torch_dispatch__(
        self, op: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with self.paused():
            result = op(*args, **(kwargs or {}))
        if recording.tape is self and torch.Tag.inplace_view not in op.tags:
            self._note(op, args, kwargs or {}, result)
        return result

    def _note(self, op: OpOverload, args: Sequence[Any], kwargs: Any, result: Any) -> None:
        if op.overloadpacket.__name__ in ALLOCATIONS and result.device == self.device:
            dtype, *sizes = _layout(result)
            allocate = torch_private.allocator(self.device)
            return self._assign(result, self._call(allocate, "tensor", [*sizes, dtype], {}))
        results = result if isinstance(result, tuple | list) else [result]
        if isinstance(result, int | float | complex) and isinstance(args[0], Tensor):
            self.is_faithful = False
        made = {
            index: x
            for index, x in enumerate(results)
            if isinstance(x, Tensor) and id(x.untyped_storage()) not in self.variables
        }
        if made or result is None or torch_private.is_mutating(op):  # else it is a view
            self.calls_torch = True
            self.lines.append(f"made = {self._call(op, 'tensor', args, kwargs)}")
            for index, x in made.items():
                found = "made" if x is result else f"made[{index}]"
                self._assign(x, f"{self._constant(_restrided)}({found}, {x.stride()})")
            self.lines.append("del made")

    def record(self, run: Callable[..., Any], inputs: Sequence[Any]) -> tuple[Any, Replay | None]:
        """`run(*inputs)`, and its replay. There is none if it has read a value on the host, or has
        used a tensor from elsewhere. Inputs that are alike in address and layout must stay so."""
        given, names, alike = [*inputs], [f"x{index}" for index in range(len(inputs))], {}
        for index, x in enumerate(inputs):
            if isinstance(x, Tensor):
                if (place := (x.data_ptr(), _layout(x))) not in alike:
                    alike[place] = _isolated(x)
                    self._hold(alike[place], names[index])
                given[index] = alike[place]
        with self.paused(), self:
            recording.tape = self
            results = run(*given)
        returned = f"return {self._spell(results, 'tensor')}"
        return results, self._compiled(names, [*self.lines, returned]) if self.is_faithful else None

    def _compiled(self, parameters: list[str], lines: list[str]) -> Replay:
        stream = self._call(torch_private.raw_stream, "tensor", [self.device.index], {})
        head = [f"stream = {stream if self.device.type == 'cuda' else 0}"]
        if self.calls_torch:
            guards = torch_private.below_autograd, torch_private.autocast_off
            head.append(f"with {', '.join(f'{self._constant(guard)}()' for guard in guards)}:")
            lines = [f" {line}" for line in lines]
        source = "\n ".join([f"def replay({', '.join(parameters)}):", *head, *lines])
        exec(compile(source, "<scanfuse replay>", "exec"), self.constants)
        return self.constants["replay"]
