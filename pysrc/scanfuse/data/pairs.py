"""Finds the target images of a data folder, each with its degraded input if there is one."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from scanfuse.data import images, layouts, metrics
from scanfuse.data.degradations import Degradation
from scanfuse.data.files import PathLike
from scanfuse.data.layouts import Reading, Side
from scanfuse.data.matching import Pair, match

Purpose = Literal["train", "validation", "test"]
_TRAIN, _TEST, _VALIDATION = r"train(ing)?|our(?=\d)", "test(ing)?", "e?val(id(ation)?)?"
_SPLITS = {"train": [_TRAIN], "test": [_TEST, _VALIDATION], "validation": [_VALIDATION, _TEST]}
_ANY_SPLIT = f"{_TRAIN}|{_TEST}|{_VALIDATION}"
_BY_HAND = "name the targets' folder, and the inputs' with --inputs"
_MOST_VERSIONS = 8  # of one picture; more files of one name are frames of different clips


def _listed(folder: Path) -> Side:
    """A run's plot is no picture of the set."""
    files = [folder / path for path in images.find_images(folder)]
    plots = {p for p in files if p.name == "loss.png" and p.with_name("log.jsonl").exists()}
    if len(plots) == len(files):
        raise ValueError(f"{folder} holds no images, but for a run's plot")
    return Side(folder, [path for path in files if path not in plots])


def _some(things: Iterable[object]) -> str:
    names = list(dict.fromkeys(map(str, things)))
    return ", ".join(names[:6]) + (f" and {len(names) - 6} more" if len(names) > 6 else "")


def _alike(first: Path, second: Path) -> bool:
    try:
        small = [images.bicubic(images.read_image(p).rgb(), (12, 12)) for p in (first, second)]
    except (ValueError, OSError):  # it is named later
        return False
    return metrics.ncc(*(image.mean(1) for image in small)) > 0.9


