"""Trains MambaSR and C²SSM, in one process or under torchrun."""

import contextlib
import dataclasses
import gc
import math
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from scanfuse.files import PathLike
from scanfuse.models import MambaSR, Model, name_of
from scanfuse.ops.checks import check_positive
from scanfuse.tools import evaluation, memory, processes
from scanfuse.tools.enhance import Weights, model_for
from scanfuse.tools.pairs import find_pairs
from scanfuse.tools.processes import Device
from scanfuse.tools.progress import track
from scanfuse.training.recipes import PRECISIONS, Recipe, recipe_for
from scanfuse.training.run_folder import Log, RunFolder
from scanfuse.training.samples import Sample, Samples

LOG_POINTS = 2000  # at most, beside the checkpoints


def _batches(samples: Samples, first_step: int, workers: int, pinned: bool) -> Iterator[Sample]:
    recipe, ranks = samples.recipe, processes.count()
    passes = range(first_step * recipe.accumulate, recipe.steps * recipe.accumulate)
    starts = ((number * ranks + processes.rank()) * recipe.batch for number in passes)
    indices = (list(range(start, start + recipe.batch)) for start in starts)
    loader = torch.utils.data.DataLoader(
        samples, batch_sampler=indices, num_workers=workers, pin_memory=pinned
    )
    return iter(loader)


class _Stepper:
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


def train(
    model: str,
    data: PathLike,
    output: PathLike,
    *,
    inputs: PathLike | None = None,
    config: Mapping[str, Any] | None = None,
    weights: Weights | None = None,
    validation: PathLike | None = None,
    save_every: int = 1000,
    workers: int | None = None,
    device: Device = None,
    on_checkpoint: Callable[[dict[str, float]], None] | None = None,
    **recipe: Any,
) -> Model:
    """Trains "mambasr" or "c2ssm" by its paper's recipe, and returns it in eval mode.

    Args:
        data, inputs: as for `evaluate`. MambaSR makes its own inputs if there are none.
        output: the run's folder. If it holds this run, unfinished, the run goes on from there.
        config: arguments of the model's constructor.
        weights: a checkpoint or model to fine-tune instead.
        validation: a folder to score at each checkpoint, which come every `save_every` steps.
        workers: loader processes. By default none on a CPU if the images fit in memory.
        on_checkpoint: is given each checkpoint's entry of the log.
        recipe: changes to the fields of `scanfuse.training.Recipe`.
    """
    settings, device = recipe_for(model, **recipe), processes.pick_device(device)
    check_positive("save_every", save_every)
    gpus = [device] if device.type == "cuda" else []
    with processes.joined(device), torch.random.fork_rng(gpus):
        torch.manual_seed(settings.seed)
        network = model_for(model, config, weights, device)
        crop, enlarging = (settings.crop, settings.crop), isinstance(network, MambaSR)
        queries = (1, settings.queries) if enlarging and settings.queries else crop
        needed = memory.estimate(network, crop, queries, training=True, batch=settings.batch)
        memory.require(needed, device, f"a batch of {settings.batch} (see --batch, --accumulate)")
        pairs = find_pairs(data, inputs)
        held_out = find_pairs(validation) if validation else []
        scale = settings.max_scale if held_out and not held_out[0].input else None
        evaluation.check_pairs(network, held_out, scale)
        names = zlib.crc32(b"/".join(bytes(pair.target.relative_to(data)) for pair in pairs))
        identity = {"model": name_of(network), **network.config, **dataclasses.asdict(settings)}
        folder = RunFolder(output, {**identity, "the checksum of the files' names": names})
        samples, stepper = Samples(pairs, settings, enlarging), _Stepper(network, settings, device)
        log = folder.resume(stepper.parts)
        if log and processes.rank() == 0:
            folder.publish(network, log)
        if workers is None:
            workers = 0 if samples.in_memory and not gpus else min(8, torch.get_num_threads())

        def checkpoint(entry: dict[str, float]) -> None:
            if not all(parameter.isfinite().all() for parameter in network.parameters()):
                raise FloatingPointError("a weight")
            if held_out:
                scores = evaluation.score_pairs(network, held_out, scale).mean.model
                entry.update(psnr=scores["psnr"], ssim=scores["ssim"])
            if processes.rank() == 0:
                folder.save(stepper.parts, log)
                if on_checkpoint:
                    on_checkpoint(entry)

        first = int(log[-1]["step"]) if log else 0
        with contextlib.closing(stepper):
            _run(
                stepper, _batches(samples, first, workers, bool(gpus)), log, save_every, checkpoint
            )
    return network.eval()


def _run(
    stepper: _Stepper,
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
