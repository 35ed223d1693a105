"""Small pieces that the layers and the models share."""

from collections import OrderedDict

from torch import nn


def chain(**children: nn.Module) -> nn.Sequential:
    """A Sequential whose children have their published names."""
    return nn.Sequential(OrderedDict(children))


def same_conv(inputs: int, outputs: int) -> nn.Conv2d:
    """A 3×3 convolution that keeps the size."""
    return nn.Conv2d(inputs, outputs, 3, padding=1)
