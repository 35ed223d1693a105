"""MambaSR, which enlarges images at any scale."""

import math
from fractions import Fraction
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
from scanfuse.dispatch.precision import autocast_dtype, compute_dtype, in_full_precision
from scanfuse.dispatch.recycling import recycling
from scanfuse.dispatch.torch_private import assert_on_device
from scanfuse.models.encoders import ENCODERS
from scanfuse.nn import SS2D, FFTConv
from scanfuse.nn.norms import HeadNorm
from scanfuse.nn.parts import chain, same_conv
from scanfuse.nn.shortcut import Affine, Shortcut
from scanfuse.ops.conv.conv3x3 import conv3x3
from scanfuse.ops.head.folding import MEMORY_BUDGET, head, head_at
from scanfuse.ops.norm.channel import channel_norm
from scanfuse.reference.head import Attention, Head, magnify

# In the published checkpoints, but never used by the published code.
UNUSED = ("conv2.", "encoder.sub_mean.", "encoder.add_mean.")
_INTEGERS = (torch.int64, torch.int32)


def _scaled(side: Any, scale: float) -> Any:
    """A graph gets integers, as a file holds no float64 sizes. The margin gives the same result."""
    if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
        top, bottom = Fraction(scale).limit_denominator().as_integer_ratio()
        return (2 * side * top + bottom) // (2 * bottom)
    return torch.sym_int(side * scale + (0.5 + 1e-9))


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
        size = [_scaled(sides[i], scales[i]) for i in range(2)]
    check_pair("the output's sides", size)
    return size[0], size[1]


def _as_tensor(size: tuple[int, int], like: Tensor) -> Tensor:
    """(batch, 2), filled on the device: a copy from the host could not be in a CUDA graph."""
    return torch.stack([like.new_full(like.shape[:1], s, dtype=torch.int64) for s in size], 1)


def _check_inside(queries: Tensor, size: Tensor) -> None:
    inside = ((queries >= 0) & (queries < size[:, None])).all()
    message = "queries must be (row, column) pixels inside size, and some are not"
    if not queries.is_cpu:
        assert_on_device(inside, message)
    elif has_values(queries) and not inside:
        raise ValueError(message)


def _scaled_sum(x: Tensor, scale: Tensor, branch: Tensor) -> Tensor:
    """In x's dtype, where a float32 scale would otherwise widen the whole residual stream."""
    return torch.addcmul(branch, x, scale.to(x.dtype)[:, None, None])


class Block(nn.Module):
    """Maps (batch, width, H, W) to the same. Its norms and its scan see (batch, H, W, width)."""

    def __init__(self, width: int, fft_conv: bool, d_state: int, expand: float) -> None:
        super().__init__()
        self.skip_scale = nn.Parameter(torch.ones(width))
        self.ln_1 = nn.LayerNorm(width)
        self.self_attention = SS2D(width, d_state, expand=expand)
        self.conv_blk = None
        if fft_conv:
            self.skip_scale2 = nn.Parameter(torch.ones(width))
            self.conv_blk = chain(cab=nn.Sequential(FFTConv(width), nn.GELU(), FFTConv(width)))
            self.ln_2 = nn.LayerNorm(width)
        self._norms = {name: Shortcut(self, name) for name in ("ln_1", "ln_2")[: 1 + fft_conv]}

    def _normalise(self, name: str, x: Tensor) -> Tensor:
        norm = getattr(self, name)
        if name in self._norms and (weights := self._norms[name].weights(self)):
            return channel_norm(x, *weights[0], centred=True, eps=norm.eps)
        return norm(x.movedim(1, -1)).movedim(-1, 1)

    def forward(self, x: Tensor) -> Tensor:
        scanned = self.self_attention(self._normalise("ln_1", x).movedim(1, -1)).movedim(-1, 1)
        x = _scaled_sum(x, self.skip_scale, scanned)
        del scanned
        if self.conv_blk is None:
            return x
        return _scaled_sum(x, self.skip_scale2, self.conv_blk(self._normalise("ln_2", x)))


class Group(nn.Module):
    def __init__(self, width: int, blocks: int, *settings: Any) -> None:
        super().__init__()
        stack = nn.Sequential(*(Block(width, *settings) for _ in range(blocks)))
        self.residual_group = chain(blocks=stack)
        self.conv = same_conv(width, width)
        self._shortcut = Shortcut(self, "conv")

    def forward(self, x: Tensor) -> Tensor:
        y, weights = self.residual_group(x), self._shortcut.weights(self)
        return conv3x3(y, *weights[0], residual=x) if weights else x + self.conv(y)


