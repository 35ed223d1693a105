"""The versions, devices and back ends of this installation."""

import importlib.metadata
import platform
import re
from pathlib import Path
from typing import Any

import torch

from scanfuse import backends
from scanfuse.backends import cpu
from scanfuse.version import __version__


def versions() -> dict[str, str]:
    found = {
        "scanfuse": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for name in ("triton", "mamba_ssm", "mambapy"):
        for package in importlib.metadata.distributions(name=name):
            found.setdefault(name, package.version)
    return found


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    parts = (
        (names or [platform.machine()])[0],
        *cpu.INSTRUCTION_SETS[:1],
        f"{torch.get_num_threads()} threads",
    )
    return ", ".join(parts)


def info() -> dict[str, Any]:
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    return {
        "versions": versions(),
        "devices": {name: describe(torch.device(name)) for name in devices},
        "instruction_sets": cpu.INSTRUCTION_SETS,
        "backends": {
            name: {
                "kernels": sorted(backends.kernel_names(name)),
                "unavailable_because": backend.why_unavailable(),
            }
            for name, backend in backends.BACKENDS.items()
        },
    }
