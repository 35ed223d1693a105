"""For tools that measure a model: ways to look at it that leave it on the fused path."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn
from torch.utils.module_tracker import ModuleTracker

_listeners: list[Callable[[nn.Module, str], None]] = []


class _Watcher(functools.partial):
    """A hook that need not fire on a child that the fused path skips."""

    def __call__(self, *arguments: Any) -> None:
        super().__call__(*arguments)  # a hook's result would replace the module's


def only_watches(hook: Callable[..., Any]) -> bool:
    """Ours, and those by which FlopCounterMode knows where it is."""
    return isinstance(hook, _Watcher) or isinstance(getattr(hook, "__self__", None), ModuleTracker)


@contextlib.contextmanager
def watch(
    model: nn.Module, enter: Callable[[str, Any], Any], leave: Callable[[str, Any], Any]
) -> Iterator[None]:
    """Calls `enter(name, inputs)` and `leave(name, outputs)` round each submodule that is called.
    Those that the fused path skips are not."""
    before = _Watcher(lambda name, _, inputs: enter(name, inputs))
    after = _Watcher(lambda name, _, inputs, outputs: leave(name, outputs))
    with contextlib.ExitStack() as stack:
        for name, module in model.named_modules():
            if name:
                stack.enter_context(module.register_forward_pre_hook(_Watcher(before, name)))
                stack.enter_context(module.register_forward_hook(_Watcher(after, name)))
        yield


@contextlib.contextmanager
def unfused_layers(model: nn.Module) -> Iterator[dict[str, str]]:
    """Fills a dict with the model's layers that leave the fused path, by name, each with why. The
    model itself has its class's name."""
    names = {id(module): name or type(model).__name__ for name, module in model.named_modules()}
    found: dict[str, str] = {}

    def listen(layer: nn.Module, reason: str) -> None:
        if name := names.get(id(layer)):
            earlier = found[name].split("; ") if name in found else []
            found[name] = "; ".join(dict.fromkeys([*earlier, reason]))

    _listeners.append(listen)
    try:
        yield found
    finally:
        _listeners.remove(listen)


def report_unfused(layer: nn.Module, reason: str) -> None:
    for listen in tuple(_listeners):
        listen(layer, reason)