class Galerkin(nn.Module):
    """One attention layer of the head, over all the pixels of (batch, width, H, W)."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv_proj = nn.Conv2d(width, 3 * width, 1)
        self.o_proj1 = nn.Conv2d(width, width, 1)
        self.o_proj2 = nn.Conv2d(width, width, 1)
        self.kln, self.vln = (HeadNorm(heads, width // heads) for _ in range(2))
        self.act = nn.GELU()

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(x).flatten(2).unflatten(1, (self.heads, -1)).mT.chunk(3, -1)
        kernel = in_full_precision(_mean_product, self.kln(k), self.vln(v))
        attended = (q @ kernel.to(q.dtype)).mT.reshape(x.shape)
        return x + self.o_proj2(self.act(self.o_proj1(x + attended)))


def _mean_product(k: Tensor, v: Tensor) -> Tensor:
    return k.mT @ v / k.shape[2]


def _as_head(weights: list[Affine]) -> Head:
    layers = Attention(*weights[1:6]), Attention(*weights[6:11])
    return Head(weights[0], layers, weights[11], weights[12])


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
        memory_budget: the bytes that a band of the head may take, on a GPU or for gradients.
            The result does not depend on it beyond rounding.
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
        self._head = Shortcut(self, "conv00", "conv0", "conv1", "fc1", "fc2")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for key in [key for key in state if key.removeprefix(prefix).startswith(UNUSED)]:
            del state[key]
        super()._load_from_state_dict(state, prefix, *rest)

    def features(self, image: Tensor) -> Tensor:
        """The (batch, width, h, w) map that the head magnifies."""
        x = torch.rsub(image, -1, alpha=-2)  # 2·image − 1, in one launch
        if (half := autocast_dtype(x)) and x.dtype != torch.float64:
            x = x.to(half)  # as the first convolution would
        with recycling():
            x = self.encoder(x)
            for layer in self.layers:
                x = layer(x)
        return x

    def head_weights(self) -> Head:
        if weights := self._head.weights(self):
            return _as_head(weights)
        raise RuntimeError("the head has been edited or hooked, so its weights do not describe it")

    def _plain_head(self, features: Tensor, y: Tensor, x: Tensor, size: Tensor) -> Tensor:
        """The pixels (y, x), broadcast to (batch, rows, columns), of outputs of these sizes."""
        magnified = in_full_precision(magnify, features, y, x, size).to(features.dtype)
        attended = self.conv1(self.conv0(self.conv00(magnified)))
        return self.fc2(F.gelu(self.fc1(attended))).to(compute_dtype(features))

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
        features = self.features(image)
        if weights := self._head.weights(self):
            detail = head(features, sides, _as_head(weights), self.memory_budget)
        else:
            y, x = [torch.arange(side, device=image.device) for side in sides]
            detail = self._plain_head(features, y[:, None], x, _as_tensor(sides, image))
        del features
        base = F.interpolate(image.to(detail.dtype), sides, mode="bilinear")
        return torch.add(base, detail, alpha=0.5).to(image.dtype)

    def _at(self, image: Tensor, scale: Any, size: Any, queries: Tensor) -> Tensor:
        batch = image.shape[0]
        check("queries", queries, (batch, "Q", 2), like=image, dtypes=_INTEGERS)
        if scale is not None or not isinstance(size, Tensor):
            size = _as_tensor(output_size(image.shape[2:], scale, size), image)
        check("size", size, (batch, 2), like=image, dtypes=_INTEGERS)
        _check_inside(queries, size)
        features, queries, size = self.features(image), queries.long(), size.long()
        if weights := self._head.weights(self):
            detail = head_at(features, queries, size, _as_head(weights))
        else:
            y, x = queries[:, None].unbind(-1)
            detail = self._plain_head(features, y, x, size)[:, :, 0]
        grid = ((2 * queries + 1).to(detail.dtype) / size[:, None] - 1).flip(-1)[:, None]
        base = F.grid_sample(
            image.to(detail.dtype), grid, padding_mode="border", align_corners=False
        )
        return torch.add(base[:, :, 0], detail, alpha=0.5).to(image.dtype)
