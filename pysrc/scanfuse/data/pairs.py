"""Finds the target images of a data folder, each with its degraded input if there is one."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from scanfuse.data.files import PathLike
from scanfuse.data.images import find_images

# The names that data sets give to their folders of (targets, inputs), in any case.
LAYOUTS = (("hr", "lr"), ("gt", "input"), ("target", "input"), ("gt", "lq"), ("high", "low"))
_MARK = re.compile(r"([_-](hr|lr|gt|lq)|(?<=\d)x\d+)$", re.IGNORECASE)


class Pair(NamedTuple):
    target: Path
    input: Path | None = None


def refuse(problems: Sequence[str], what: str) -> None:
    if problems:
        raise ValueError("\n  ".join([f"these files cannot be used for {what}:", *problems]))


def _by_name(folder: Path) -> dict[Path, list[Path]]:
    named = defaultdict(list)
    for path in find_images(folder):
        named[path.parent / _MARK.sub("", path.stem)].append(folder / path)
    return named


def _subfolders(data: Path) -> tuple[Path, Path | None]:
    inside = {path.name.lower(): path for path in data.glob("*") if path.is_dir()}
    for targets, inputs in LAYOUTS:
        if targets in inside and inputs in inside:
            return inside[targets], inside[inputs]
    return data, None


def find_pairs(data: PathLike, inputs: PathLike | None = None) -> list[Pair]:
    """Pairs have the same name, but for the suffix and a last mark such as _HR, _LR or x2."""
    targets, sources = _subfolders(Path(data)) if inputs is None else (Path(data), Path(inputs))
    if sources is None:
        found = [targets / path for path in find_images(targets)]
        for folder in sorted({path.parent.parent for path in found if path.parent != targets}):
            if _subfolders(folder)[1]:
                raise ValueError(f"{targets} holds a set of pairs further down: name it, {folder}")
        return [Pair(path) for path in found]
    sides = _by_name(targets), _by_name(sources)
    problems = []
    for own, other, folder in ((*sides, sources), (*sides[::-1], targets)):
        for name, paths in own.items():
            if name not in other:
                problems.append(f"{paths[0]} has no partner in {folder}")
            elif len(paths) > 1:
                problems.append(f"{' and '.join(map(str, paths))} would have the same partner")
    refuse(problems, "pairs")
    return [Pair(paths[0], sides[1][name][0]) for name, paths in sides[0].items()]
