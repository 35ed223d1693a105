"""The ways through a sequence that the forks of Mamba take."""

from typing import NamedTuple

import torch
from torch import Tensor


class Path(NamedTuple):
    """Cuts a sequence into equal slices, and visits the first item of each, then the second..."""

    reverse: bool = False
    slices: int = 1

    def check(self, length: int) -> None:
        if self.slices < 1 or length % self.slices:
            raise ValueError(f"the number of slices must divide L = {length}, got {self.slices}")

    def order(self, like: Tensor) -> Tensor | None:
        """The position along the last axis at each step; None if that is the step itself."""
        if not self.reverse and self.slices == 1:
            return None
        length = like.shape[-1]
        ends = (length - 1, -1, -1) if self.reverse else (0, length, 1)
        return torch.arange(*ends, device=like.device).view(self.slices, -1).T.flatten()

    def along(self, x: Tensor) -> Tensor:
        """x with its last axis in the order of the steps."""
        x = x.flip(-1) if self.reverse else x
        return x if self.slices == 1 else x.unflatten(-1, (self.slices, -1)).mT.flatten(-2)

    def back(self, x: Tensor) -> Tensor:
        x = x if self.slices == 1 else x.unflatten(-1, (-1, self.slices)).mT.flatten(-2)
        return x.flip(-1) if self.reverse else x


FORWARDS, BACKWARDS = Path(), Path(reverse=True)
