"""The gated feed-forward network of C²SSM."""

import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.dispatch.checks import as_affine, check_map, check_positive
from scanfuse.nn.shortcut import Shortcut
from scanfuse.ops.conv.depthwise import gated_ffn
from scanfuse.ops.norm.channel import channel_norm
from scanfuse.reference.norm import RMS_EPS


class GatedFFN(nn.Module):
    """Maps (batch, dim, H, W) to the same. `norm` and `residual` are those of `gated_ffn`."""

    def __init__(self, dim: int, expansion: float = 2.66) -> None:
        super().__init__()
        self.dim, hidden = dim, int(dim * expansion)
        check_positive("dim · expansion", hidden)
        self.project_in = nn.Conv2d(dim, 2 * hidden, 1, bias=False)
        self.dwconv = nn.Conv2d(2 * hidden, 2 * hidden, 3, padding=1, groups=2 * hidden, bias=False)
        self.project_out = nn.Conv2d(hidden, dim, 1, bias=False)
        self._shortcut = Shortcut(self, "project_in", "dwconv", "project_out")

    def forward(
        self, x: Tensor, *, norm: tuple[Tensor, Tensor] | None = None, residual: bool = False
    ) -> Tensor:
        if weights := self._shortcut.weights(self):
            check_map("x", x, self.dim)
            return gated_ffn(x, *[weight for weight, _ in weights], norm=norm, residual=residual)
        y = x
        if norm is not None:
            y = channel_norm(x, *as_affine("norm", norm), centred=False, eps=RMS_EPS)
        gate, value = self.dwconv(self.project_in(y)).chunk(2, 1)
        y = self.project_out(F.gelu(gate) * value)
        return x + y if residual else y
