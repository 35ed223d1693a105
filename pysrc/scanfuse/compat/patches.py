"""Puts a rewrite on one module, behind the test that layers use, and takes it off again."""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from scanfuse.compat.rewrites import Rewrite
from scanfuse.dispatch.torch_private import REPLICATE
from scanfuse.nn.shortcut import Shortcut, settings_of
from scanfuse.nn.watching import report_unfused

_METHODS = "forward", "forward_core"


def _is_ours(method: Any) -> bool:
    return isinstance(method, functools.partial) and method.func is _run


def _comparable(value: Any) -> Any:
    """A method as something that torch.compile can compare, and that is equal in a copy."""
    if _is_ours(value):
        return _run
    if isinstance(value, functools.partial):
        arguments = [a for a in value.args if not isinstance(a, nn.Module)]
        return _comparable(value.func), arguments, dict(value.keywords)
    return value.__func__ if isinstance(value, types.MethodType) else value


def _own_keys(layer: nn.Module) -> set[str]:
    """Its settings, and the methods that are set on the instance."""
    methods = {key for key, value in vars(layer).items() if callable(value) and key[0] != "_"}
    return methods | settings_of(layer).keys()


def _keys(layer: nn.Module, name: str) -> list[str]:
    """The attributes that the method `name` may depend on, besides children and parameters."""
    keys = _own_keys(layer)
    for kind in set(type(layer).__mro__) - set(nn.Module.__mro__):
        methods = [key for key, value in vars(kind).items() if callable(value)]
        keys |= {key for key in (*methods, *settings_of(kind)) if not key.endswith("__")}
    return sorted(keys - {"forward", name})


def _state(layer: nn.Module, keys: list[str]) -> list[Any]:
    own = [_comparable(getattr(layer, key, None)) for key in keys]
    return own + [getattr(type(layer), key, None) for key in _METHODS]


def _is_unchanged(layer: nn.Module, name: str, keys: list[str], state: list[Any]) -> bool:
    # torch 2.10 cannot trace the search for a new attribute.
    if not torch.compiler.is_compiling() and _own_keys(layer) - {"forward", name, *keys}:
        return False
    return _state(layer, keys) == state


def _run(
    layer: nn.Module,
    name: str,
    method: Callable[..., Any],
    shortcut: Shortcut,
    noted: tuple[list[str], list[Any]],
    own: Callable[..., Any] | None,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    """The rewrite, if the module and the call are like those compared; else the module's own
    method, which is its class's unless it had set one."""
    if len(arguments) != 1 or keywords:
        reason = f"{name} was given more than a map"
    elif not _is_unchanged(layer, name, *noted):
        reason = "an attribute or a method has changed since it was fused"
    else:
        reason = ""
        if shortcut.weights(layer) is not None:
            return method(layer, *arguments)
    if reason and not torch.compiler.is_compiling():
        report_unfused(layer, reason)
    if own is None:
        return getattr(type(layer), name)(layer, *arguments, **keywords)
    return own(*arguments, **keywords)


def _replicate(layer: nn.Module) -> nn.Module:
    """DataParallel copies attributes as they are, so methods among them, ours and the module's own,
    would still use the first device's parameters."""
    replica = getattr(type(layer), REPLICATE)(layer)
    moved: dict[int, Any] = {id(layer): replica}

    def move(value: Any) -> Any:
        if id(value) not in moved:
            if isinstance(value, functools.partial):
                moved[id(value)] = functools.partial(
                    move(value.func), *map(move, value.args), **move(value.keywords)
                )
            elif isinstance(value, types.MethodType):
                moved[id(value)] = types.MethodType(value.__func__, move(value.__self__))
            elif type(value) is dict:
                moved[id(value)] = {key: move(item) for key, item in value.items()}
        return moved.get(id(value), value)

    vars(replica).update({key: move(v) for key, v in vars(layer).items() if callable(v)})
    return replica


def apply(layer: nn.Module, rewrite: Rewrite) -> None:
    name, method, skipped = rewrite
    keys = _keys(layer, name)
    guards = Shortcut(layer, *skipped), (keys, _state(layer, keys))
    vars(layer)[name] = functools.partial(_run, layer, name, method, *guards, vars(layer).get(name))
    vars(layer)[REPLICATE] = functools.partial(_replicate, layer)


def remove(layer: nn.Module) -> bool:
    """Returns whether it had been fused."""
    attributes = vars(layer)
    ours = [name for name in _METHODS if _is_ours(attributes.get(name))]
    for name in ours:
        if (own := attributes.pop(name).args[-1]) is not None:
            attributes[name] = own
    if ours:
        del attributes[REPLICATE]
    return bool(ours)
