"""Lets fvcore count scanfuse's ops, which it would otherwise skip."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from scanfuse.ops.registry import MULTIPLY_ADDS


def _argument(value: Any) -> Any:
    """A traced value as the formulas take it: a tensor's shape, or a constant."""
    return torch.Size(value.type().sizes()) if value.isCompleteTensor() else value.toIValue()


def _handle(formula: Callable[..., int], inputs: Any, outputs: Any) -> int:
    return formula(*map(_argument, inputs))


def fvcore_handles() -> dict[str, Callable[..., int]]:
    """For `FlopCountAnalysis(model, x).set_op_handle(**fvcore_handles())`, or `flop_count`'s
    `supported_ops`. Like fvcore's own, they count a multiply-add as one."""
    return {f"scanfuse::{name}": functools.partial(_handle, f) for name, f in MULTIPLY_ADDS.items()}
