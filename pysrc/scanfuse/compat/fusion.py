"""Moves other projects' SS2D modules onto the 2D scan, where that changes nothing they compute."""

import copy
import functools
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse.compat import rewrites
from scanfuse.nn.scan_layer import ScanLayer

TOLERANCE = 5e-4
# Batch, height, width and whether in training mode. Windows of up to 16 differ from rows here.
TRIALS = (2, 5, 9, True), (1, 18, 23, False)


@dataclass
class Fusion:
    fused: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # each with the reason

    def __str__(self) -> str:
        lines = [
            f"fused {len(self.fused)} modules: {', '.join(self.fused)}",
            f"left {len(self.left)} alone",
        ]
        return "\n".join(lines + [f"  {name}: {reason}" for name, reason in self.left.items()])


@torch.no_grad()
def _randomised(layer: nn.Module) -> nn.Module:
    """A copy in which every parameter matters. At initial values the recurrence does not."""
    twin = copy.deepcopy(layer).float()
    for name, parameter in twin.named_parameters():
        parameter.requires_grad_()
        if name in ("A_logs", "dt_projs_bias"):
            parameter.uniform_(-2, 1)
        elif parameter.ndim < 2:
            parameter.uniform_(0.5, 1.5)
        else:
            inputs = parameter.shape[-1] if parameter.ndim == 3 else math.prod(parameter.shape[1:])
            parameter.normal_(0, inputs**-0.5)
    return twin


def _behaviour(layer: Any) -> list[Tensor]:
    """Its outputs and all its gradients."""
    found, parameters = [], list(layer.parameters())
    channels = layer.d_model if hasattr(layer, "d_model") else layer.in_proj.weight.shape[1]
    for batch, height, width, training in TRIALS:
        torch.manual_seed(0)
        sides = (
            (channels, height, width)
            if getattr(layer, "channel_first", False)
            else (height, width, channels)
        )
        x = torch.randn(batch, *sides, device=layer.A_logs.device, requires_grad=True)
        y = layer.train(training)(x)
        incoming = torch.randn(y.shape, device=y.device)
        grads = torch.autograd.grad(y, [x, *parameters], incoming, materialize_grads=True)
        found += [y.detach(), grads[0], torch.cat([grad.flatten() for grad in grads[1:]])]
    return found


def _difference(first: list[Tensor], second: list[Tensor]) -> float:
    if [t.shape for t in first] != [t.shape for t in second]:
        return math.inf
    errors = [(a - b).norm() / b.norm() for a, b in zip(first, second, strict=True)]
    return float(torch.stack(errors).nan_to_num(math.inf).max())


def _fuse_layer(layer: nn.Module) -> str | None:
    """Returns why not. The layer's code is anyone's, and may raise anything."""
    if any(
        v.func.__module__ == rewrites.__name__
        for v in vars(layer).values()
        if isinstance(v, functools.partial)
    ):
        return None
    try:
        twin = _randomised(layer)
        expected = _behaviour(twin)
    except Exception as error:
        return f"it did not run on a test input: {error!r}"
    closest = math.inf
    for name, method in rewrites.candidates(layer):
        trial = copy.deepcopy(twin)
        setattr(trial, name, functools.partial(method, trial))
        try:
            closest = min(closest, _difference(_behaviour(trial), expected))
        except Exception:
            continue
        if closest <= TOLERANCE:
            setattr(layer, name, functools.partial(method, layer))
            return None
    if closest == math.inf:
        return "it is not built like MambaIR's or VMamba's"
    return f"its results differ from the four-direction scan's by {closest:.1e}"


def fuse(model: nn.Module) -> Fusion:
    """Changes the model's SS2D modules in place, keeping their parameters and state dict.

    Each is first compared with its replacement, outputs and gradients, on a copy with random
    parameters. One that differs is left alone. The result lists both kinds.
    """
    report = Fusion()
    gpus = {p.device for p in model.parameters() if p.is_cuda}
    for name, layer in list(model.named_modules()):
        if not hasattr(layer, "A_logs") or isinstance(layer, ScanLayer):
            continue
        with (
            torch.random.fork_rng(gpus),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cuda" if gpus else "cpu", enabled=False),
            torch.backends.cudnn.flags(enabled=True, allow_tf32=False),
        ):
            torch.manual_seed(0)
            reason = _fuse_layer(layer)
        if reason is None:
            report.fused.append(name)
        else:
            report.left[name] = reason
    return report
