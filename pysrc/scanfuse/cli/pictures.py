"""The commands that work on image files: upscale, restore, train and eval."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from scanfuse import checkpoints, training
from scanfuse.cli import common
from scanfuse.cli.common import Device, Json, ModelName, Precision, Scale, Settings, Size, say
from scanfuse.inference import enhance, evaluation

Source = Annotated[Path, Argument(metavar="SRC", help="An image, or a folder of them.")]
Destination = Annotated[str, Option("--output", "-o", metavar="DEST", help="A file or a folder.")]
Force = Annotated[bool, Option("--force", help="Replace files that exist.")]
Weights = Annotated[str | None, Option(metavar="FILE", help="A checkpoint.")]
Data = Annotated[Path, Argument(help="A folder of images, or a data set of pairs as downloaded.")]
Inputs = Annotated[Path | None, Option(help="The folder of degraded inputs, if it is elsewhere.")]
_AMOUNT = "N[-N][@CHANCE]"
Blur = Annotated[str | None, Option(metavar=_AMOUNT, help="Blur the inputs: σ in their pixels.")]
Noise = Annotated[str | None, Option(metavar=_AMOUNT, help="Add noise: σ in levels of 255.")]
Jpeg = Annotated[str | None, Option(metavar=_AMOUNT, help="Compress the inputs: JPEG's quality.")]
Chroma = Annotated[str, Option(help="For --jpeg: 420, 422, 444, or several with commas.")]


def _report(outcome: enhance.Outcome, as_json: bool) -> None:
    if as_json:
        common.print_json(outcome)
    else:
        for path, reason in outcome.failed.items():
            say(reason if Path(path).name in reason else f"{path}: {reason}", error=True)
        count = len(outcome.written)
        done = f"wrote {outcome.written[0] if count == 1 else f'{count} images'}"
        say(done + (f"; {len(outcome.failed)} failed" if outcome.failed else ""))
    if outcome.failed:
        raise typer.Exit(1)


def upscale(
    source: Source,
    output: Destination,
    scale: Scale = None,
    size: Size = None,
    weights: Weights = checkpoints.TINY,
    precision: Precision = "float32",
    device: Device = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Enlarge images with MambaSR, by --scale or to --size."""
    sides = common.parse_size(size)
    outcome = enhance.upscale(
        source,
        output,
        scale,
        sides,
        weights=str(weights),
        precision=precision,
        device=device,
        force=force,
    )
    _report(outcome, as_json)


def restore(
    source: Source,
    output: Destination,
    weights: Weights = None,
    precision: Precision = "float32",
    device: Device = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Restore images with C²SSM."""
    _report(
        enhance.restore(
            source, output, weights=weights, precision=precision, device=device, force=force
        ),
        as_json,
    )


def train(
    model: ModelName,
    data: Data,
    output: Annotated[Path, Option("--output", "-o", help="The run's folder.")],
    inputs: Inputs = None,
    settings: Settings = None,
    weights: Annotated[
        str | None, Option(metavar="FILE", help="A checkpoint to fine-tune.")
    ] = None,
    steps: Annotated[int | None, Option(help="Optimiser steps.")] = None,
    batch: Annotated[int | None, Option(help="Samples per process and pass.")] = None,
    accumulate: Annotated[int | None, Option(help="Passes per step.")] = None,
    crop: Annotated[int | None, Option(help="The side of the model's input.")] = None,
    rate: Annotated[float | None, Option(help="The peak learning rate.")] = None,
    max_scale: Annotated[float | None, Option(help="MambaSR: the largest scale drawn.")] = None,
    scale: Annotated[float | None, Option(help="MambaSR: train at this scale alone.")] = None,
    queries: Annotated[int | None, Option(help="MambaSR: output pixels per sample.")] = None,
    precision: Annotated[str | None, Option(help="float32, bfloat16 or float16.")] = None,
    blur: Blur = None,
    noise: Noise = None,
    jpeg: Jpeg = None,
    chroma: Chroma = "420",
    seed: int = 0,
    validation: Annotated[Path | None, Option(help="A folder to score at each checkpoint.")] = None,
    save_every: Annotated[int, Option(help="Steps between checkpoints.")] = 1000,
    workers: Annotated[int | None, Option(min=0, help="Loader processes.")] = None,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Train a model, by default with its paper's recipe. The same command resumes a stopped run."""

    def report(entry: dict[str, float]) -> None:
        scores = (
            f", PSNR {entry['psnr']:.2f} dB, SSIM {entry['ssim']:.4f}" if "psnr" in entry else ""
        )
        say(f"step {entry['step']}: loss {entry['loss']:.5f}{scores}")

    training.train(
        model,
        data,
        output,
        inputs=inputs,
        config=common.parse_settings(settings),
        weights=weights,
        validation=validation,
        save_every=save_every,
        workers=workers,
        device=device,
        on_data=lambda text: say(text, error=True),
        on_checkpoint=common.print_json if as_json else report,
        steps=steps,
        batch=batch,
        accumulate=accumulate,
        crop=crop,
        rate=rate,
        max_scale=max_scale,
        scale=scale,
        queries=queries,
        precision=precision,
        blur=blur,
        noise=noise,
        jpeg=jpeg,
        chroma=chroma,
        seed=seed,
    )
    if not as_json:
        say(f"the model, its log and the loss plot are in {output}")


def evaluate(
    data: Data,
    inputs: Inputs = None,
    weights: Weights = checkpoints.TINY,
    scale: Scale = None,
    blur: Blur = None,
    noise: Noise = None,
    jpeg: Jpeg = None,
    chroma: Chroma = "420",
    seed: int = 0,
    precision: Precision = "float32",
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Score a model on a folder, beside bicubic (MambaSR) or its input (C²SSM)."""
    result = evaluation.evaluate(
        data,
        inputs=inputs,
        weights=str(weights),
        scale=scale,
        blur=blur,
        noise=noise,
        jpeg=jpeg,
        chroma=chroma,
        seed=seed,
        precision=precision,
        device=device,
    )
    if as_json:
        return common.print_json(result)
    names = [name.upper() for name in result.mean.model]
    rows = [
        [row.name]
        + [
            f"{v:.{2 if n == 'psnr' else 4}f}"
            for s in (row.model, row.baseline)
            for n, v in s.items()
        ]
        for row in (*result.images, result.mean)
    ]
    common.print_table(["image", *names, *(f"{result.baseline} {name}" for name in names)], rows)
    say(f"Data: {result.data}.")
    say(f"Protocol: {result.mean.protocol}; results rounded to the target's bit depth. PSNR in dB.")
