"""What must be the same for a run to go on from a folder's state."""

import dataclasses
import json
import weakref
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from scanfuse import checkpoints
from scanfuse.data.degradations import Degradation
from scanfuse.data.pairs import common_folder
from scanfuse.models import Model, name_of
from scanfuse.runtime import processes
from scanfuse.training.samples import Samples

_NAMES_1 = "the checksum of the files' names"
_SUFFIXES_1 = (".png", ".jpg", ".jpeg", ".bmp", ".tif", ".tiff", ".webp", ".tga", ".ppm", ".pgm")

# A model is trained in place, so the same call, made again after Ctrl-C, brings other weights.
_brought: weakref.WeakKeyDictionary[Model, set[int]] = weakref.WeakKeyDictionary()


def _checksum(state: Mapping[str, Tensor]) -> int:
    total = 0
    for name in sorted(state):
        total = zlib.crc32(state[name].cpu().reshape(-1).view(torch.uint8).numpy(), total)
    return total


def _other_pictures(before: dict[str, list[int]], now: dict[str, list[int]]) -> Iterator[str]:
    both = [name for name in before if name in now]
    kinds = {
        "is gone": [name for name in before if name not in now],
        "is new": [name for name in now if name not in before],
        "is another picture": [name for name in both if before[name][0] != now[name][0]],
        "has another input": [name for name in both if before[name][1:] != now[name][1:]],
    }
    for what, names in kinds.items():
        if names:
            yield f"{names[0]} {what}" + (f" (and {len(names) - 1} more)" if names[1:] else "")


class Identity:
    """Pictures and weights count by their contents, so either may be moved."""

    def __init__(self, model: Model, fine_tuned: bool, samples: Samples, data: Path) -> None:
        self.data, self.targets = data, [pair.target for pair in samples.pairs]
        settings = {"model": name_of(model), **model.config, **dataclasses.asdict(samples.recipe)}
        settings["the number of processes"] = processes.count()
        weights, folder = _checksum(model.state_dict()), common_folder(self.targets)
        self.brought = _brought.setdefault(model, set())
        self.brought.add(weights)
        self.record: dict[str, Any] = {
            "settings": json.loads(json.dumps(settings, default=checkpoints.plain)),
            "weights": weights if fine_tuned else None,
            "pictures": {
                str(pair.target.relative_to(folder)): [samples.checksums[p] for p in pair if p]
                for pair in samples.pairs
            },
        }

    def _names_1(self, plot: Path) -> Iterator[int]:
        """Of the targets, and of what format 1 would have listed: fewer kinds of file, no linked
        folders, and other runs' plots."""
        listings = [self.targets]
        for folder in {self.data, common_folder(self.targets)}:
            found = (p for p in folder.rglob("*") if p.suffix.lower() in _SUFFIXES_1)
            shown = (p for p in found if "/." not in f"/{p.relative_to(folder)}")
            listings.append(sorted(p for p in shown if p.resolve() != plot.resolve()))
        for paths in listings:
            yield zlib.crc32(b"/".join(bytes(path.relative_to(self.data)) for path in paths))

    def from_format_1(self, stored: dict[str, Any], plot: Path) -> dict[str, Any]:
        """That format knew the settings and the targets' names. The rest is taken as it is now."""
        settings: dict[str, Any] = {**dataclasses.asdict(Degradation()), "scale": None, **stored}
        if settings[_NAMES_1] in self._names_1(plot):
            del settings[_NAMES_1]
        return self.record | {"settings": self.record["settings"] | settings}

    def go_on_from(self, stored: dict[str, Any]) -> list[str]:
        """Returns what differs."""
        now, first = self.record["settings"], stored["weights"]
        changed = [
            "the files have other names"
            if name == _NAMES_1
            else f"{name} was {before}, and is {now.get(name)}"
            for name, before in stored["settings"].items()
            if before != now.get(name)
        ]
        if self.record["weights"] != first and first not in self.brought:
            changed.append(f"it began from {'new' if first is None else 'other'} weights")
        self.record["weights"] = first
        return [*changed, *_other_pictures(stored["pictures"], self.record["pictures"])]
