"""A schema's parameters are flat. An op's may be grouped in NamedTuples, which this spreads out."""

import inspect
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def flatten(values: Iterable[Any]) -> list[Any]:
    return [field for value in values for field in (value if isinstance(value, tuple) else [value])]


def _fields(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind) if hasattr(kind, "_fields") else {}


class Parameters:
    def __init__(self, types: Mapping[str, Any]) -> None:
        self.places: dict[str, tuple[Any, slice]] = {}  # the group's type, or None for one value
        self.flat: dict[str, Any] = {}
        for name, kind in types.items():
            start, fields = len(self.flat), _fields(kind)
            self.flat |= {f"{name}_{field}": t for field, t in fields.items()} or {name: kind}
            self.places[name] = kind if fields else None, slice(start, len(self.flat))

    @classmethod
    def of_result(cls, kind: Any) -> "Parameters":
        """A lone result is called y."""
        return cls(_fields(kind) or {"y": kind})

    def named(self, flat: Sequence[Any]) -> dict[str, Any]:
        return {
            name: flat[place.start] if group is None else group(*flat[place])
            for name, (group, place) in self.places.items()
        }

    def tensors(self) -> set[str]:
        return {name for name, kind in self.flat.items() if kind in (Tensor, Tensor | None)}

    def schema(self, results: int) -> str:
        def prototype() -> None: ...

        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        prototype.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
            [inspect.Parameter(name, kind, annotation=t) for name, t in self.flat.items()],
            return_annotation=Tensor if results == 1 else tuple[*[Tensor] * results],  # type: ignore[misc]
        )
        return torch.library.infer_schema(prototype, mutates_args=())
