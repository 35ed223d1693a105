"""mamba_ssm's norms with a residual, in plain PyTorch."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from scanfuse.dispatch.precision import compute_dtype

Maybe = Tensor | None


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    residual: Maybe = None,
    x1: Maybe = None,
    weight1: Maybe = None,
    bias1: Maybe = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Maybe = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """The norm of `dropout(x · rowscale) + dropout(x1) + residual`; then, where asked for, the same
    under `weight1`, that sum itself, and the two masks."""
    wide = compute_dtype(x)
    terms = [
        x.to(wide) if rowscale is None else x.to(wide) * rowscale.reshape(*x.shape[:-1], 1),
        x1,
    ]
    masks = [
        None if t is None or not dropout_p else torch.rand_like(t, dtype=wide) >= dropout_p
        for t in terms
    ]
    terms = [
        t if t is None or m is None else t * m / (1 - dropout_p)
        for t, m in zip(terms, masks, strict=True)
    ]
    total = functools.reduce(torch.add, [t.to(wide) for t in (*terms, residual) if t is not None])
    unit = (F.rms_norm if is_rms_norm else F.layer_norm)(total, total.shape[-1:], eps=eps)
    pairs = [(weight, bias)] + ([] if weight1 is None else [(weight1, bias1)])
    results: list[Any] = [(unit * w if b is None else unit * w + b).to(x.dtype) for w, b in pairs]
    if prenorm:
        fresh = torch.float32 if residual_in_fp32 else x.dtype
        results.append(total.to(fresh if residual is None else residual.dtype))
    results += masks if return_dropout_mask else []
    return tuple(results) if len(results) > 1 else results[0]


def rms_norm_fn(*arguments: Any, **keywords: Any) -> Any:
    """`layer_norm_fn` without its argument `is_rms_norm`."""
    if len(arguments) > 12:
        *leading, keywords["return_dropout_mask"] = arguments
        arguments = tuple(leading)
    return layer_norm_fn(*arguments, **keywords, is_rms_norm=True)  # type: ignore[misc]


def first_layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    residual: Maybe = None,
    eps: float = 1e-6,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
) -> Any:
    """mamba_ssm 1, whose module is spelt `layernorm`, has the arguments in this order."""
    flags: Any = {
        "prenorm": prenorm,
        "residual_in_fp32": residual_in_fp32,
        "is_rms_norm": is_rms_norm,
    }
    return layer_norm_fn(x, weight, bias, residual, eps=eps, **flags)


def first_rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Maybe,
    residual: Maybe = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    eps: float = 1e-6,
) -> Any:
    return first_layer_norm_fn(x, weight, bias, residual, eps, prenorm, residual_in_fp32, True)


class RMSNorm(nn.Module):
    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-5,
        dropout_p: float = 0.0,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        self.eps, self.drop = eps, nn.Dropout(dropout_p) if dropout_p > 0 else None
        self.weight = nn.Parameter(torch.ones(hidden_size, device=device, dtype=dtype))
        self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        nn.init.ones_(self.weight)

    def forward(
        self,
        x: Tensor,
        residual: Maybe = None,
        prenorm: bool = False,
        residual_in_fp32: bool = False,
    ) -> Any:
        flags = {"prenorm": prenorm, "residual_in_fp32": residual_in_fp32}
        return rms_norm_fn(
            x,
            self.weight,
            self.bias,
            residual,
            eps=self.eps,
            dropout_p=self.drop.p if self.drop is not None and self.training else 0.0,
            **flags,
        )