def _check_plain(side: Side) -> None:
    """Refuses what looks like pairs, whose inputs would otherwise serve as targets."""
    for folder in sorted({f for p in side.files for f in p.relative_to(side.folder).parents}):
        if layouts.named_for("lr(?:bic)?|lq", folder.name):
            raise ValueError(f"{side.folder / folder} looks like a folder of inputs: {_BY_HAND}")
    files = {path.resolve(): path for path in side.files}.values()
    for key in (layouts.digits, lambda path: (path.parent.parent, layouts.digits(path))):
        named = defaultdict(list)
        for path in files:
            named[key(path)].append(path)
        twins = [paths for paths in named.values() if 1 < len(paths) <= _MOST_VERSIONS]
        if 2 * sum(map(len, twins)) <= len(files):
            continue
        tried = [paths[:2] for paths in twins[:: len(twins) // 5 + 1]]
        if 2 * len(alike := [two for two in tried if _alike(*two)]) > len(tried):
            first, second = alike[0]
            raise ValueError(f"{first} and {second} look like a pair, as do others: {_BY_HAND}")


def _in_split(words: str, name: Path) -> bool:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()
    return bool(re.search(rf"(?<![a-z])({words})(?![a-z])", spaced))


def _own_split(side: Side, purpose: Purpose) -> Side:
    """Of targets alone, such as DIV2K_train_HR beside DIV2K_valid_HR. Other folders stay."""
    folders = {f for path in side.files for f in path.relative_to(side.folder).parents}
    splits = {f for f in folders if layouts.named_for("hr|gt", f.name) and _in_split(_ANY_SPLIT, f)}
    for words in _SPLITS[purpose]:
        if wanted := {folder for folder in splits if _in_split(words, folder)}:
            others = {side.folder / folder for folder in splits - wanted}
            return Side(side.folder, [p for p in side.files if others.isdisjoint(p.parents)])
    return side


def _one_set(readings: Sequence[Reading], data: Path, purpose: Purpose) -> Sequence[Reading]:
    """The split for this purpose. GoPro has a pair of folders for each scene of a split."""

    def name(reading: Reading) -> Path:
        own = Path(os.path.relpath(reading.name, data))
        split = _in_split(_ANY_SPLIT, Path(own.name))
        return own.parent if reading.targets.folder.name == "sharp" and not split else own

    for words in _SPLITS[purpose]:
        if chosen := [reading for reading in readings if _in_split(words, name(reading))]:
            readings = chosen
            break
    if len(names := sorted({data / name(reading) for reading in readings})) > 1:
        raise ValueError(f"{data} holds several sets; name one of {_some(names)}")
    return readings


def _plainest(readings: Sequence[Reading]) -> Reading:
    least = min(reading.oddness for reading in readings)
    best = [reading for reading in readings if reading.oddness == least]
    if len(best) > 1:
        folders = [side.folder for r in best for side in (r.targets, r.inputs) if side]
        raise ValueError(f"{_some(folders)} can be paired in several ways: {_BY_HAND}")
    return best[0]


def _choose(
    readings: Sequence[Reading], scale: float | None, purpose: Purpose, by_hand: bool
) -> Reading:
    """Where no inputs have the scale, the targets come alone, and inputs are made of them."""
    scales = sorted({reading.scale for reading in readings if reading.scale})
    fitting = [reading for reading in readings if reading.scale == scale]
    fitting = fitting or [reading for reading in readings if reading.scale is None]
    if scale is None and len(scales) < 2:
        return _plainest(readings)
    if fitting:
        return _plainest(fitting)
    if by_hand or (scale is None and purpose == "test"):
        offered = _some(f"×{each}" for each in scales)
        raise ValueError(f"{readings[0].name} has inputs at {offered}: choose one with --scale")
    return min(readings, key=lambda reading: reading.oddness)._replace(inputs=None)


def _by_hand(targets: Side, inputs: Side) -> list[Reading]:
    """Either folder may lie inside the other."""

    def without(side: Side, other: Side) -> Side:
        outer, inner = side.folder.resolve(), other.folder.resolve()
        if not inner.is_relative_to(outer):
            return side
        folder = side.folder / inner.relative_to(outer)
        if files := [path for path in side.files if not path.is_relative_to(folder)]:
            return Side(side.folder, files)
        raise ValueError(f"{side.folder} has no images but those of {other.folder}")

    if targets.folder.samefile(inputs.folder):
        readings = list(layouts.find_readings(targets))
        return readings or [Reading(targets.folder, targets, inputs)]
    sides = without(targets, inputs), without(inputs, targets)
    return list(layouts.readings_of(targets.folder, *sides))


def find_pairs(
    data: PathLike,
    inputs: PathLike | None = None,
    scale: float | None = None,
    purpose: Purpose = "train",
) -> list[Pair]:
    """Reads a data set as it is downloaded, in the order of its targets' paths."""
    side = _listed(data := Path(data))
    readings = _by_hand(side, _listed(Path(inputs))) if inputs else layouts.find_readings(side)
    if not readings:
        _check_plain(side := _own_split(side, purpose))
        return [Pair(path) for path in side.files]
    homes = {reading.targets.folder.parent for reading in readings}
    homes |= {reading.targets.folder for reading in readings}
    if not inputs and any(homes.isdisjoint(path.parents) for path in side.files):
        names = _some(reading.name for reading in readings)
        raise ValueError(f"{data} holds other images, and pairs further down: name {names}")
    scenes = defaultdict(list)
    for reading in readings if inputs else _one_set(readings, data, purpose):
        scenes[reading.name].append(reading)
    pairs: list[Pair] = []
    for options in scenes.values():
        chosen = _choose(options, scale, purpose, by_hand=bool(inputs))
        pairs += (
            match(chosen.targets, chosen.inputs)
            if chosen.inputs
            else map(Pair, chosen.targets.files)
        )
    return sorted(pairs)


def common_folder(files: Iterable[Path]) -> Path:
    return Path(os.path.commonpath([path.parent for path in files]))


def describe(pairs: Sequence[Pair], degradation: Degradation) -> str:
    """What was paired with what."""
    count, (target, source) = len(pairs), pairs[0]
    folder, plural = common_folder(pair.target for pair in pairs), "s" * (count > 1)
    done = f"; degraded by {degradation}" if degradation else ""
    if source is None:
        return f"{count} image{plural} in {folder}, from which the inputs are made{done}"
    return f"{count} pair{plural} with targets in {folder}, such as {source} to {target}{done}"
