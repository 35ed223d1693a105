"""The multiply-adds of a forward pass in its published form, which no back end changes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from scanfuse import backends
from scanfuse.measure.dry_run.costs import transform_flops
from scanfuse.measure.dry_run.stand_ins import wrapped
from scanfuse.measure.layers import on_twins, run_in_stretches, without_data
from scanfuse.ops.scan.scan_1d import MULTIPLY_ADDS_PER_UPDATE
from scanfuse.reference import scan as reference

_TRANSFORMS = {
    torch.ops.aten._fft_r2c: lambda shape, axes, *_, out_shape: transform_flops(shape, axes),
    torch.ops.aten._fft_c2r: lambda _, axes, *__, out_shape: transform_flops(out_shape, axes),
}


def multiply_adds(
    module: nn.Module, inputs: tuple[object, ...], keywords: Mapping[str, object], depth: int
) -> Counter[str] | None:
    """By layer, from a run without data. None for a module that has to read its tensors' values."""
    counts, updates = Counter[str](), [0]
    flops = FlopCounterMode(display=False, custom_mapping=_TRANSFORMS)

    def recurrence(
        _: Any, u: Tensor, delta: Tensor, A: Tensor, *rest: Tensor
    ) -> tuple[Tensor, Tensor]:
        updates[0] += u.numel() * A.shape[1]
        return torch.empty_like(u), rest[-1]

    def ended(layer: str) -> None:
        so_far = flops.get_total_flops() // 2 + MULTIPLY_ADDS_PER_UPDATE * updates[0]
        counts[layer] += so_far - counts.total()

    with (
        on_twins(module, (inputs, keywords), without_data) as (given, _),
        backends.use_backend(backends.REFERENCE),
        wrapped(reference, "recurrence", recurrence),
        flops,
    ):
        try:
            run_in_stretches(module, given[0], given[1], False, depth, ended)
        except (
            NotImplementedError,
            RuntimeError,
            TypeError,
        ):  # torch's ways to refuse a meta tensor
            return None
    return counts
