"""Trains MambaSR and C²SSM, in one process or under torchrun."""

import contextlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from scanfuse.data.files import PathLike
from scanfuse.data.pairs import describe, find_pairs
from scanfuse.dispatch.checks import check_positive
from scanfuse.inference import evaluation, footprint
from scanfuse.inference.running import Weights, model_for
from scanfuse.models import MambaSR, Model
from scanfuse.runtime import memory, processes
from scanfuse.runtime.processes import Device
from scanfuse.training.identity import Identity
from scanfuse.training.recipes import Recipe, recipe_for
from scanfuse.training.run_folder import RunFolder
from scanfuse.training.samples import Samples
from scanfuse.training.steps import Stepper, run_steps

__all__ = ["Recipe", "train"]


def _scorer(model: Model, folder: PathLike, recipe: Recipe) -> evaluation.Scorer:
    """At the recipe's one scale, or else the set's one, or else the recipe's largest."""
    scale = recipe.scale if isinstance(model, MambaSR) else None
    pairs = find_pairs(folder, scale=scale, purpose="validation")
    if isinstance(model, MambaSR) and scale is None and pairs[0].input is None:
        scale = recipe.max_scale
        pairs = find_pairs(folder, scale=scale, purpose="validation")
    return evaluation.Scorer(model, pairs, scale, recipe.degradation(), recipe.seed)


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
    distributed: bool = True,
    on_data: Callable[[str], None] | None = None,
    on_checkpoint: Callable[[dict[str, float]], None] | None = None,
    **recipe: Any,
) -> Model:
    """Trains "mambasr" or "c2ssm" by its paper's recipe, and returns it in eval mode.

    Args:
        data, inputs: as for `evaluate`, but a set's training split is taken.
        output: the run's folder. If it holds this run, unfinished, the run goes on from there.
        config: arguments of the model's constructor.
        weights: a checkpoint or model to fine-tune instead.
        validation: a folder to score at each checkpoint, which come every `save_every` steps.
        workers: loader processes. By default none on a CPU if the images fit in memory.
        distributed: whether all processes, of torchrun or of the caller's group, make this call.
        on_data: is told what was paired with what, before training starts.
        on_checkpoint: is given each checkpoint's entry of the log.
        recipe: changes to the fields of `scanfuse.training.Recipe`.
    """
    settings, device = recipe_for(model, **recipe), processes.pick_device(device)
    check_positive("save_every", save_every)
    gpus = [device] if device.type == "cuda" else []
    with (
        processes.joined(device, distributed),
        torch.random.fork_rng(gpus),
        contextlib.ExitStack() as stack,
    ):
        torch.manual_seed(settings.seed)
        network = model_for(model, config, weights, device)
        crop, enlarging = (settings.crop, settings.crop), isinstance(network, MambaSR)
        queries = (1, settings.queries) if enlarging and settings.queries else crop
        needed = footprint.estimate(network, crop, queries, training=True, batch=settings.batch)
        job = f"a batch of {settings.batch} (see --batch, --accumulate)"
        memory.require(needed, device, job)
        scale, degradation = settings.scale if enlarging else None, settings.degradation()
        pairs, scorer = find_pairs(data, inputs, scale), None
        told = [f"training on {describe(pairs, degradation)}"]
        if validation:
            scorer = _scorer(network, validation, settings)
            told.append(f"validating on {describe(scorer.pairs, degradation)}")
        if on_data and processes.rank() == 0:
            on_data("\n".join(told))
        samples, stepper = Samples(pairs, settings, enlarging), Stepper(network, settings, device)
        stack.callback(stepper.close)
        folder = RunFolder(output, Identity(network, weights is not None, samples, Path(data)))
        log = folder.resume(stepper.parts)
        processes.wait_for_all()  # none may find the folder as the first has since left it
        if log and processes.rank() == 0:
            folder.publish(network, log)
        if workers is None:
            workers = 0 if samples.in_memory and not gpus else min(8, torch.get_num_threads())

        def checkpoint(entry: dict[str, float]) -> None:
            if not all(parameter.isfinite().all() for parameter in network.parameters()):
                raise FloatingPointError("a weight")
            if scorer:
                scores = scorer().mean.model
                entry.update(psnr=scores["psnr"], ssim=scores["ssim"])
            if processes.rank() == 0:
                folder.save(stepper.parts, log)
                if on_checkpoint:
                    on_checkpoint(entry)

        first = int(log[-1]["step"]) if log else 0
        batches = samples.batches(first, workers, pinned=bool(gpus))
        with memory.exhaustion_named(job):
            run_steps(stepper, batches, log, save_every, checkpoint)
    return network.eval()
