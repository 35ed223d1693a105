"""Hands an assignment to the kernels of its mode, with the operands that its products may take."""

from typing import Any

from torch import Tensor

from . import hard, soft
from .products import Rule, for_gradients


def cluster_assign(kept: Any, given: Any, rule: Rule) -> None:
    mode = soft if given.soft else hard
    mode.assign(kept, given, rule(given.x, "conv"), rule(given.x, "matmul"))


def cluster_assign_backward(
    grads: Any, given: Any, kept: Any, dscores: Tensor | None, rule: Rule
) -> None:
    mode = soft if given.soft else hard
    dscores = None if dscores is None else dscores.contiguous()
    mode.assign_backward(grads, given, kept, dscores, for_gradients(rule(given.x, "matmul")))
