"""What one of torch's ops returns on a GPU, but for the data.

Most of torch's meta functions are written in Python and slow, and a model repeats its calls. So
each is asked once for the same arguments.
"""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scanfuse.dispatch.torch_private import OpOverload, is_mutating
from scanfuse.measure.layers import tensors_in

MOST_KEPT = 50_000


class _Layout(NamedTuple):
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype


_FIRST_ARGUMENT = object()
_known: dict[Hashable, Any] = {}


def _described(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    if isinstance(value, tuple | list):
        return tuple(map(_described, value))
    return type(value), value if isinstance(value, Hashable) else id(value)


def _as_cudnn_lays_out(operands: Sequence[Tensor], result: Any) -> Any:
    """A convolution's maps are channels-last if its input or its weight is."""
    if not any(x.ndim == 4 and x.stride(1) == 1 and not x.is_contiguous() for x in operands):
        return result
    if isinstance(result, Tensor):
        return result.contiguous(memory_format=torch.channels_last) if result.ndim == 4 else result
    return tuple(part if part is None else _as_cudnn_lays_out(operands, part) for part in result)


def _asked(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    try:
        result = op(*args, **kwargs)
    except NotImplementedError as error:
        raise NotImplementedError(f"a dry run has no data, which {op} needs") from error
    is_convolution = op.overloadpacket.__name__.startswith("convolution")
    return _as_cudnn_lays_out(tensors_in(args), result) if is_convolution else result


def results_of(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if op.is_view or torch.Tag.inplace_view in op.tags or "out" in kwargs:
        return _asked(op, args, kwargs)
    key = op, torch.get_default_dtype(), _described((args, [*kwargs.items()]))
    if (known := _known.get(key)) is _FIRST_ARGUMENT:
        return args[0]
    if known is not None:
        return torch.empty_strided(known.shape, known.strides, dtype=known.dtype, device="meta")
    result = _asked(op, args, kwargs)
    if len(_known) > MOST_KEPT:
        _known.clear()
    if isinstance(result, Tensor) and result.is_meta:
        if is_mutating(op) and result is args[0]:
            _known[key] = _FIRST_ARGUMENT
        elif all(result.untyped_storage() is not x.untyped_storage() for x in tensors_in(args)):
            _known[key] = _Layout(result.shape, result.stride(), result.dtype)
    return result
