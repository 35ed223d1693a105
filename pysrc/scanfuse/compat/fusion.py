"""Moves other projects' SS2D modules onto the 2D scan, where that changes nothing they compute."""

from dataclasses import dataclass, field

from torch import nn

from scanfuse.compat import patches
from scanfuse.compat.comparison import NotFusable, faithful_rewrites
from scanfuse.compat.rewrites import Rewrite
from scanfuse.nn.scan_layer import ScanLayer


@dataclass
class Fusion:
    fused: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # each with the reason
    note: str = ""  # why there was nothing to try, if so

    def __str__(self) -> str:
        if self.note:
            return f"fused nothing. {self.note}"
        fused = f"fused {len(self.fused)} modules: {', '.join(self.fused)}"
        lines = [fused if self.fused else "fused nothing", f"left {len(self.left)} alone"]
        for reason in dict.fromkeys(self.left.values()):
            names = [name or "the model" for name, own in self.left.items() if own == reason]
            lines.append(f"  {', '.join(names)}: {reason}")
        return "\n".join(lines)


def _build(layer: nn.Module) -> tuple[object, ...]:
    """Equal for modules that differ only in their parameters' values, which need one comparison."""
    common, found = vars(nn.Module()), []
    for path, module in layer.named_modules():
        own = {name: value for name, value in vars(module).items() if name not in common}
        own |= dict(module.named_buffers(recurse=False))
        texts = [(name, id(v) if hasattr(v, "shape") else repr(v)) for name, v in own.items()]
        found.append((path, type(module), *texts))
    return *found, *[(name, p.shape, p.device) for name, p in layer.named_parameters()]


def _why_nothing(model: nn.Module) -> str:
    if any(isinstance(module, ScanLayer) for module in model.modules()):
        return "Its scan layers are scanfuse's own, which are fused already."
    if any(hasattr(module, "A_log") for module in model.modules()):
        return "Its scans are 1D Mamba blocks, for which scanfuse.compat.install() is all you need."
    return (
        "No module has the parameter A_logs, by which MambaIR's and VMamba's SS2D are known. If "
        "yours has other names, use scanfuse.nn.SS2D or scanfuse.selective_scan_2d in it."
    )


def _modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    return list(model.named_modules())


def fuse(model: nn.Module) -> Fusion:
    """Changes the model's SS2D modules in place, keeping their parameters and state dict.

    Each is first compared with its replacement, outputs and each gradient, on a copy with random
    parameters and no hooks. One that differs is left alone. The result lists both kinds. A fused
    module runs its own code again whenever a hook or an edit could tell the two apart.
    """
    report = Fusion()
    verdicts: dict[tuple[object, ...], list[Rewrite] | str] = {}
    for name, layer in _modules(model):
        # Not hasattr, which a wrapper answers for the module inside it.
        if "A_logs" not in dir(layer) or isinstance(layer, ScanLayer):
            continue
        patches.remove(layer)
        if (build := _build(layer)) not in verdicts:
            try:
                verdicts[build] = faithful_rewrites(layer)
            except NotFusable as reason:
                verdicts[build] = str(reason)
        if isinstance(verdict := verdicts[build], str):
            report.left[name] = verdict
            continue
        for rewrite in verdict:
            patches.apply(layer, rewrite)
        report.fused.append(name)
    if not verdicts:
        report.note = _why_nothing(model)
    return report


def unfuse(model: nn.Module) -> list[str]:
    """Gives fused modules their own methods back, in place. Returns their names."""
    return [name for name, layer in _modules(model) if patches.remove(layer)]
