"""The one test that decides whether a layer may run a fused op in place of calling its children."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scanfuse.dispatch.torch_private import CHILDREN, HOOKS, PARAMETERS, PLAIN_TENSORS, global_hooks
from scanfuse.nn.watching import only_watches, report_unfused

Affine = tuple[Tensor, Any]  # a weight, and its bias or None
_VALUES = int, float, str, tuple, type(None)


class _Part(NamedTuple):
    """A descendant, as it was when the shortcut was made."""

    name: str
    parent: int  # among the layer and the parts before this one
    kind: type[nn.Module]
    forward: Any  # None if the class's had been patched already
    read: Callable[[dict[str, Any]], Any]  # its hooks and settings, from its attributes
    unchanged: tuple[Any, ...]  # what that gives
    length: int  # of a Sequential, else -1
    bias: type | None  # the type of its bias; None if it has no weight
    path: str
    settings: tuple[tuple[str, Any], ...]


def settings_of(module: object) -> dict[str, Any]:
    """Its public attributes that are plain values, such as a stride or an eps."""
    return {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, _VALUES) and key != "training" and (key[0] != "_" or key[-1] == "_")
    }


def _own_forward(kind: type[nn.Module]) -> Any:
    home = getattr(kind.forward, "__globals__", {}).get("__name__")
    return kind.forward if home in [base.__module__ for base in kind.__mro__] else None


@functools.cache
def _reader(*keys: str) -> Callable[[dict[str, Any]], Any]:
    return operator.itemgetter(*HOOKS, *keys)


_NO_HOOKS: tuple[Any, ...] = ({},) * len(HOOKS)


def _describe(path: str, parent: int, module: nn.Module, shallow: bool) -> _Part:
    kind, settings = type(module), {} if shallow else settings_of(module)
    has_weight, has_bias = [
        isinstance(getattr(module, k, None), Tensor) for k in ("weight", "bias")
    ]
    return _Part(
        name=path.rpartition(".")[2],
        parent=parent,
        kind=kind,
        forward=_own_forward(kind),
        read=_reader(*settings),
        unchanged=(*_NO_HOOKS, *settings.values()),
        length=len(module) if isinstance(module, nn.Sequential) else -1,
        bias=(nn.Parameter if has_bias else type(None)) if has_weight else None,
        path=path,
        settings=tuple(settings.items()),
    )


def _any_acts(hooks: list[Any]) -> bool:
    return not all([only_watches(hook) for hook in hooks])  # noqa: C419 (for older torch.compile)


def _change(part: _Part, module: Any) -> str | None:
    """What would make a call of the module differ from a call of the one described."""
    if type(module) is not part.kind:
        return f"is now {type(module).__name__}, not {part.kind.__name__}"
    if _any_acts([hook for table in HOOKS for hook in getattr(module, table).values()]):
        return "has a hook"
    if "forward" in module.__dict__ or part.kind.forward is not part.forward:
        return "has a patched forward"
    for key, value in part.settings:
        if getattr(module, key, None) != value:
            return f"has another {key}"
    if part.length >= 0 and len(getattr(module, CHILDREN)) != part.length:
        return "has another number of modules"
    if part.bias is None:
        return None
    if (module.bias is not None) != (part.bias is nn.Parameter):
        return "has lost its bias" if module.bias is None else "has gained a bias"
    for key, tensor in (("weight", module.weight), ("bias", module.bias)):
        is_plain = type(tensor) in PLAIN_TENSORS and tensor.layout == torch.strided
        if not is_plain and (key == "weight" or tensor is not None):
            return f"has a {key} that is not a plain tensor"
    return None


class Shortcut:
    """Notes some children of a layer as they are now, which must be as a fused op assumes.

    Args:
        skipped: the children that the op stands for, with all their descendants.
        shallow: children that are not called as written either, but whose own children still
            are: a container that is walked, or a layer that is given a residual to add.
    """

    def __init__(self, layer: nn.Module, *skipped: str, shallow: Sequence[str] = ()) -> None:
        paths = ["", *shallow]
        for name in skipped:
            descendants = layer.get_submodule(name).named_modules(None, name, False)
            paths += [path for path, _ in descendants]
        parents = [paths.index(path.rpartition(".")[0]) for path in paths]
        self.parts = tuple(
            _describe(path, parent, layer.get_submodule(path), path in shallow)
            for path, parent in zip(paths[1:], parents[1:], strict=True)
        )

    def weights(self, layer: nn.Module) -> list[Affine] | None:
        """The parts' weights, in order; or None if anything could tell that they were not called.

        The layer is an argument because its copies and DataParallel's replicas share this object.
        """
        hooks, compiling = global_hooks(), torch.compiler.is_compiling()
        if not hooks and not compiling and (weights := self._if_untouched(layer)) is not None:
            return weights
        found = "a hook is on all modules" if _any_acts(hooks) else self._examine(layer)
        if not isinstance(found, str):
            return found
        if not compiling:
            report_unfused(layer, found)
        return None

    def _examine(self, layer: nn.Module) -> list[Affine] | str:
        """The weights, or why not. torch.compile traces this, and so guards on what it reads."""
        modules: list[Any] = [layer]
        weights = []
        for part in self.parts:
            module = getattr(modules[part.parent], CHILDREN).get(part.name)
            if change := _change(part, module):
                return f"{part.path} {change}"
            modules.append(module)
            weights += [] if part.bias is None else [(module.weight, module.bias)]
        return weights

    def _if_untouched(self, layer: nn.Module) -> list[Affine] | None:
        """The common case of `_examine`, in the fewest steps: a model asks it of every module."""
        children, weights = [getattr(layer, CHILDREN)], []
        try:
            for name, parent, kind, forward, read, unchanged, length, bias, _, _ in self.parts:
                module = children[parent][name]
                state = module.__dict__
                children.append(state[CHILDREN])
                if (
                    type(module) is not kind
                    or read(state) != unchanged
                    or "forward" in state
                    or kind.forward is not forward
                    or (length >= 0 and len(children[-1]) != length)
                ):
                    return None
                if bias is not None:
                    own = state[PARAMETERS]
                    weights.append(pair := (own["weight"], own["bias"]))
                    if type(pair[0]) is not nn.Parameter or type(pair[1]) is not bias:
                        return None
                    if pair[0].layout is not torch.strided:
                        return None
        except (KeyError, AttributeError):  # something is gone, or None
            return None
        return weights
