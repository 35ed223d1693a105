"""mamba_ssm's residual block, in its two versions, and its way to initialise a stack of them."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

type Maker = Callable[[int], nn.Module]


class Block(nn.Module):
    """Adds, normalises and mixes; then the same with an MLP, unless that is `nn.Identity`. It
    returns the last result and the sum so far, for the next block to add."""

    def __init__(
        self,
        dim: int,
        mixer_cls: Maker,
        mlp_cls: Maker,
        norm_cls: Maker = nn.LayerNorm,
        fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm: Any = norm_cls(dim)
        self.mixer: Any = mixer_cls(dim)
        self.mlp = None
        if mlp_cls is not nn.Identity:
            self.norm2 = norm_cls(dim)
            self.mlp = mlp_cls(dim)

    def _add_and_normalise(
        self, norm: nn.Module, x: Tensor, residual: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        y = norm(total.to(next(norm.parameters(), total).dtype))
        if self.residual_in_fp32:
            total = total.to(torch.promote_types(total.dtype, torch.float32))
        return y.to(x.dtype) if self.fused_add_norm else y, total

    def forward(
        self,
        hidden_states: Tensor,
        residual: Tensor | None = None,
        inference_params: Any = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._add_and_normalise(self.norm, hidden_states, residual)
        x = self.mixer(x, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is None:
            return x, residual
        x, residual = self._add_and_normalise(self.norm2, x, residual)
        return self.mlp(x), residual

    def allocate_inference_cache(self, *arguments: Any, **keywords: Any) -> Any:
        return self.mixer.allocate_inference_cache(*arguments, **keywords)


class FirstBlock(Block):
    """That of mamba_ssm 1. It has no MLP, and an optimiser's state lists its mixer first."""

    def __init__(self, dim: int, mixer_cls: Maker, *rest: Any, **keywords: Any) -> None:
        super().__init__(dim, mixer_cls, nn.Identity, *rest, **keywords)
        norm = self.norm
        del self.norm
        self.norm = norm


@torch.no_grad()
def init_weights(
    module: nn.Module,
    n_layer: int,
    initializer_range: float = 0.02,
    rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:
    """For `model.apply`. What writes to the residual stream starts smaller in a deeper stack."""
    if isinstance(module, nn.Embedding):
        module.weight.normal_(std=initializer_range)
    bias = module.bias if isinstance(module, nn.Linear) else None
    if bias is not None and not getattr(bias, "_no_reinit", False):
        bias.zero_()
    for name, weight in module.named_parameters() if rescale_prenorm_residual else ():
        if name in ("out_proj.weight", "fc2.weight"):
            bound = 1 / math.sqrt(weight[0].numel() * n_layer * n_residuals_per_layer)
            weight.uniform_(-bound, bound)
