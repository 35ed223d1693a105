"""Trains MambaSR and C²SSM, in one process or under torchrun."""

import contextlib
import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import torch

from scanfuse.data.files import PathLike
from scanfuse.data.pairs import find_pairs
from scanfuse.dispatch.checks import check_positive
from scanfuse.inference import evaluation, footprint
from scanfuse.inference.running import Weights, model_for
from scanfuse.models import MambaSR, Model, name_of
from scanfuse.runtime import memory, processes
from scanfuse.runtime.processes import Device
from scanfuse.training.recipes import Recipe, recipe_for
from scanfuse.training.run_folder import RunFolder
from scanfuse.training.samples import Samples
from scanfuse.training.steps import Stepper, run_steps

__all__ = ["Recipe", "train"]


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
        needed = footprint.estimate(network, crop, queries, training=True, batch=settings.batch)
        memory.require(needed, device, f"a batch of {settings.batch} (see --batch, --accumulate)")
        pairs = find_pairs(data, inputs)
        held_out = find_pairs(validation) if validation else []
        scale = settings.max_scale if held_out and not held_out[0].input else None
        evaluation.check_pairs(network, held_out, scale)
        names = zlib.crc32(b"/".join(bytes(pair.target.relative_to(data)) for pair in pairs))
        identity = {"model": name_of(network), **network.config, **dataclasses.asdict(settings)}
        folder = RunFolder(output, {**identity, "the checksum of the files' names": names})
        samples, stepper = Samples(pairs, settings, enlarging), Stepper(network, settings, device)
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
            batches = samples.batches(first, workers, pinned=bool(gpus))
            run_steps(stepper, batches, log, save_every, checkpoint)
    return network.eval()
