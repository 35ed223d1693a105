"""Which file is written from which, so that no result takes the place of an unread input."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from scanfuse.data import images
from scanfuse.data.files import PathLike


@dataclass
class Job:
    source: Path  # past any link that another job replaces
    target: Path
    names: list[tuple[Path, Path]] = field(default_factory=list)  # several, if links lead to it
    obstacle: str | None = None


def _names(source: Path, destination: PathLike) -> list[tuple[Path, Path]]:
    target = Path(destination)
    if not source.is_dir():
        source.stat()
        into = target.is_dir() or str(destination).endswith("/")
        into |= not target.suffix and not target.exists()
        return [(source, target / source.name if into else target)]
    if target.exists() and not target.is_dir():
        raise NotADirectoryError(f"{target} is a file, and the images of a folder need a folder")
    names, results = images.find_images(source), _real(target)
    if not _real(source).is_relative_to(results):  # earlier results are not inputs
        inside = {name for name in names if _entry(source / name).is_relative_to(results)}
        if len(inside) == len(names):
            raise ValueError(f"all the images of {source} are in {target}, where the results go")
        names = [name for name in names if name not in inside]
    return [(source / name, target / name) for name in names]


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # which, unlike `resolve` in 3.12, bears a loop


def _entry(path: Path) -> Path:
    """What writing to `path` replaces: a link itself, and not what it leads to."""
    return _real(path.parent) / path.name


def plan(source: Path, destination: PathLike) -> list[Job]:
    """A link to a file that is replaced by its own result stays a link, and shares that job."""
    names = _names(source, destination)
    replaced = {_entry(target) for _, target in names}
    in_place = {_real(path): target for path, target in names if _entry(target) == _real(path)}
    jobs: dict[tuple[Path, Path], Job] = {}
    for path, target in names:
        real = _real(path)
        written = in_place[real] if real in in_place and _real(target) == real else target
        shown = real if path.is_symlink() and replaced & _links_from(path) else path
        job = jobs.setdefault((real, _entry(written)), Job(shown, written))
        job.names.append((path, target))
    readers, writers = defaultdict(list), defaultdict(list)
    for (real, place), job in jobs.items():
        readers[real].append(job)
        writers[place].append(job)
    for (_, place), job in jobs.items():
        if others := [other for other in readers[place] if other is not job]:
            job.obstacle = (
                f"{job.target} is not written, as it is the input {others[0].names[0][0]}"
            )
        elif (first := writers[place][0]) is not job:
            job.obstacle = f"{job.target} is not written, as it is also {first.target}"
    return list(jobs.values())


def _links_from(path: Path) -> set[Path]:
    """Where a link leads, step by step."""
    steps: set[Path] = set()
    while path.is_symlink() and (path := _entry(path.parent / path.readlink())) not in steps:
        steps.add(path)
    return steps
