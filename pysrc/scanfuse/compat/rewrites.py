"""Methods on the 2D scan that may replace those of other projects' SS2D classes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from scanfuse.nn.scan_layer import FusedShell, rates
from scanfuse.nn.ss2d import scan_with_range

_SHELL = {
    "in_proj": nn.Linear,
    "conv2d": nn.Conv2d,
    "out_norm": nn.LayerNorm,
    "out_proj": nn.Linear,
}


class Rewrite(NamedTuple):
    name: str  # of the method that it replaces
    method: Callable[[Any, Tensor], Any]
    skipped: tuple[str, ...]  # the children that it does not call


def _scan(layer: Any, x: Tensor, merge: bool = True) -> Tensor:
    """VMamba holds the two projections as parameters in one version, and as layers in another."""
    x_proj = layer.x_proj_weight if hasattr(layer, "x_proj_weight") else layer.x_proj.weight
    dt_proj = layer.dt_projs_weight if hasattr(layer, "dt_projs_weight") else layer.dt_projs.weight
    channels = x.shape[1]
    weights = x_proj.reshape(4, -1, channels), dt_proj.reshape(4, channels, -1)
    bias = layer.dt_projs_bias.reshape(4, channels)
    return scan_with_range(x, *weights, bias, rates(layer.A_logs), layer.Ds, merge=merge)


def whole_layer(layer: Any, x: Tensor) -> Tensor:
    """MambaIR's forward, and that of the first VMamba."""
    children = [getattr(layer, name) for name in _SHELL]
    shell = FusedShell([(child.weight, child.bias) for child in children], layer.out_norm.eps)
    y = shell.around(lambda u: _scan(layer, u), x)
    return y if getattr(layer, "dropout", None) is None else layer.dropout(y)


def normed_core(layer: Any, x: Tensor) -> Tensor:
    """VMamba's forward_core."""
    y = _scan(layer, x)
    y = y if getattr(layer, "channel_first", False) else y.permute(0, 2, 3, 1)
    return layer.out_norm(y).to(x.dtype)


def four_part_core(layer: Any, x: Tensor, order: Sequence[int]) -> tuple[Tensor, ...]:
    """MambaIR's forward_core, which returns each direction's (batch, D, H·W) in float32."""
    parts = _scan(layer, x, merge=False).float().flatten(3).unbind(1)
    return tuple([parts[k] for k in order])


def _hides_nothing(child: nn.Module) -> bool:
    """An adapter that is switched off would pass the comparison, and be lost when switched on."""
    state = {name for name, _ in (*child.named_parameters(), *child.named_buffers())}
    return (
        state <= {"weight", "bias"} and not list(child.children()) and "forward" not in vars(child)
    )


def candidates(layer: nn.Module, in_core: set[str] | None) -> Iterator[Rewrite]:
    """`in_core` names the children that forward_core calls, and is None if it never runs."""
    children = dict(layer.named_children())
    found = []
    if in_core is not None:
        found.append(Rewrite("forward_core", normed_core, tuple(in_core - {"out_norm"})))
        for order in ((0, 2, 1, 3), (0, 1, 2, 3)):
            method = functools.partial(four_part_core, order=order)
            found.append(Rewrite("forward_core", method, tuple(in_core)))
    if all(isinstance(children.get(name), kind) for name, kind in _SHELL.items()):
        found.append(Rewrite("forward", whole_layer, tuple(children.keys() - {"dropout"})))
    for rewrite in found:
        if all(_hides_nothing(children[name]) for name in rewrite.skipped):
            yield rewrite._replace(skipped=tuple(sorted(rewrite.skipped)))
