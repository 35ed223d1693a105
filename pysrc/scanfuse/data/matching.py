"""Gives each target its input, by name."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from scanfuse.data.layouts import Side, without_role, without_scale


class Pair(NamedTuple):
    target: Path
    input: Path | None = None


def refuse(problems: Sequence[str], what: str) -> None:
    if problems:
        raise ValueError("\n  ".join([f"these files cannot be used for {what}:", *problems]))


Key = Callable[[Path], str]


def _bare(path: Path) -> str:
    return without_role(without_scale(without_role(path.stem)))


# What is compared of a target's name and of an input's, strictest first.
_KEYS: Sequence[tuple[Key, Key]] = (
    (lambda target: target.name, lambda source: source.name),
    (lambda target: target.stem, lambda source: source.stem),
    (lambda target: without_role(target.stem), lambda source: without_role(source.stem)),
    (lambda target: without_role(target.stem), _bare),
    (_bare, _bare),
)


def _index(folder: Path, files: Iterable[Path], key: Key) -> dict[Path, list[Path]]:
    named = defaultdict(list)
    for path in files:
        named[path.parent.relative_to(folder) / key(path)].append(path)
    return named


def match(targets: Side, inputs: Side) -> list[Pair]:
    partners: dict[Path, Path] = {}
    clashes: dict[Path, list[Path]] = {}
    for target_key, input_key in _KEYS:
        # All targets stay in the index: tile_0x1 must not pass for a lost tile_0x0.
        wanted = _index(targets.folder, targets.files, target_key)
        taken = set(partners.values())
        offered = _index(inputs.folder, (p for p in inputs.files if p not in taken), input_key)
        for name in wanted.keys() & offered.keys():
            own, others = wanted[name], offered[name]
            if len(own) == len(others) == 1:
                partners.setdefault(own[0], others[0])
            elif target_key is not _bare:
                clashes |= dict.fromkeys(own + others, max(own, others, key=len))
    paired = {*partners, *partners.values()}
    problems = [
        f"{' and '.join(map(str, clashes[path]))} would have the same partner"
        if path in clashes
        else f"{path} has no partner in {other.folder}"
        for own, other in ((targets, inputs), (inputs, targets))
        for path in own.files
        if path not in paired
    ]
    refuse(list(dict.fromkeys(problems)), "pairs (to name other folders, see --inputs)")
    return [Pair(path, partners[path]) for path in targets.files]
