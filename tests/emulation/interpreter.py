"""Makes Triton's interpreter refuse any load or store outside the kernel's own tensors."""

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from triton.runtime import interpreter

_spans = []


def _guarded(access, mask_at):
    def run(self, pointers, *rest):
        places = pointers.data[
            np.broadcast_to(rest[mask_at].data, pointers.data.shape).astype(bool)
        ]
        inside = np.zeros(places.shape, bool)
        for first, last in _spans:
            inside |= (places >= first) & (places <= last)
        assert inside.all(), "out of bounds"
        return access(self, pointers, *rest)

    return run


def install():
    builder, start = interpreter.InterpreterBuilder, interpreter.GridExecutor._init_args_hst

    def record(self, *arguments):
        copies = start(self, *arguments)
        _spans.clear()
        for t in filter(torch.is_tensor, tree_leaves(copies)):
            reach = sum(
                (size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)
            )
            _spans.append((t.data_ptr(), t.data_ptr() + reach * t.element_size()))
        return copies

    interpreter.GridExecutor._init_args_hst = record
    builder.create_masked_load = _guarded(builder.create_masked_load, 0)
    builder.create_masked_store = _guarded(builder.create_masked_store, 1)
