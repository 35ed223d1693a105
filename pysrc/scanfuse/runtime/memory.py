"""How much memory is in use, and how much is free."""

import ctypes
import re
from pathlib import Path

import torch

from scanfuse import backends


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


def require(needed: int, device: torch.device, job: str) -> None:
    available = free(device)
    if needed > available:
        raise MemoryError(f"{job} needs about {spell(needed)}, and {spell(available)} is free")
