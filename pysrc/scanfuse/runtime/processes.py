"""The processes that torchrun started, and each one's device."""

import datetime
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist

Device = str | torch.device | None

_ARRIVAL = datetime.timedelta(minutes=30)
_PATIENCE = datetime.timedelta(days=1)  # one may have far more work in a folder than another
_together, _groups = ContextVar("together", default=False), itertools.count()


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
    """Among those that share the present call."""
    return dist.get_rank() if _together.get() else 0


def count() -> int:
    return dist.get_world_size() if _together.get() else 1


def _launched() -> bool:
    """A scheduler or a shell may leave some of these set, with no other process to meet."""
    names = "RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"
    return all(os.environ.get(name) for name in names) and int(os.environ["WORLD_SIZE"]) > 1


def is_first() -> bool:
    """Whether this is the process that reports. It holds outside `joined` too."""
    return not _launched() or int(os.environ["RANK"]) == 0


@functools.cache
def _rendezvous() -> tuple[Any, int, int]:
    return next(dist.rendezvous("env://", timeout=_ARRIVAL))


def _start_group(device: torch.device) -> None:
    # The store outlives a group, so each needs keys of its own, or it would read old addresses.
    prefix = f"scanfuse/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_groups)}"
    try:
        shared, own, size = _rendezvous()
        store = dist.PrefixStore(prefix, shared)
        store.set(f"arrived/{own}", "")
        store.wait([f"arrived/{other}" for other in range(size)], _ARRIVAL)
    except dist.DistError as error:
        raise TimeoutError(
            "the other processes did not make this call too; give distributed=False to work alone"
        ) from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, store=store, rank=own, world_size=size, timeout=_PATIENCE)


@contextmanager
def joined(device: torch.device, distributed: bool | None = None) -> Iterator[None]:
    """Inside, `rank`, `count`, `share` and `gather` span the processes, if `distributed`. By
    default they do under torchrun, unless the caller has a group: it then divides the work."""
    theirs = dist.is_available() and dist.is_initialized()
    together = bool(distributed) if theirs else distributed is not False and _launched()
    with ExitStack() as stack:
        if together and not theirs:
            _start_group(device)
            stack.callback(dist.destroy_process_group)
        stack.callback(_together.reset, _together.set(together))
        yield


def wait_for_all() -> None:
    gather([])


def share(items: Sequence[Any]) -> Sequence[Any]:
    return items[rank() :: count()]


def gather(results: Sequence[Any]) -> list[Any]:
    """Undoes `share`: every process gets all the results, in the items' order."""
    parts: list[Any] = [results] * count()
    if count() > 1:
        dist.all_gather_object(parts, results)
    return [parts[i % count()][i // count()] for i in range(sum(map(len, parts)))]
