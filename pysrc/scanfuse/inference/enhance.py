"""Runs a model on image files: `upscale` and `restore`."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse import checkpoints
from scanfuse.data import images
from scanfuse.data.files import PathLike, check_replaceable
from scanfuse.data.images import Picture
from scanfuse.dispatch.checks import check_choice
from scanfuse.dispatch.precision import PRECISIONS
from scanfuse.inference.footprint import Size
from scanfuse.inference.jobs import Job, plan
from scanfuse.inference.running import Weights, check_fits, model_from, run_model
from scanfuse.models import Model
from scanfuse.models.mambasr import output_size
from scanfuse.runtime import memory, processes
from scanfuse.runtime.processes import Device
from scanfuse.runtime.progress import track

# What ends the work on one file, and not on the others.
FILE_ERRORS = (ValueError, OSError, MemoryError, FloatingPointError, torch.OutOfMemoryError)
READING_BYTES = 32  # per pixel: the samples, and float copies of them


@dataclass
class Outcome:
    written: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)  # the reason, by input file


def _fill_hidden(colours: Tensor, seen: Tensor) -> Tensor:
    """Gives each unseen pixel the colour of the nearest seen ones. What a file holds there, often
    black, would bleed into the edges."""
    if seen.all() or not seen.any():
        return colours
    weight = seen.float()
    total, share = (F.avg_pool2d(t, 2, ceil_mode=True) for t in (colours * weight, weight))
    coarse = _fill_hidden(total / share.clamp(min=1e-6), share > 0)
    return torch.where(seen, colours, F.interpolate(coarse, colours.shape[2:], mode="bilinear"))


def _reduced(size: Size, output: Size) -> Size:
    return min(size[0], output[0]), min(size[1], output[1])


def _resize(model: Model, image: Tensor, size: Size, precision: str) -> Tensor:
    """The model samples at points, so an axis that shrinks is filtered down first."""
    sides = image.shape[2], image.shape[3]
    if (reduced := _reduced(sides, size)) != sides:
        image = images.bicubic(image, reduced).clamp_(0, 1)
        if reduced == size:
            return image
    return run_model(model, image, size, precision)


def _enhance(model: Model, picture: Picture, size: Size, precision: str) -> Picture:
    if not picture.has_alpha:
        return picture.with_pixels(_resize(model, picture.rgb(), size, precision))
    alpha = picture.alpha()
    result = _resize(model, _fill_hidden(picture.rgb(), alpha > 0), size, precision)
    return picture.with_pixels(result, images.bicubic(alpha, size))


def _check(model: Model, job: Job, force: bool, resize: Callable[[Size], Size]) -> Size:
    """What can be known before the pixels are read. Returns the result's size."""
    if job.obstacle:
        raise FileExistsError(job.obstacle)
    size = images.read_size(job.source)
    check_replaceable(job.target)
    if job.target.exists() and not force:
        what = "is the input" if job.target.samefile(job.source) else "exists"
        raise FileExistsError(f"{job.target} {what}; give --force to replace it")
    output = resize(size)
    check_fits(model, _reduced(size, output), output)
    reading = f"reading {size[1]}x{size[0]}"
    memory.require(READING_BYTES * size[0] * size[1], torch.device("cpu"), reading)
    return output


def _write(picture: Picture, target: Path, file_format: str) -> None:
    with memory.exhaustion_named(f"writing {target}"):
        images.write_image(picture, target, file_format)


def _run(
    model: Model,
    jobs: Sequence[Job],
    force: bool,
    resize: Callable[[Size], Size],
    precision: str,
    label: str,
) -> list[Exception | None]:
    results: list[Any] = []  # per job: a write under way, then an error or None

    def start(job: Job) -> Future[None]:
        size = _check(model, job, force, resize)
        with memory.exhaustion_named(str(job.source)):
            picture = images.read_image(job.source)
            own = any(path.suffix == job.target.suffix for path, _ in job.names)
            kind = images.check_writable(
                picture, size, job.target, picture.file_format if own else None
            )
            return writer.submit(
                _write, _enhance(model, picture, size, precision), job.target, kind
            )

    def settle() -> None:
        if results and isinstance(results[-1], Future):
            results[-1] = _without_frames(results[-1].exception())

    with ThreadPoolExecutor(1) as writer:  # writes one image while the model runs on the next
        for job in track(jobs, label):
            started: Any
            try:
                started = start(job)
            except FILE_ERRORS as error:
                started = _without_frames(error)
            settle()
            results.append(started)
        settle()
    return results


def _without_frames(error: BaseException | None) -> BaseException | None:
    """They would keep a failed image's pixels alive."""
    if error:
        error.__traceback__ = error.__context__ = error.__cause__ = None
    return error


def _process(
    model: Model,
    source: Path,
    destination: PathLike,
    force: bool,
    resize: Callable[[Size], Size],
    precision: str,
) -> Outcome:
    check_choice("precision", precision, tuple(PRECISIONS))
    jobs, outcome = plan(source, destination), Outcome()
    processes.wait_for_all()  # each must have seen the folder before any changes it
    errors = _run(model, processes.share(jobs), force, resize, precision, source.name)
    reasons = processes.gather([None if error is None else str(error) for error in errors])
    for job, reason in zip(jobs, reasons, strict=True):
        for path, target in job.names:
            if reason is None:
                outcome.written.append(str(target))
            else:
                outcome.failed[str(path)] = reason
    if errors and errors[0] is not None and not source.is_dir():
        raise errors[0]
    return outcome


def upscale(
    source: PathLike,
    destination: PathLike,
    scale: float | tuple[float, float] | None = None,
    size: Size | None = None,
    *,
    weights: Weights = checkpoints.TINY,
    precision: str = "float32",
    device: Device = None,
    force: bool = False,
    distributed: bool | None = None,
) -> Outcome:
    """Enlarges an image file, or a folder of them, by `scale` or to `size`, which is (H, W).

    A single file that fails raises. In a folder the others are still done, and the result names it.
    An existing file is replaced only with `force`. A `precision` of "bfloat16" or "float16" runs
    the model under autocast.

    `distributed` shares the files among the processes, which must all make this call. That is the
    default under torchrun, unless the caller has started a process group.
    """
    output_size((1 << 20, 1 << 20), scale, size)
    device = processes.pick_device(device)
    model = model_from(weights, device, "mambasr")
    with processes.joined(device, distributed):
        return _process(
            model,
            Path(source),
            destination,
            force,
            lambda s: output_size(s, scale, size),
            precision,
        )


def restore(
    source: PathLike,
    destination: PathLike,
    *,
    weights: Weights | None = None,
    precision: str = "float32",
    device: Device = None,
    force: bool = False,
    distributed: bool | None = None,
) -> Outcome:
    """Restores an image file, or a folder of them, with C²SSM. Otherwise like `upscale`."""
    if weights is None:
        raise ValueError(
            "restore needs --weights. Get the authors' from https://github.com/5chen/C2SSM, or"
            " train your own with `scanfuse train c2ssm`"
        )
    device = processes.pick_device(device)
    model = model_from(weights, device, "c2ssm")
    with processes.joined(device, distributed):
        return _process(model, Path(source), destination, force, lambda size: size, precision)
