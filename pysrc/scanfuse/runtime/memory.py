"""How much memory is in use, and how much is free."""

import ctypes
import re
import resource
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from scanfuse import backends

# Versions 2 and 1, by their controller's name: the file of the limit, and what counts against it.
_CGROUPS = {
    "": ("memory.max", ("anon", "shmem")),
    "memory": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}
_EXHAUSTED = re.compile(r"allocate memory|bad_alloc|out of memory|can't start new thread", re.I)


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


def _room_in_limits() -> Iterator[int]:
    """Under `ulimit -v` and `ulimit -d`."""
    for kind, field in ((resource.RLIMIT_AS, "VmSize"), (resource.RLIMIT_DATA, "VmData")):
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - 1024 * _read("/proc/self/status", field)


def room_in_cgroups(root: Path = Path("/")) -> Iterator[int]:
    """In this process's group and each above it. Cached files give way, so they do not count."""
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        limit_file, used = _CGROUPS[controllers]
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):  # a container may have only the last mounted
            folder = root / "sys/fs/cgroup" / controllers / group
            with suppress(OSError, ValueError):  # no such group, or "max"
                limit = int((folder / limit_file).read_text())
                counts = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit - sum(int(counts.get(field, 0)) for field in used)


def free(device: torch.device) -> int:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    available = 1024 * _read("/proc/meminfo", "MemAvailable")
    return max(0, min([available, *_room_in_limits(), *room_in_cgroups()]))


def spell(count: float) -> str:
    return f"{count / 2**30:.2f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"


def require(needed: int, device: torch.device, job: str) -> None:
    available = free(device)
    if needed > available:
        raise MemoryError(f"{job} needs about {spell(needed)}, and {spell(available)} is free")


@contextmanager
def exhaustion_named(job: str) -> Iterator[None]:
    """An estimate can fall short. torch then raises RuntimeError, and Python says nothing."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError) or _EXHAUSTED.search(str(error)):
            raise MemoryError(f"{job} ran out of memory") from None
        raise
