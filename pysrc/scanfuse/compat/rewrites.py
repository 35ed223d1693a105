"""Methods on the 2D scan that may replace those of other projects' SS2D classes."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from scanfuse.nn import scan_layer, ss2d
from scanfuse.ops.scan.scan_2d import selective_scan_2d

# Arguments of those classes' forward methods that do not change what is computed.
_HARMLESS = {"seq", "force_fp32"}


def _scan(layer: Any, x: Tensor) -> Tensor:
    """VMamba holds the two projections as parameters in one version, and as layers in another."""
    x_proj = layer.x_proj_weight if hasattr(layer, "x_proj_weight") else layer.x_proj.weight
    dt_proj = layer.dt_projs_weight if hasattr(layer, "dt_projs_weight") else layer.dt_projs.weight
    channels = x.shape[1]
    weights = x_proj.reshape(4, -1, channels), dt_proj.reshape(4, channels, -1)
    bias = layer.dt_projs_bias.reshape(4, channels)
    return selective_scan_2d(
        ss2d.with_range(x), *weights, bias, scan_layer.rates(layer.A_logs), layer.Ds
    )


def whole_layer(layer: Any, x: Tensor, **_: Any) -> Tensor:
    """MambaIR's forward, and that of the first VMamba."""
    x = x.permute(0, 3, 1, 2)
    y = scan_layer.close_layer(layer, _scan(layer, scan_layer.open_layer(layer, x)), x).permute(
        0, 2, 3, 1
    )
    return y if getattr(layer, "dropout", None) is None else layer.dropout(y)


def normed_core(layer: Any, x: Tensor) -> Tensor:
    """VMamba's forward_core."""
    y = _scan(layer, x)
    y = y if getattr(layer, "channel_first", False) else y.permute(0, 2, 3, 1)
    return layer.out_norm(y).to(x.dtype)


def four_part_core(layer: Any, x: Tensor) -> tuple[Tensor, ...]:
    """MambaIR's forward_core, for a forward that only adds up its four results."""
    y = _scan(layer, x).float().flatten(2)
    return y, *[y.new_zeros(()).expand_as(y)] * 3


def candidates(layer: Any) -> Iterator[tuple[str, Callable[..., Any]]]:
    """Each method's name and a replacement, the fastest first."""
    _, *others = inspect.signature(layer.forward).parameters.values()
    if all(p.name in _HARMLESS or p.kind == p.VAR_KEYWORD for p in others):
        yield "forward", whole_layer
    if callable(getattr(layer, "forward_core", None)):
        yield "forward_core", normed_core
        yield "forward_core", four_part_core
