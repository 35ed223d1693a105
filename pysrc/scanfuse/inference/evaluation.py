"""Scores a model on a folder of images or of pairs."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scanfuse import checkpoints
from scanfuse.data import images
from scanfuse.data.files import PathLike
from scanfuse.data.images import Picture
from scanfuse.data.metrics import SSIM_WINDOW, Protocol
from scanfuse.data.pairs import Pair, find_pairs, refuse
from scanfuse.inference.footprint import Size
from scanfuse.inference.running import Weights, check_fits, model_from, run_model
from scanfuse.models import MambaSR, Model
from scanfuse.models.mambasr import output_size
from scanfuse.runtime import processes
from scanfuse.runtime.processes import Device
from scanfuse.runtime.progress import track

Scores = dict[str, float]


@dataclass
class ImageScores:
    name: str
    protocol: str
    model: Scores
    baseline: Scores


@dataclass
class Evaluation:
    baseline: str  # "bicubic" for MambaSR, and the untouched "input" for C²SSM
    images: list[ImageScores]
    mean: ImageScores


def _plan(model: Model, pair: Pair, scale: float | None) -> tuple[Size, Size, Protocol]:
    """The sizes of the input and of the output, and the protocol."""
    full = images.read_size(pair.target)
    if pair.input is not None:
        small = images.read_size(pair.input)
    elif not isinstance(model, MambaSR):
        raise ValueError(f"{pair.target} has no degraded input, which C²SSM needs")
    elif scale is None:
        raise ValueError(f"{pair.target} has no small partner, so a scale is needed")
    else:
        small = (
            max(1, math.floor(full[0] / scale + 1e-9)),
            max(1, math.floor(full[1] / scale + 1e-9)),
        )
    if not isinstance(model, MambaSR):
        scale, protocol = 1, Protocol(luma=False, border=0)
    else:
        if scale is None:  # data sets cut the remainder off the target, or round the input's size
            whole = full[1] // small[1]
            cut = whole > 0 and all(f // whole == s for f, s in zip(full, small, strict=True))
            scale = whole if cut else full[1] / small[1]
        protocol = Protocol(luma=True, border=math.ceil(scale))
    output = output_size(small, scale)
    if any(abs(f - o) >= scale for f, o in zip(full, output, strict=True)) and pair.input:
        sizes = f"{small[1]}x{small[0]} and {full[1]}x{full[0]}"
        raise ValueError(f"{pair.input} and {pair.target} are {sizes}, which is not ×{scale:g}")
    output = min(output[0], full[0]), min(output[1], full[1])
    if min(output) < SSIM_WINDOW + 2 * protocol.border:
        raise ValueError(f"{pair.target} is too small to score under {protocol}")
    check_fits(model, small, output)
    return small, output, protocol


def check_pairs(model: Model, pairs: Sequence[Pair], scale: float | None) -> None:
    if scale is not None and not 1 <= scale < math.inf:
        raise ValueError(f"scale must be at least 1, got {scale}")
    problems = []
    for pair in pairs:
        try:
            _plan(model, pair, scale)
        except (ValueError, OSError, MemoryError) as error:
            problems.append(str(error))
    refuse(problems, "scoring")


def _score(model: Model, pair: Pair, scale: float | None) -> ImageScores:
    small, output, protocol = _plan(model, pair, scale)
    target = images.read_image(pair.target)
    target = dataclasses.replace(target, samples=target.samples[: output[0], : output[1]])
    reference = target.rgb()
    source: Picture = (
        images.read_image(pair.input)
        if pair.input
        else target.with_pixels(images.bicubic(reference, small))
    )
    results = run_model(model, source.rgb(), output), images.bicubic(source.rgb(), output)
    scores = [protocol.scores(target.with_pixels(result).rgb(), reference) for result in results]
    return ImageScores(Path(pair.target).name, str(protocol), *scores)


def _mean(rows: Sequence[Scores]) -> Scores:
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}


def score_pairs(model: Model, pairs: Sequence[Pair], scale: float | None) -> Evaluation:
    own = [_score(model, pair, scale) for pair in track(processes.share(pairs), "scoring")]
    rows: list[ImageScores] = processes.gather(own)
    protocols = "; ".join(dict.fromkeys(row.protocol for row in rows))
    means = _mean([row.model for row in rows]), _mean([row.baseline for row in rows])
    baseline = "bicubic" if isinstance(model, MambaSR) else "input"
    return Evaluation(baseline, rows, ImageScores("mean", protocols, *means))


def evaluate(
    data: PathLike,
    *,
    inputs: PathLike | None = None,
    weights: Weights = checkpoints.TINY,
    scale: float | None = None,
    device: Device = None,
) -> Evaluation:
    """PSNR, SSIM, NCC and NAE of a model's results, rounded as they would be in a file.

    Args:
        data: a folder of target images, or one with a folder each of targets and inputs.
        inputs: the folder of inputs, if it is elsewhere.
        scale: for MambaSR. Without inputs, the targets are shrunk by it to make them.
    """
    device = processes.pick_device(device)
    model, pairs = model_from(weights, device), find_pairs(data, inputs)
    check_pairs(model, pairs, scale)
    with processes.joined(device):
        return score_pairs(model, pairs, scale)
