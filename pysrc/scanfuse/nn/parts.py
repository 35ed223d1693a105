"""Small pieces that the layers and the models share."""

from typing import Any

from torch import Tensor, nn

from scanfuse.ops.conv.conv3x3 import conv3x3


def group(**children: nn.Module) -> Any:
    """A module that only gives its children their published names."""
    return nn.ModuleDict(children)


def affine(module: Any) -> tuple[Tensor, Tensor]:
    return module.weight, module.bias


class Conv3x3(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        return conv3x3(x, self.weight, self.bias, residual=residual, relu=relu)
