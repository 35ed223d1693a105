"""The processes that torchrun started, and each one's device."""

import datetime
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

Device = str | torch.device | None


def pick_device(device: Device = None) -> torch.device:
    """By default this process's GPU, or else the CPU."""
    try:
        chosen = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
        if chosen.type == "cuda" and chosen.index is None:
            chosen = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.zeros(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"the device {device} cannot be used: {error}".splitlines()[0]) from error
    return chosen


def synchronise(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def is_first() -> bool:
    """Whether this is the process that reports. It holds outside `joined` too."""
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    # One process may have far more work in a folder than another.
    patience = datetime.timedelta(days=1)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=patience)
    try:
        yield
    finally:
        dist.destroy_process_group()


def share(items: Sequence[Any]) -> Sequence[Any]:
    return items[rank() :: count()]


def gather(results: Sequence[Any]) -> list[Any]:
    """Undoes `share`: every process gets all the results, in the items' order."""
    parts: list[Any] = [results] * count()
    if count() > 1:
        dist.all_gather_object(parts, results)
    return [parts[i % count()][i // count()] for i in range(sum(map(len, parts)))]
