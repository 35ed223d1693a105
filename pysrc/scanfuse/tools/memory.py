"""How much memory is in use, how much is free, and how much a model will need."""

import ctypes
import math
import re
from pathlib import Path

import torch

from scanfuse import backends
from scanfuse.models import MambaSR, Model

Size = tuple[int, int]


def _read(path: str, field: str) -> int:
    return int(re.findall(rf"^{field}\D+(\d+)", Path(path).read_text(), re.MULTILINE)[0])


def in_use(device: torch.device) -> int:
    """On the CPU, the process's resident bytes, which count the kernels' own scratch too."""
    if device.type == "cuda":
        return torch.cuda.memory_allocated(device)
    return 1024 * _read("/proc/self/status", "VmRSS")


def peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return 1024 * _read("/proc/self/status", "VmHWM")


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    else:
        Path("/proc/self/clear_refs").write_text("5")


def release_freed() -> None:
    """Hands freed heap back to the system. A measurement would otherwise reuse it unseen."""
    if backends.cpu.BUILT:
        backends.cpu.free_idle_memory()
    ctypes.CDLL(None).malloc_trim(0)


def free(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = 1024 * _read("/proc/meminfo", "MemAvailable")
    limit = Path("/sys/fs/cgroup/memory.max")  # a container's
    if limit.exists() and (text := limit.read_text().strip()).isdigit():
        return min(available, int(text) - _read("/sys/fs/cgroup/memory.stat", "anon"))
    return available


def spell(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def estimate(model: Model, size: Size, output: Size, training: bool = False, batch: int = 1) -> int:
    """Bytes, from the float32 values that are alive per pixel; fitted to measurements."""
    config, pixels, outputs = model.config, size[0] * size[1], output[0] * output[1]
    if isinstance(model, MambaSR):
        block = 4 + 2 * config["expand"] + config["d_state"] * 8 / config["width"]
        dense = 9 if config["encoder"] == "rdn" else 2
        maps = max(block, dense + 4)
        if training:
            maps += config["groups"] * config["blocks"] * (block + 12)
            maps += config["encoder_blocks"] * dense
        values = pixels * config["width"] * maps + outputs * 12
        values += outputs * config["head_width"] * 32 * training
    else:
        areas = [width / 4**level / 4 for level, width in enumerate(config["widths"])]
        values = pixels * (max(areas) * (11 if config["mixer"] == "ss2d" else 6) + 6)
        if config["assignment"] == "soft":
            values += pixels * config["heads"][0] * math.prod(config["centroids"])
        if training:
            stages = zip(areas, config["depths"], strict=True)
            values += pixels * sum(area * (8 + 12 * depth) for area, depth in stages)
    device = next(model.parameters()).device
    needed = 4 * batch * values * (1 if backends.has_kernels(device.type) else 5)
    return int(needed + min(needed / 2, 300 << 20))  # what the allocator keeps of small tensors


def require(needed: int, device: torch.device, job: str) -> None:
    available = free(device)
    if needed > available:
        raise MemoryError(f"{job} needs about {spell(needed)}, and {spell(available)} is free")
