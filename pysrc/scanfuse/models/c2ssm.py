"""C²SSM, a U-shaped network that restores ultra-high-definition images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse.dispatch.checks import check_choice, check_map, check_positive
from scanfuse.dispatch.recycling import recycling
from scanfuse.nn import SS2D, ClusterScan, GatedFFN
from scanfuse.nn.modulator import Modulating
from scanfuse.nn.norms import ChannelNorm
from scanfuse.nn.parts import same_conv
from scanfuse.nn.shortcut import Shortcut
from scanfuse.ops.conv import resample
from scanfuse.ops.conv.depthwise import gated_ffn
from scanfuse.ops.conv.padding import crop_or_pad
from scanfuse.ops.conv.pointwise import pointwise

MULTIPLE = 8
# What leaves no trace in the parameters' shapes: three folds, the centroid grid, and 1 if soft.
RELEASED_CLUSTERING = [4, 2, 1, 2, 2, 0]
RELEASED_LEVELS, RELEASED_DEPTH = [32, 64, 128, 2, 4, 4], 4  # widths and depths; latent and refine


class Block(Modulating):
    """`x += SSSM(n) + modulator(n)` with `n = norm1(x)`, and then `x += ffn(norm2(x))`."""

    def __init__(
        self, dim: int, expansion: float, mixer: nn.Module | None = None, modulator: bool = False
    ) -> None:
        super().__init__()
        self.norm1 = ChannelNorm(dim) if mixer is not None or modulator else None
        self.SSSM, self.modulated = mixer, modulator
        if modulator:
            self._add_modulator(dim)
        self.norm2 = ChannelNorm(dim)
        self.ffn = GatedFFN(dim, expansion)
        self._was_ss2d = isinstance(mixer, SS2D)
        self._mixer = Shortcut(self, shallow=["SSSM"]) if isinstance(mixer, ClusterScan) else None
        self._ffn = Shortcut(self, "norm2", "ffn")

    def _mix(self, x: Tensor, normed: Tensor) -> Tensor:
        mixer = self.SSSM
        if mixer is None:
            return x
        # What wraps or replaces a mixer gets its layout, unless it is our other one.
        if isinstance(mixer, SS2D) or (self._was_ss2d and not isinstance(mixer, ClusterScan)):
            return x + mixer(normed.movedim(1, -1)).movedim(-1, 1)
        if self._mixer is not None and self._mixer.weights(self) is not None:
            return mixer(normed, residual=x)
        return x + mixer(normed)

    def forward(self, x: Tensor) -> Tensor:
        if (norm1 := self.norm1) is not None:
            normed = norm1(x)
            x = self._mix(x, normed)
            x = self._modulate(normed, x) if self.modulated else x
            del normed
        if weights := self._ffn.weights(self):
            norm, (expand, _), (taps, _), (project, _) = weights
            return gated_ffn(x, expand, taps, project, norm=norm, residual=True)
        return x + self.ffn(self.norm2(x))


class Down(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.PixelUnshuffle(2), nn.Conv2d(4 * inputs, outputs, 1))
        self._shortcut = Shortcut(self, "body")

    def forward(self, x: Tensor) -> Tensor:
        weights = self._shortcut.weights(self)
        return resample.down(x, *weights[0]) if weights else self.body(x)


class Up(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(inputs, 4 * outputs, 1), nn.PixelShuffle(2))
        self._shortcut = Shortcut(self, "body")

    def forward(self, x: Tensor) -> Tensor:
        weights = self._shortcut.weights(self)
        return resample.up(x, *weights[0]) if weights else self.body(x)


class C2SSM(nn.Module):
    """Restores images (batch, 3, H, W) of any size. The defaults are the released model.

    Args:
        mixer: the decoder's global layer: "cluster", "ss2d" or None.
        modulator: whether the decoder has the spatial and channel modulator.
        widths, depths, heads, folds: for the levels at 1/2, 1/4 and 1/8 of the image's size.
            The encoder and the decoder have the same depths.
        centroids, assignment, anchors: see `scanfuse.nn.ClusterScan`.
    """

    def __init__(
        self,
        mixer: str | None = "cluster",
        modulator: bool = True,
        *,
        widths: Sequence[int] = (32, 64, 128),
        depths: Sequence[int] = (2, 4, 4),
        latent_depth: int = 4,
        refine_depth: int = 4,
        heads: Sequence[int] = (1, 2, 4),
        folds: Sequence[int] = (4, 2, 1),
        centroids: tuple[int, int] = (2, 2),
        assignment: str = "hard",
        anchors: str = "pooled",
        expansion: float = 2.66,
    ) -> None:
        self.config = {k: v for k, v in locals().items() if k not in ("self", "__class__")}
        super().__init__()
        check_choice("mixer", mixer, ("cluster", "ss2d", None))
        for name in ("widths", "depths", "heads", "folds"):
            if len(self.config[name]) != 3:
                raise ValueError(f"{name} must have three entries, got {self.config[name]}")
            for count in self.config[name]:
                check_positive(f"each of {name}", count)

        def plain(level: int, depth: int) -> nn.Sequential:
            return nn.Sequential(*(Block(widths[level], expansion) for _ in range(depth)))

        def mixing(level: int) -> Block:
            dim, layer = widths[level], None
            if mixer == "cluster":
                layer = ClusterScan(dim, heads[level], folds[level], centroids, assignment, anchors)
            return Block(dim, expansion, SS2D(dim) if mixer == "ss2d" else layer, modulator)

        def decoder(level: int) -> nn.Sequential:
            return nn.Sequential(*(mixing(level) for _ in range(depths[level])))

        top, middle, bottom = widths
        self.input_proj = same_conv(3, top)
        self.down = Down(top, top)
        self.encoder_level1 = plain(0, depths[0])
        self.down1_2 = Down(top, middle)
        self.encoder_level2 = plain(1, depths[1])
        self.down2_3 = Down(middle, bottom)
        self.encoder_level3 = plain(2, depths[2])
        self.latent = plain(2, latent_depth)
        self.reduce_chan_level3 = nn.Conv2d(2 * bottom, bottom, 1)
        self.decoder_level3 = decoder(2)
        self.up3_2 = Up(bottom, middle)
        self.reduce_chan_level2 = nn.Conv2d(2 * middle, middle, 1)
        self.decoder_level2 = decoder(1)
        self.up2_1 = Up(middle, top)
        self.reduce_chan_level1 = nn.Conv2d(2 * top, top, 1)
        self.decoder_level1 = decoder(0)
        self.refine = plain(0, refine_depth)
        self.up = Up(top, top)
        self.output_proj = same_conv(top, 3)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.02)
        self._stem = Shortcut(self, "input_proj", "down")
        self._tail = Shortcut(self, "up", "output_proj")
        self._stages = [
            Shortcut(self, f"reduce_chan_level{level}", shallow=[f"decoder_level{level}"])
            for level in (1, 2, 3)
        ]

        self._clustering = [*folds, *centroids, int(assignment == "soft")]
        if mixer == "cluster" and self._clustering != RELEASED_CLUSTERING:
            self.register_buffer("clustering", torch.tensor(self._clustering, device="cpu"))
        is_short = min(latent_depth, refine_depth) < RELEASED_DEPTH
        if is_short and [*widths, *depths] == RELEASED_LEVELS:
            # Its weights would otherwise look like the released ones with a last block lost.
            self.register_buffer("shortened", torch.tensor(True, device="cpu"))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        stored = state.get(f"{prefix}clustering")
        if stored is not None and stored.tolist() != self._clustering:
            raise ValueError(
                f"these weights are for the folds, centroid grid and softness {stored.tolist()}, "
                f"and this model has {self._clustering}"
            )
        super()._load_from_state_dict(state, prefix, *rest)

    def forward(self, image: Tensor) -> Tensor:
        check_map("image", image, 3)
        with recycling():
            return self._restore(image)

    def _restore(self, image: Tensor) -> Tensor:
        height, width = image.shape[2:]
        x = crop_or_pad(image, height + -height % MULTIPLE, width + -width % MULTIPLE)
        weights = self._stem.weights(self)
        x = resample.conv_then_down(x, *weights) if weights else self.down(self.input_proj(x))
        skips = []
        for encoder, down in (
            (self.encoder_level1, self.down1_2),
            (self.encoder_level2, self.down2_3),
            (self.encoder_level3, self.latent),
        ):
            skips.append(encoder(x))
            x = down(skips[-1])
        for shortcut, reduce, decoder, up in (
            (self._stages[2], self.reduce_chan_level3, self.decoder_level3, self.up3_2),
            (self._stages[1], self.reduce_chan_level2, self.decoder_level2, self.up2_1),
            (self._stages[0], self.reduce_chan_level1, self.decoder_level1, self.refine),
        ):
            if weights := shortcut.weights(self):
                x = pointwise(x, *weights[0], other=skips.pop())
                for block in decoder:  # one by one, as calling the stage would keep its input alive
                    x = block(x)
            else:
                x = decoder(reduce(torch.cat([x, skips.pop()], 1)))
            x = up(x)
        if weights := self._tail.weights(self):
            return resample.up_then_conv(x, weights[0], weights[1], image)
        return image + crop_or_pad(self.output_proj(self.up(x)), height, width)
