"""The gated feed-forward network of C²SSM."""

from torch import Tensor, nn

from scanfuse.dispatch.checks import check_map, check_positive
from scanfuse.ops.conv.depthwise import gated_ffn


class GatedFFN(nn.Module):
    """Maps (batch, dim, H, W) to the same. `norm` and `residual` are those of `gated_ffn`."""

    def __init__(self, dim: int, expansion: float = 2.66) -> None:
        super().__init__()
        hidden = int(dim * expansion)
        check_positive("dim · expansion", hidden)
        self.project_in = nn.Conv2d(dim, 2 * hidden, 1, bias=False)
        self.dwconv = nn.Conv2d(2 * hidden, 2 * hidden, 3, padding=1, groups=2 * hidden, bias=False)
        self.project_out = nn.Conv2d(hidden, dim, 1, bias=False)

    def forward(
        self, x: Tensor, *, norm: tuple[Tensor, Tensor] | None = None, residual: bool = False
    ) -> Tensor:
        check_map("x", x, self.project_in.in_channels)
        weights = self.project_in.weight, self.dwconv.weight, self.project_out.weight
        return gated_ffn(x, *weights, norm=norm, residual=residual)
