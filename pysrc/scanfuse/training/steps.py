"""The optimiser's steps, and the log that they leave."""

import contextlib
import gc
import math
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from scanfuse.models import Model
from scanfuse.runtime import processes
from scanfuse.runtime.progress import track
from scanfuse.training.recipes import PRECISIONS, Recipe
from scanfuse.training.run_folder import Log
from scanfuse.training.samples import Sample

LOG_POINTS = 2000  # at most, beside the checkpoints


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
        target, dtype = batch.pop("target"), PRECISIONS[self.recipe.precision]
        with torch.autocast(self.device.type, dtype, enabled=dtype != torch.float32):
            result = self.network(**batch)
        loss = self.recipe.loss(result, target) / self.recipe.accumulate
        self.scaler.scale(loss).backward()
        return loss.detach()

    def step(self, number: int, batches: Iterator[Sample]) -> float:
        torch.manual_seed(zlib.crc32(f"{self.recipe.seed} {number}".encode()))
        self.optimiser.param_groups[0]["lr"] = self.recipe.rate_at(number)
        self.optimiser.zero_grad()
        with getattr(self.network, "no_sync", contextlib.nullcontext)():
            losses = [self._pass(batches) for _ in range(self.recipe.accumulate - 1)]
        loss = sum(losses, self._pass(batches)) / processes.count()
        if processes.count() > 1:
            dist.all_reduce(loss)
        self.scaler.step(self.optimiser)
        self.scaler.update()
        return float(loss)


def run_steps(
    stepper: Stepper,
    batches: Iterator[Sample],
    log: Log,
    save_every: int,
    checkpoint: Callable[[dict[str, float]], None],
) -> None:
    recipe, losses, began = stepper.recipe, [], time.perf_counter()
    saved = int(log[-1]["step"]) if log else 0
    for step in track(range(saved + 1, recipe.steps + 1), "training"):
        losses.append(stepper.step(step - 1, batches))
        saving = step % save_every == 0 or step == recipe.steps
        try:
            if not math.isfinite(losses[-1]):
                raise FloatingPointError("the loss")
            if saving or step % math.ceil(recipe.steps / LOG_POINTS) == 0:
                seconds, loss = time.perf_counter() - began, sum(losses) / len(losses)
                entry = {"step": step, "loss": loss, "rate": recipe.rate_at(step - 1)}
                log.append({**entry, "seconds": seconds, "loading_seconds": stepper.waited})
                if saving:
                    checkpoint(log[-1])
                    saved = step
                losses, began, stepper.waited = [], time.perf_counter(), 0.0
        except FloatingPointError as error:
            kept = f"the checkpoint of step {saved} is kept" if saved else "nothing was saved"
            raise FloatingPointError(
                f"stopped at step {step}, as {error} is not finite; {kept}"
            ) from None
