"""Training samples. Sample i depends only on the seed and on i, whichever process makes it."""

import math
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from scanfuse.data import images
from scanfuse.data.matching import Pair, refuse
from scanfuse.data.pixels import as_rgb
from scanfuse.runtime import memory, processes
from scanfuse.runtime.progress import track
from scanfuse.training.recipes import Recipe

Sample = dict[str, Tensor]  # the model's arguments, and "target"


class Samples(torch.utils.data.Dataset[Sample]):
    """Reads every file once, to name those that cannot be used. Decoded images stay in memory up
    to a quarter of what is free."""

    def __init__(self, pairs: Sequence[Pair], recipe: Recipe, enlarging: bool) -> None:
        self.pairs, self.recipe, self.enlarging = pairs, recipe, enlarging
        self._degrade = recipe.degradation()
        if not (enlarging or pairs[0].input or self._degrade):
            raise ValueError(
                "C²SSM trains on pairs: give --inputs, or folders named gt and input, or have the"
                " inputs made with --jpeg, --noise or --blur"
            )
        self.checksums: dict[Path, int] = {}
        self._kept: dict[Path, np.ndarray] = {}
        self._room = memory.free(torch.device("cpu")) // 4 // processes.count()
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            problems = track(pool.map(self._problem, pairs), "reading", len(pairs))
            refuse([problem for problem in problems if problem], "training")

    @property
    def in_memory(self) -> bool:
        return self._room >= 0

    def batches(self, first_step: int, workers: int, pinned: bool) -> Iterator[Sample]:
        """This process's, from that step on."""
        recipe, ranks = self.recipe, processes.count()
        passes = range(first_step * recipe.accumulate, recipe.steps * recipe.accumulate)
        starts = ((number * ranks + processes.rank()) * recipe.batch for number in passes)
        indices = (list(range(start, start + recipe.batch)) for start in starts)
        loader = torch.utils.data.DataLoader(
            self, batch_sampler=indices, num_workers=workers, pin_memory=pinned
        )
        return iter(loader)

    def _pixels(self, path: Path) -> np.ndarray:
        return self._kept[path] if path in self._kept else images.read_image(path).samples

    def _keep(self, path: Path) -> tuple[int, int]:
        picture = images.read_image(path)
        self.checksums[path] = zlib.crc32(path.read_bytes())
        self._room -= picture.samples.nbytes
        if self.in_memory:
            self._kept[path] = picture.samples
        return picture.size

    def _problem(self, pair: Pair) -> str | None:
        try:
            full = self._keep(pair.target)
            small = self._keep(pair.input) if pair.input else full
        except (ValueError, OSError) as error:
            return str(error)
        scale = max(1, full[1] // small[1]) if self.enlarging else 1
        fixed = self.recipe.scale if self.enlarging else None
        if (full[0] // scale, full[1] // scale) != small or (
            pair.input and fixed not in (None, scale)
        ):
            sizes = f"{small[1]}x{small[0]} and {full[1]}x{full[0]}"
            apart = f"×{fixed:g} apart" if fixed else "a whole scale apart"
            wanted = apart if self.enlarging else "the same size"
            return f"{pair.input} and {pair.target} are {sizes}, and must be {wanted}"
        crop = math.floor(self.recipe.crop * (1 if pair.input else fixed or 1) + 0.5)
        if min(small) < crop:
            name = pair.input or pair.target
            return f"{name} is {small[1]}x{small[0]}, less than the crop of {crop}"
        return None

    def _crops(self, pair: Pair, draw: np.random.Generator) -> tuple[Tensor, Tensor]:
        crop, target = self.recipe.crop, self._pixels(pair.target)

        def cut(pixels: np.ndarray, corner: Sequence[int], side: int) -> Tensor:
            return as_rgb(pixels[corner[0] : corner[0] + side, corner[1] : corner[1] + side])

        if pair.input is None and self.enlarging:
            largest = min(self.recipe.max_scale, min(target.shape[:2]) / crop)
            side = math.floor(crop * (self.recipe.scale or draw.uniform(1, largest)) + 0.5)
            wanted = cut(target, [draw.integers(n - side + 1) for n in target.shape[:2]], side)
            levels = np.iinfo(target.dtype).max  # rounded, as a file's pixels are
            small = images.bicubic(wanted, (crop, crop)).clamp_(0, 1)
            return small.mul_(levels).round_() / levels, wanted
        source = self._pixels(pair.input) if pair.input else target
        scale = target.shape[1] // source.shape[1]
        corner = [int(draw.integers(n - crop + 1)) for n in source.shape[:2]]
        return cut(source, corner, crop), cut(target, [scale * i for i in corner], scale * crop)

    def __getitem__(self, index: int) -> Sample:
        epoch, place = divmod(index, len(self.pairs))
        order = np.random.default_rng([self.recipe.seed, 0, epoch]).permutation(len(self.pairs))
        draw = np.random.default_rng([self.recipe.seed, 1, index])
        source, wanted = self._crops(self.pairs[int(order[place])], draw)
        crops = self._degrade(source, draw, cropped=True), wanted
        flipped = [axis for axis in (1, 2) if draw.random() < 0.5]
        image, target = (crop[0].flip(flipped) for crop in crops)
        if not self.enlarging:
            return {"image": image, "target": target}
        if draw.random() < 0.5:
            image, target = image.mT, target.mT
        side, count = target.shape[1], self.recipe.queries or self.recipe.crop**2
        chosen = torch.from_numpy(np.resize(draw.permutation(side * side), count))
        return {
            "image": image,
            "size": torch.tensor([side, side]),
            "queries": torch.stack([chosen // side, chosen % side], 1),
            "target": target.flatten(1)[:, chosen],
        }
