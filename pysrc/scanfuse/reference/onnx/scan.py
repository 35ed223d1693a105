"""The scan's recurrence as one loop node."""

import torch
from torch import Tensor

from scanfuse.dispatch.torch_private import loop_node


def recurrence(
    u: Tensor, delta: Tensor, A: Tensor, B: Tensor, C: Tensor, h: Tensor
) -> tuple[Tensor, Tensor]:
    # The file has no gradients, and torch cannot trace a loop's at unknown sizes.
    u, delta, A, B, C, h = (t.detach() for t in (u, delta, A, B, C, h))
    matrices = {"B": B, "C": C}
    varying = {name: m.permute(3, 0, 1, 2) for name, m in matrices.items() if m.ndim == 4}
    constant = {name: m for name, m in matrices.items() if m.ndim == 2} | {"A": A}

    def advance(h: Tensor, step: Tensor, drive: Tensor, *rest: Tensor) -> list[Tensor]:
        now = dict(zip(varying | constant, rest, strict=True))
        for name in varying:
            if (groups := now[name].shape[1]) > 1:
                now[name] = now[name].repeat_interleave(h.shape[1] // groups, dim=1)
        h = torch.exp(step * now["A"]) * h + drive * now["B"]
        return [h, (h * now["C"]).sum(-1)]

    steps = [t.permute(2, 0, 1)[..., None] for t in (delta, delta * u)]
    h, y = loop_node(advance, h, [*steps, *varying.values()], list(constant.values()))
    return y.permute(1, 2, 0), h
