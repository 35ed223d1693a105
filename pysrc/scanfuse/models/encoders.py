"""MambaSR's convolutional encoders, which keep the image's size."""

from typing import Any

from torch import Tensor, nn

from scanfuse.nn.parts import Conv3x3, group
from scanfuse.ops.conv.conv3x3 import conv3x3
from scanfuse.ops.conv.pointwise import pointwise


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(Conv3x3(width, width), nn.ReLU(), Conv3x3(width, width))

    def forward(self, x: Tensor) -> Tensor:
        return self.body[2](self.body[0](x, relu=True), residual=x)


class EDSR(nn.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.head = nn.Sequential(Conv3x3(3, width))
        self.body = nn.ModuleList(
            [*(ResidualBlock(width) for _ in range(blocks)), Conv3x3(width, width)]
        )

    def forward(self, image: Tensor) -> Tensor:
        x = first = self.head(image)
        *blocks, last = self.body
        for block in blocks:
            x = block(x)
        return last(x, residual=first)


class DenseBlock(nn.Module):
    """A convolution over joined maps is the sum of one over each, so they are never joined."""

    def __init__(self, width: int, layers: int = 8) -> None:
        super().__init__()
        convs = (nn.Conv2d(width * (i + 1), width, 3, padding=1) for i in range(layers))
        self.convs: Any = nn.ModuleList(group(conv=nn.Sequential(conv)) for conv in convs)
        self.LFF = nn.Conv2d(width * (layers + 1), width, 1)

    def forward(self, x: Tensor) -> Tensor:
        maps, width = [x], x.shape[1]
        for layer in self.convs:
            conv, total = layer.conv[0], None
            *earlier, newest = conv.weight.split(width, 1)
            for source, weight in zip(maps, earlier, strict=False):
                total = conv3x3(source, weight, residual=total)
            maps.append(conv3x3(maps[-1], newest, conv.bias, residual=total, relu=True))
        for i, weight in enumerate(self.LFF.weight.split(width, 1)):
            x = pointwise(maps[i], weight, self.LFF.bias if i == 0 else None, residual=x)
        return x


class RDN(nn.Module):
    def __init__(self, width: int, blocks: int) -> None:
        super().__init__()
        self.SFENet1 = Conv3x3(3, width)
        self.SFENet2 = Conv3x3(width, width)
        self.RDBs = nn.ModuleList(DenseBlock(width) for _ in range(blocks))
        self.GFF: Any = nn.Sequential(nn.Conv2d(blocks * width, width, 1), Conv3x3(width, width))

    def forward(self, image: Tensor) -> Tensor:
        first = self.SFENet1(image)
        x, fusion, total = self.SFENet2(first), self.GFF[0], None
        for block, weight in zip(self.RDBs, fusion.weight.split(x.shape[1], 1), strict=True):
            x = block(x)
            total = pointwise(x, weight, fusion.bias if total is None else None, residual=total)
        return self.GFF[1](total, residual=first)


ENCODERS = {"edsr": EDSR, "rdn": RDN}
