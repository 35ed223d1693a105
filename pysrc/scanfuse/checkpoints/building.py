"""Makes the model of a configuration that is not yet known to fit its weights."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from scanfuse.checkpoints.shapes import State
from scanfuse.dispatch.checks import check_choice
from scanfuse.models import MODELS, Model

_FACTORIES = (torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full)
_PER_TENSOR = 1000  # elements, which stand for the time that making one takes
_SLACK = 4  # for a constructor's temporaries, and so that a few missing tensors get listed


class _Allowance(TorchFunctionMode):
    """Stops a constructor before it allocates far more than the weights hold. Building on the meta
    device first would do too, but takes a second of imports."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.left = _SLACK * sum(t.numel() + _PER_TENSOR for t in state.values()) + (1 << 20)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and (func in _FACTORIES or func is torch.arange):
            shape = args[0] if isinstance(args[0], Sequence) else args
            self.left -= _PER_TENSOR + (max(args) if func is torch.arange else math.prod(shape))
            if self.left < 0:
                raise ValueError("it needs far more weights than there are")
        return func(*args, **kwargs or {})


def build(name: str, config: Mapping[str, Any], state: State) -> Model:
    check_choice("the model", name, tuple(MODELS))
    try:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"), _Allowance(state):
            model = MODELS[name](**config)
    except (TypeError, ValueError, RuntimeError, ArithmeticError) as error:
        raise ValueError(f"the configuration {config} does not fit the weights: {error}") from error
    if any(tensor.dtype == torch.float64 for tensor in state.values()):
        model.double()
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"the weights do not make a whole model. {error}") from error
    return model.eval()
