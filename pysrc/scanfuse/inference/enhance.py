"""Runs a model on image files: `upscale` and `restore`."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse import checkpoints
from scanfuse.data import images
from scanfuse.data.files import PathLike
from scanfuse.data.images import Picture
from scanfuse.inference.footprint import Size
from scanfuse.inference.running import Weights, check_fits, model_from, run_model
from scanfuse.models import Model
from scanfuse.models.mambasr import output_size
from scanfuse.runtime import processes
from scanfuse.runtime.processes import Device
from scanfuse.runtime.progress import track

# What ends the work on one file, and not on the others.
FILE_ERRORS = (ValueError, OSError, MemoryError, FloatingPointError, torch.OutOfMemoryError)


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


def _enhance(model: Model, picture: Picture, size: Size) -> Picture:
    if not picture.has_alpha:
        return picture.with_pixels(run_model(model, picture.rgb(), size))
    alpha = picture.alpha()
    result = run_model(model, _fill_hidden(picture.rgb(), alpha > 0), size)
    return picture.with_pixels(result, images.bicubic(alpha, size))


def _jobs(source: Path, destination: PathLike) -> list[tuple[Path, Path]]:
    target = Path(destination)
    if not source.is_dir():
        source.stat()
        into = target.is_dir() or not target.suffix or str(destination).endswith("/")
        return [(source, target / source.name if into else target)]
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file, and the images of a folder need a folder")
    names = images.find_images(source)
    if source.resolve() in target.resolve().parents:  # earlier results are not inputs
        names = [
            name for name in names if target.resolve() not in (source.resolve() / name).parents
        ]
    return [(source / name, target / name) for name in names]


def _process(
    model: Model, source: Path, destination: PathLike, force: bool, resize: Callable[[Size], Size]
) -> Outcome:
    jobs = processes.share(_jobs(source, destination))
    results: list[Any] = []  # per job: a write under way, then an error or None

    def start(path: Path, target: Path) -> Future[None]:
        if target.exists() and not force:
            what = "is the input" if target.samefile(path) else "exists"
            raise FileExistsError(f"{target} {what}; give --force to replace it")
        size = images.read_size(path)
        check_fits(model, size, resize(size))
        picture = images.read_image(path)
        file_format = picture.file_format if target.suffix == path.suffix else None
        images.check_writable(picture, target, file_format)
        result = _enhance(model, picture, resize(size))
        return writer.submit(images.write_image, result, target, file_format)

    def settle() -> None:
        if results and isinstance(results[-1], Future):
            results[-1] = results[-1].exception()

    with ThreadPoolExecutor(1) as writer:  # writes one image while the model runs on the next
        for job in track(jobs, source.name):
            started: Any
            try:
                started = start(*job)
            except FILE_ERRORS as error:
                started = error.with_traceback(None)
            settle()
            results.append(started)
        settle()
    outcome = Outcome()
    reasons = [None if error is None else str(error) for error in results]
    for (path, target), reason in processes.gather(list(zip(jobs, reasons, strict=True))):
        if reason is None:
            outcome.written.append(str(target))
        else:
            outcome.failed[str(path)] = reason
    if results and results[0] is not None and not source.is_dir():
        raise results[0]
    return outcome


def upscale(
    source: PathLike,
    destination: PathLike,
    scale: float | tuple[float, float] | None = None,
    size: Size | None = None,
    *,
    weights: Weights = checkpoints.TINY,
    device: Device = None,
    force: bool = False,
) -> Outcome:
    """Enlarges an image file, or a folder of them, by `scale` or to `size`, which is (H, W).

    A single file that fails raises. In a folder the others are still done, and the result names it.
    An existing file is replaced only with `force`.
    """
    output_size((1 << 20, 1 << 20), scale, size)
    device = processes.pick_device(device)
    model = model_from(weights, device, "mambasr")
    with processes.joined(device):
        return _process(
            model, Path(source), destination, force, lambda s: output_size(s, scale, size)
        )


def restore(
    source: PathLike,
    destination: PathLike,
    *,
    weights: Weights | None = None,
    device: Device = None,
    force: bool = False,
) -> Outcome:
    """Restores an image file, or a folder of them, with C²SSM. Otherwise like `upscale`."""
    if weights is None:
        raise ValueError(
            "restore needs --weights. Get the authors' from https://github.com/5chen/C2SSM, or"
            " train your own with `scanfuse train c2ssm`"
        )
    device = processes.pick_device(device)
    model = model_from(weights, device, "c2ssm")
    with processes.joined(device):
        return _process(model, Path(source), destination, force, lambda size: size)
