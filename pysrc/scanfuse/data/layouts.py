"""Knows data sets' targets from their inputs, by the names of their folders and files."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# The words for (targets, inputs), in any case. Of those that a folder has, the first counts.
LAYOUTS = (
    ("hr", "lr"),
    ("gt", "input"),
    ("target", "input"),
    ("gt", "lq"),
    ("high", "low"),
    (r"gtmod\d+|gt|hr|original", "lr(?:bic)?"),
    ("normal", "low"),
    ("sharp", "blur"),
    (
        "gt|hr|hq|targets?|norain|sharp|clean|clear|ground_?truth",
        "lr|lq|inputs?|low|rainy?|blur(?:ry)?|noisy|hazy",
    ),
)
_ROLES = "|".join(words for layout in LAYOUTS for words in layout)
_ROLE_MARK = re.compile(rf"^({_ROLES})[_-]?(?=\d)|[_-]({_ROLES}|lr\d)$", re.IGNORECASE)
_SCALE_MARK = re.compile(r"[_-]?x(\d+)[mdw]?$", re.IGNORECASE)  # DIV2K: mild, difficult, wild
_SCALE_FOLDER = re.compile(r"(?:^|[_-]|lr|bic)(?:x|srf_)(\d+)(?:_sub)?$", re.IGNORECASE)
# Where both sides lie in one folder: SelfExSR's, RealSR's, NTIRE's and Rain100's.
_SIDE_BY_SIDE = (
    (r".+[_-](hr|gt)", r".+[_-](lr\d?|lq|hazy|noisy)"),
    (r"norain-\d+", r"rain-\d+|norain-\d+x2"),
)


class Side(NamedTuple):
    folder: Path
    files: list[Path]


class Reading(NamedTuple):
    """One way to pair the files of a set."""

    name: Path  # the set's, which is the same at each scale
    targets: Side
    inputs: Side | None
    scale: int | None = None
    oddness: tuple[int, ...] = ()  # the least is taken: HR before HR_sub, bicubic before unknown


def without_role(stem: str) -> str:
    return _ROLE_MARK.sub("", stem)


def without_scale(stem: str) -> str:
    return _SCALE_MARK.sub("", stem)


def folder_scale(name: str) -> int | None:
    match = _SCALE_FOLDER.search(name)
    return int(match[1]) if match else None


def unscaled(path: Path) -> Path:
    return Path(*(part for part in path.parts if not folder_scale(part)))


def named_for(words: str, name: str) -> re.Match[str] | None:
    """Its groups are what comes before and after the word, as in DIV2K_train_LR_bicubic."""
    return re.fullmatch(rf"(.*[ _-]|)(?:{words})([ _-].*|x?\d*)", name, re.IGNORECASE)


def _subfolders(side: Side) -> dict[str, Side]:
    inside, depth = defaultdict(list), len(side.folder.parts)
    for path in side.files:
        if len(path.parts) > depth + 1:
            inside[path.parts[depth]].append(path)
    return {name: Side(side.folder / name, files) for name, files in inside.items()}


def _by_scale(inputs: Side, targets: Side) -> dict[tuple[Path, int | None], list[Path]]:
    """Divides the inputs by the scale in a folder's name, or else in their own."""
    stems, groups = {without_role(path.stem) for path in targets.files}, defaultdict(list)
    for path in inputs.files:
        folders = [path.parents[i] for i in range(len(path.parts) - len(inputs.folder.parts))]
        folder = next((f for f in folders if folder_scale(f.name)), inputs.folder)
        stem = without_role(path.stem)
        mark = _SCALE_MARK.search(stem) if stem not in stems else None
        marked = int(mark[1]) if mark and without_scale(stem) in stems else None
        groups[folder, folder_scale(folder.name) or marked].append(path)
    together = {folder for folder, _ in groups} == {inputs.folder}
    if together and len(groups) > 1 and len(inputs.files) <= len(targets.files):
        return {(inputs.folder, None): inputs.files}  # one input each, at a scale of its own
    return groups


def readings_of(name: Path, targets: Side, inputs: Side, *oddness: int) -> Iterator[Reading]:
    """One for each scale of the inputs."""
    for (folder, scale), files in _by_scale(inputs, targets).items():
        below = folder.relative_to(inputs.folder)
        mirrored = _subfolders(targets).get(below.parts[0]) if below.parts else None
        own = targets
        if mirrored:  # the targets have the same subfolders
            kept = [p for p in mirrored.files if p.is_relative_to(targets.folder / below)]
            own = Side(targets.folder / below, kept) if kept else mirrored
        place = name / unscaled(below) if mirrored else name
        scale = scale or folder_scale(targets.folder.name) or folder_scale(name.name)
        place = place.parent if folder_scale(place.name) else place
        yield Reading(place, own, Side(folder, files), scale, (*oddness, "_sub" in folder.name))


def _in_sibling_folders(folder: Path, inside: dict[str, Side]) -> Iterator[Reading]:
    for target_words, input_words in LAYOUTS:
        targets = [m for name in inside if (m := named_for(target_words, name))]
        inputs = [m for name in inside if (m := named_for(input_words, name))]
        couples = [(t, i) for t in targets for i in inputs if t[1].lower() == i[1].lower()]
        for target, source in couples:
            name = folder / target[1].strip(" _-")
            usual = source[2] == target[2] or re.fullmatch(r"(?i)_?(bic\w*|x\d+)", source[2])
            oddness = bool(target[2]), target[0].lower() == "original", not usual
            for reading in readings_of(name, inside[target[0]], inside[source[0]], *oddness):
                step = re.fullmatch(r"(?i)gtmod(\d+)", target[0])
                if not (step and reading.scale and int(step[1]) % reading.scale):
                    cut = int(step[1]) if step else 0  # GTmod2 before GTmod4 at ×2
                    yield reading._replace(oddness=(*reading.oddness, cut))
        if couples:
            paired = {target[1] for target, _ in couples}
            for target in targets:  # such as DIV2K_valid_HR, without its inputs
                if target[1] and target[1] not in paired:
                    yield Reading(folder / target[1].strip(" _-"), inside[target[0]], None)
            return


def _side_by_side(side: Side) -> Iterator[Reading]:
    """Other files there must go with a target, as a rain mask or another method's result does."""
    near = [p for p in side.files if side.folder in p.parents[:2]]
    for target_name, input_name in _SIDE_BY_SIDE:
        own = (path for path in near if path.parent == side.folder)
        targets = [path for path in own if re.fullmatch(target_name, path.stem, re.IGNORECASE)]
        inputs = [path for path in near if re.fullmatch(input_name, path.stem, re.IGNORECASE)]
        if targets and len(folders := {path.parent for path in inputs}) == 1:
            numbers = {digits(path) for path in targets}
            if all(digits(path) in numbers for path in set(side.files) - {*targets, *inputs}):
                sides = Side(side.folder, targets), Side(folders.pop(), inputs)
                yield from readings_of(side.folder, *sides)
                return


def digits(path: Path) -> str:
    """What a file's name has in common with its partners', however they are marked."""
    stem = without_scale(without_role(path.stem))
    return " ".join(re.findall(r"\d+", stem)) or stem


def find_readings(side: Side) -> Sequence[Reading]:
    """Of each set in a folder, at any depth."""
    inside = _subfolders(side)
    return (
        list(_in_sibling_folders(side.folder, inside))
        or list(_side_by_side(side))
        or [reading for part in inside.values() for reading in find_readings(part)]
    )
