"""MambaSR, which enlarges images at any scale."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.dispatch.checks import (
    check,
    check_choice,
    check_map,
    check_pair,
    check_positive,
    has_values,
)
from scanfuse.dispatch.recycling import recycling
from scanfuse.models.encoders import ENCODERS
from scanfuse.nn import SS2D, FFTConv
from scanfuse.nn.parts import Conv3x3, affine, group
from scanfuse.ops.head.folding import MEMORY_BUDGET, head, head_at
from scanfuse.ops.norm.channel import channel_norm
from scanfuse.reference.head import Attention, Head

# In the published checkpoints, but never used by the published code.
UNUSED = ("conv2.", "encoder.sub_mean.", "encoder.add_mean.")
_INTEGERS = (torch.int64, torch.int32)


def output_size(sides: Any, scale: Any = None, size: Any = None) -> tuple[int, int]:
    """(H, W): `size` itself, or each side as ⌊side · scale + ½⌋."""
    if (scale is None) == (size is None):
        raise ValueError("give either scale or size")
    if size is None:
        scales = scale if isinstance(scale, tuple | list) else (scale, scale)
        if len(scales) != 2 or not all(isinstance(s, int | float) for s in scales):
            raise TypeError(f"scale must be a number or a pair of them, got {scale!r}")
        if not all(0 < s < math.inf for s in scales):
            raise ValueError(f"scale must be positive and finite, got {scale}")
        size = [math.floor(sides[i] * scales[i] + 0.5) for i in range(2)]
    check_pair("the output's sides", size)
    return size[0], size[1]


def _normalise(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    return channel_norm(x, *affine(norm), centred=True, eps=norm.eps)


class Block(nn.Module):
    def __init__(self, width: int, fft_conv: bool, d_state: int, expand: float) -> None:
        super().__init__()
        self.skip_scale = nn.Parameter(torch.ones(width))
        self.ln_1 = nn.LayerNorm(width)
        self.self_attention = SS2D(width, d_state, expand=expand)
        self.conv_blk = None
        if fft_conv:
            self.skip_scale2 = nn.Parameter(torch.ones(width))
            self.conv_blk = group(cab=nn.Sequential(FFTConv(width), nn.GELU(), FFTConv(width)))
            self.ln_2 = nn.LayerNorm(width)

    def forward(self, x: Tensor) -> Tensor:
        scanned = self.self_attention(_normalise(x, self.ln_1).movedim(1, -1)).movedim(-1, 1)
        x = torch.addcmul(scanned, x, self.skip_scale[:, None, None])
        del scanned
        if self.conv_blk is None:
            return x
        convolved = self.conv_blk.cab(_normalise(x, self.ln_2))
        return torch.addcmul(convolved, x, self.skip_scale2[:, None, None])


class Group(nn.Module):
    def __init__(self, width: int, blocks: int, *settings: Any) -> None:
        super().__init__()
        stack = nn.Sequential(*(Block(width, *settings) for _ in range(blocks)))
        self.residual_group = group(blocks=stack)
        self.conv = Conv3x3(width, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.conv(self.residual_group.blocks(x), residual=x)


class Galerkin(nn.Module):
    """The parameters of one attention layer of the head."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.qkv_proj = nn.Conv2d(width, 3 * width, 1)
        self.o_proj1 = nn.Conv2d(width, width, 1)
        self.o_proj2 = nn.Conv2d(width, width, 1)
        self.kln, self.vln = (nn.LayerNorm([heads, 1, width // heads]) for _ in range(2))

    def weights(self) -> Attention:
        parts = self.qkv_proj, self.o_proj1, self.o_proj2, self.kln, self.vln
        return Attention(*[affine(part) for part in parts])


class MambaSR(nn.Module):
    """Enlarges images (batch, 3, h, w). The defaults are the released model.

    Args:
        encoder: "edsr" or "rdn", of `encoder_blocks` blocks.
        fft_conv: whether each block has its two FFT conv layers.
        groups: groups of `blocks` scan blocks after the encoder. With none the model is SRNO.
        width: the features' channels.
        d_state, expand: see `scanfuse.nn.SS2D`.
        head_width, heads: of the two Galerkin attention layers.
        hidden_width: of the last hidden layer.

    Attributes:
        memory_budget: the bytes that a band of the head may take, where it runs in PyTorch. The
            result does not depend on it beyond rounding.
    """

    def __init__(
        self,
        encoder: str = "edsr",
        fft_conv: bool = True,
        *,
        groups: int = 2,
        blocks: int = 6,
        width: int = 64,
        encoder_blocks: int = 16,
        d_state: int = 16,
        expand: float = 2.0,
        head_width: int = 256,
        heads: int = 16,
        hidden_width: int = 256,
    ) -> None:
        self.config = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        check_choice("encoder", encoder, tuple(ENCODERS))
        for name in ("blocks", "width", "encoder_blocks", "head_width", "heads", "hidden_width"):
            check_positive(name, self.config[name])
        if groups < 0:
            raise ValueError(f"groups must be at least 0, got {groups}")
        if head_width % heads or head_width < 2 * heads:
            raise ValueError(f"heads must divide {head_width} into parts of 2 or more, got {heads}")
        self.memory_budget = MEMORY_BUDGET
        self.encoder = ENCODERS[encoder](width, encoder_blocks)
        settings = width, blocks, fft_conv, d_state, expand
        self.layers = nn.ModuleList(Group(*settings) for _ in range(groups))
        self.conv00 = nn.Conv2d(4 * (width + 2) + 2, head_width, 1)
        self.conv0 = Galerkin(head_width, heads)
        self.conv1 = Galerkin(head_width, heads)
        self.fc1 = nn.Conv2d(head_width, hidden_width, 1)
        self.fc2 = nn.Conv2d(hidden_width, 3, 1)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key in [key for key in state if key.removeprefix(prefix).startswith(UNUSED)]:
            del state[key]
        super()._load_from_state_dict(state, prefix, *rest)

    def features(self, image: Tensor) -> Tensor:
        with recycling():
            x = self.encoder(2 * image - 1)
            for layer in self.layers:
                x = layer(x)
        return x

    def head_weights(self) -> Head:
        layers = self.conv0.weights(), self.conv1.weights()
        return Head(affine(self.conv00), layers, affine(self.fc1), affine(self.fc2))

    def forward(
        self,
        image: Tensor,
        scale: float | tuple[float, float] | None = None,
        size: tuple[int, int] | Tensor | None = None,
        *,
        queries: Tensor | None = None,
    ) -> Tensor:
        """Returns (batch, 3, H, W), for a `scale` (one, or one per axis) or a `size` (H, W).

        With `queries`, integer (batch, Q, 2) rows and columns of the output, it returns only those
        pixels, as (batch, 3, Q), and attends only over them. That is how the model is trained.
        `size` may then be a (batch, 2) tensor.
        """
        check_map("image", image, 3)
        if queries is not None:
            return self._at(image, scale, size, queries)
        sides = output_size(image.shape[2:], scale, size)
        detail = head(self.features(image), sides, self.head_weights(), self.memory_budget)
        base = F.interpolate(image.to(detail.dtype), sides, mode="bilinear")
        return torch.add(base, detail, alpha=0.5).to(image.dtype)

    def _at(self, image: Tensor, scale: Any, size: Any, queries: Tensor) -> Tensor:
        batch = image.shape[0]
        check("queries", queries, (batch, "Q", 2), like=image, dtypes=_INTEGERS)
        if scale is not None or not isinstance(size, Tensor):
            size = torch.tensor(
                output_size(image.shape[2:], scale, size), device=image.device
            ).expand(batch, 2)
        check("size", size, (batch, 2), like=image, dtypes=_INTEGERS)
        if has_values(queries) and ((queries < 0) | (queries >= size[:, None])).any():
            raise ValueError("queries must be (row, column) pixels inside size, and some are not")
        detail = head_at(self.features(image), queries.long(), size.long(), self.head_weights())
        grid = ((2 * queries + 1).to(detail.dtype) / size[:, None] - 1).flip(-1)[:, None]
        base = F.grid_sample(
            image.to(detail.dtype), grid, padding_mode="border", align_corners=False
        )
        return torch.add(base[:, :, 0], detail, alpha=0.5).to(image.dtype)
