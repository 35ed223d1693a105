"""Scores a model on a folder of images or of pairs."""

import dataclasses
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scanfuse import checkpoints
from scanfuse.data import images
from scanfuse.data.degradations import Amount, Degradation
from scanfuse.data.files import PathLike
from scanfuse.data.matching import Pair, refuse
from scanfuse.data.metrics import SSIM_WINDOW, Protocol
from scanfuse.data.pairs import common_folder, describe, find_pairs
from scanfuse.dispatch.checks import check_choice
from scanfuse.dispatch.precision import PRECISIONS
from scanfuse.inference.footprint import Size
from scanfuse.inference.running import Weights, check_fits, model_from, run_model
from scanfuse.models import MambaSR, Model
from scanfuse.models.mambasr import output_size
from scanfuse.runtime import memory, processes
from scanfuse.runtime.processes import Device
from scanfuse.runtime.progress import track

Scores = dict[str, float]


@dataclass
class ImageScores:
    name: str
    protocol: str
    model: Scores
    baseline: Scores
    input: str | None = None  # the file, unless it was made from the target


@dataclass
class Evaluation:
    baseline: str  # "bicubic" for MambaSR, and the untouched "input" for C²SSM
    images: list[ImageScores]
    mean: ImageScores
    data: str  # what was paired with what, and how the inputs were degraded


def _plan(
    model: Model, pair: Pair, scale: float | None, degraded: bool
) -> tuple[Size, Size, Protocol]:
    """The sizes of the input and of the output, and the protocol."""
    full = images.read_size(pair.target)
    if pair.input is not None:
        small = images.read_size(pair.input)
    elif not isinstance(model, MambaSR):
        if not degraded:
            raise ValueError(f"{pair.target} has no degraded input, which C²SSM needs")
        small = full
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


@dataclass
class Scorer:
    """Names every pair that cannot be scored as it is made, before any work."""

    model: Model
    pairs: Sequence[Pair]
    scale: float | None
    degradation: Degradation
    seed: int
    precision: str = "float32"

    def __post_init__(self) -> None:
        check_choice("precision", self.precision, tuple(PRECISIONS))
        if self.scale is not None and not 1 <= self.scale < math.inf:
            raise ValueError(f"scale must be at least 1, got {self.scale}")
        if self.seed < 0:
            raise ValueError(f"seed must be at least 0, got {self.seed}")
        self.folder, problems = common_folder(pair.target for pair in self.pairs), []
        for pair in self.pairs:
            try:
                _plan(self.model, pair, self.scale, bool(self.degradation))
            except (ValueError, OSError, MemoryError) as error:
                problems.append(_named(error, pair))
        refuse(problems, "scoring")

    def _score(self, number: int) -> ImageScores:
        pair = self.pairs[number]
        small, output, protocol = _plan(self.model, pair, self.scale, bool(self.degradation))
        target = images.read_image(pair.target)
        target = dataclasses.replace(target, samples=target.samples[: output[0], : output[1]])
        reference = target.rgb()
        source = (
            images.read_image(pair.input)
            if pair.input
            else target.with_pixels(images.bicubic(reference, small))
        )
        image = source.rgb()
        if self.degradation:
            draw = np.random.default_rng([self.seed, number])
            planes = self.degradation(image[:, :1] if source.is_gray else image, draw)
            image = source.with_pixels(planes).rgb()
        results = (
            run_model(self.model, image, output, self.precision),
            images.bicubic(image, output),
        )
        ours, plain = (protocol.scores(target.with_pixels(r).rgb(), reference) for r in results)
        name, partner = pair.target.relative_to(self.folder), str(pair.input or "")
        return ImageScores(str(name), str(protocol), ours, plain, partner or None)

    def _score_or_problem(self, number: int) -> ImageScores | str:
        """An error in one process alone would leave the others waiting."""
        try:
            with memory.exhaustion_named("scoring"):
                return self._score(number)
        except (ValueError, OSError, MemoryError) as error:
            return _named(error, self.pairs[number])

    def __call__(self) -> Evaluation:
        own = track(processes.share(range(len(self.pairs))), "scoring")
        rows = processes.gather([self._score_or_problem(number) for number in own])
        refuse([row for row in rows if isinstance(row, str)], "scoring")
        protocols = "; ".join(dict.fromkeys(row.protocol for row in rows))
        means = _mean([row.model for row in rows]), _mean([row.baseline for row in rows])
        baseline = "bicubic" if isinstance(self.model, MambaSR) else "input"
        data = describe(self.pairs, self.degradation)
        return Evaluation(baseline, rows, ImageScores("mean", protocols, *means), data)


def _named(error: Exception, pair: Pair) -> str:
    return f"{pair.target}: {error}" if isinstance(error, MemoryError) else str(error)


def _mean(rows: Sequence[Scores]) -> Scores:
    return {name: statistics.fmean(row[name] for row in rows) for name in rows[0]}


def evaluate(
    data: PathLike,
    *,
    inputs: PathLike | None = None,
    weights: Weights = checkpoints.TINY,
    scale: float | None = None,
    blur: Amount = None,
    noise: Amount = None,
    jpeg: Amount = None,
    chroma: str = "420",
    seed: int = 0,
    precision: str = "float32",
    device: Device = None,
    distributed: bool | None = None,
) -> Evaluation:
    """PSNR, SSIM, NCC and NAE of a model's results, rounded as they would be in a file.

    Args:
        data: a folder of target images, or a data set of pairs, whose test split is taken.
        inputs: the folder of inputs, if it is elsewhere.
        scale: for MambaSR. It chooses among a set's inputs; if none has it, they are made.
        blur, noise, jpeg, chroma: degrade the inputs, with draws from `seed`. An amount is a
            number or "LOW-HIGH", and may end in "@CHANCE".
        precision, distributed: as for `upscale`.
    """
    device, degradation = processes.pick_device(device), Degradation(blur, noise, jpeg, chroma)
    model = model_from(weights, device)
    pairs = find_pairs(data, inputs, scale if isinstance(model, MambaSR) else None, "test")
    scorer = Scorer(model, pairs, scale, degradation, seed, precision)
    with processes.joined(device, distributed):
        return scorer()
