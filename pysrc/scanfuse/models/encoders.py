"""MambaSR's convolutional encoders, which keep the image's size."""

import torch
from torch import Tensor, nn

from scanfuse.nn.parts import same_conv
from scanfuse.nn.shortcut import Shortcut
from scanfuse.ops.conv.conv3x3 import conv3x3
from scanfuse.ops.conv.pointwise import pointwise


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(same_conv(width, width), nn.ReLU(), same_conv(width, width))
        self._shortcut = Shortcut(self, "body")

    def forward(self, x: Tensor) -> Tensor:
        if weights := self._shortcut.weights(self):
            return conv3x3(conv3x3(x, *weights[0], relu=True), *weights[1], residual=x)
        return x + self.body(x)


class EDSR(nn.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.head = nn.Sequential(same_conv(3, width))
        stack = [ResidualBlock(width) for _ in range(blocks)]
        self.body = nn.Sequential(*stack, same_conv(width, width))
        self._shortcut = Shortcut(self, "head", f"body.{blocks}", shallow=["body"])

    def forward(self, image: Tensor) -> Tensor:
        if weights := self._shortcut.weights(self):
            x = first = conv3x3(image, *weights[0])
            for block in list(self.body)[:-1]:
                x = block(x)
            return conv3x3(x, *weights[1], residual=first)
        first = self.head(image)
        return first + self.body(first)


class DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.conv = nn.Sequential(same_conv(inputs, growth), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.conv(x)], 1)


class DenseBlock(nn.Module):
    def __init__(self, width: int, layers: int = 8) -> None:
        super().__init__()
        self.convs = nn.Sequential(*(DenseLayer(width * (i + 1), width) for i in range(layers)))
        self.LFF = nn.Conv2d(width * (layers + 1), width, 1)
        self._shortcut = Shortcut(self, "convs", "LFF")

    def forward(self, x: Tensor) -> Tensor:
        if not (weights := self._shortcut.weights(self)):
            return x + self.LFF(self.convs(x))
        # A convolution over joined maps is the sum of one over each, so they are never joined.
        maps, width, (*convs, (fusion, fusion_bias)) = [x], x.shape[1], weights
        for conv, bias in convs:
            (*earlier, newest), total = conv.split(width, 1), None
            for source, weight in zip(maps, earlier, strict=False):
                total = conv3x3(source, weight, residual=total)
            maps.append(conv3x3(maps[-1], newest, bias, residual=total, relu=True))
        for i, weight in enumerate(fusion.split(width, 1)):
            x = pointwise(maps[i], weight, fusion_bias if i == 0 else None, residual=x)
        return x


class RDN(nn.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.SFENet1 = same_conv(3, width)
        self.SFENet2 = same_conv(width, width)
        self.RDBs = nn.ModuleList(DenseBlock(width) for _ in range(blocks))
        self.GFF = nn.Sequential(nn.Conv2d(blocks * width, width, 1), same_conv(width, width))
        self._shortcut = Shortcut(self, "SFENet1", "SFENet2", "GFF")

    def forward(self, image: Tensor) -> Tensor:
        if weights := self._shortcut.weights(self):
            first, (fusion, bias), total = conv3x3(image, *weights[0]), weights[2], None
            x = conv3x3(first, *weights[1])
            for block, weight in zip(self.RDBs, fusion.split(x.shape[1], 1), strict=True):
                x = block(x)
                total = pointwise(x, weight, bias if total is None else None, residual=total)
            return conv3x3(total, *weights[3], residual=first)  # type: ignore[arg-type]
        first = self.SFENet1(image)
        maps = [self.SFENet2(first)]
        for block in self.RDBs:
            maps.append(block(maps[-1]))
        return first + self.GFF(torch.cat(maps[1:], 1))


ENCODERS = {"edsr": EDSR, "rdn": RDN}
