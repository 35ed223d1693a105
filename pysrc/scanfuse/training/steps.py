"""The optimiser's steps, and the log that they leave."""

import contextlib
import gc
import math
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from scanfuse.dispatch.precision import mixed
from scanfuse.models import Model
from scanfuse.runtime import processes
from scanfuse.runtime.progress import track
from scanfuse.training.recipes import Recipe
from scanfuse.training.run_folder import Log
from scanfuse.training.samples import Sample

LOG_POINTS = 2000  # at most, beside the checkpoints
READ_EVERY = 50  # steps. Reading a loss makes the host wait for the device.


class Stepper:
    def __init__(self, model: Model, recipe: Recipe, device: torch.device) -> None:
        self.recipe, self.device, self.waited = recipe, device, 0.0
        self.optimiser = recipe.optimiser(model)
        self.scaler = torch.amp.GradScaler(device.type, enabled=recipe.precision == "float16")
        self.parts = {"model": model, "optimiser": self.optimiser, "scaler": self.scaler}
        self.network: Any = model.train()
        if processes.count() > 1:
            self.network = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)

    def close(self) -> None:
        """DistributedDataParallel can deadlock if it outlives the process group."""
        del self.network
        gc.collect()

    def _pass(self, batches: Iterator[Sample]) -> torch.Tensor:
        began = time.perf_counter()
        batch = {name: t.to(self.device, non_blocking=True) for name, t in next(batches).items()}
        self.waited += time.perf_counter() - began
        target = batch.pop("target")
        with mixed(self.device, self.recipe.precision):
            result = self.network(**batch)
        loss = self.recipe.loss(result, target) / self.recipe.accumulate
        self.scaler.scale(loss).backward()
        return loss.detach()

    def step(self, number: int, batches: Iterator[Sample]) -> torch.Tensor:
        """Returns this process's loss, still on the device."""
        torch.manual_seed(zlib.crc32(f"{self.recipe.seed} {number}".encode()))
        self.optimiser.param_groups[0]["lr"] = self.recipe.rate_at(number)
        self.optimiser.zero_grad()
        with getattr(self.network, "no_sync", contextlib.nullcontext)():
            losses = [self._pass(batches) for _ in range(self.recipe.accumulate - 1)]
        loss = sum(losses, self._pass(batches))
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return loss


class _Taken(NamedTuple):
    step: int
    seconds: float
    loading_seconds: float


def _mean_over_processes(losses: list[torch.Tensor]) -> list[float]:
    stacked = torch.stack(losses) / processes.count()
    if processes.count() > 1:
        dist.all_reduce(stacked)
    return stacked.tolist()


def _steps(
    stepper: Stepper, batches: Iterator[Sample], first: int, save_every: int
) -> Iterator[tuple[_Taken, float]]:
    """Yields steps some time after they are taken, but a checkpoint's before the next is."""
    last, taken, losses = stepper.recipe.steps, [], []
    for step in track(range(first + 1, last + 1), "training"):
        began, stepper.waited = time.perf_counter(), 0.0
        losses.append(stepper.step(step - 1, batches))
        due = step % save_every == 0 or step == last or len(losses) == READ_EVERY
        values = _mean_over_processes(losses) if due else None
        taken.append(_Taken(step, time.perf_counter() - began, stepper.waited))
        if values:
            yield from zip(taken, values, strict=True)
            taken, losses = [], []


def run_steps(
    stepper: Stepper,
    batches: Iterator[Sample],
    log: Log,
    save_every: int,
    checkpoint: Callable[[dict[str, float]], None],
) -> None:
    recipe, unlogged = stepper.recipe, []
    saved = int(log[-1]["step"]) if log else 0
    for (step, *times), loss in _steps(stepper, batches, saved, save_every):
        unlogged.append((loss, *times))
        saving = step % save_every == 0 or step == recipe.steps
        try:
            if not math.isfinite(loss):
                raise FloatingPointError("the loss")
            if saving or step % math.ceil(recipe.steps / LOG_POINTS) == 0:
                total, seconds, waited = map(sum, zip(*unlogged, strict=True))
                entry = {
                    "step": step,
                    "loss": total / len(unlogged),
                    "rate": recipe.rate_at(step - 1),
                }
                log.append({**entry, "seconds": seconds, "loading_seconds": waited})
                unlogged = []
            if saving:
                checkpoint(log[-1])
                saved = step
        except FloatingPointError as error:
            kept = f"the checkpoint of step {saved} is kept" if saved else "nothing was saved"
            raise FloatingPointError(
                f"stopped at step {step}, as {error} is not finite; {kept}"
            ) from None
