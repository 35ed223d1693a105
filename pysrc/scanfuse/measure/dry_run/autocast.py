"""CUDA's autocast, for meta tensors.

torch has none for them, and turns CUDA's off where there is no GPU. So its rules are registered for
a device that has none of its own, and that device's autocast stands for both.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from scanfuse.dispatch import precision
from scanfuse.dispatch.torch_private import OpOverload, dispatching_to, tree_map
from scanfuse.measure.dry_run.stand_ins import wrapped
from scanfuse.measure.layers import tensors_in

DEVICE, KEY = "ipu", "AutocastIPU"
NARROWED = """addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d
conv_transpose2d conv_transpose3d convolution einsum linalg_multi_dot linalg_vecdot linear matmul mm
mv prelu scaled_dot_product_attention chain_matmul conv_tbc gru_cell lstm_cell rnn_relu_cell
rnn_tanh_cell"""
WIDENED = """acos asin binary_cross_entropy_with_logits cdist cosh cosine_similarity dist erfinv exp
expm1 group_norm huber_loss kl_div l1_loss layer_norm log log10 log1p log2 logsumexp mse_loss
native_layer_norm nll_loss pdist pow reciprocal renorm rms_norm rsqrt sinh smooth_l1_loss softplus
tan upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
upsample_nearest3d upsample_trilinear3d _upsample_bicubic2d_aa _upsample_bilinear2d_aa
_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d cosine_embedding_loss
frobenius_norm hinge_embedding_loss margin_ranking_loss multi_margin_loss multilabel_margin_loss
nll_loss2d norm nuclear_norm poisson_nll_loss soft_margin_loss triplet_margin_loss"""
SUMMED_IN_FLOAT32 = "cumprod cumsum linalg_vector_norm log_softmax prod softmax sum"
PROMOTED = """addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot
vdot"""


def _is_eligible(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_meta and x.is_floating_point() and x.element_size() <= 4


def _cast_and_call(op: OpOverload, rule: str, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype(DEVICE) if rule is NARROWED else torch.float32
    eligible = [x for x in tensors_in(args) if _is_eligible(x)]
    if rule is SUMMED_IN_FLOAT32:
        if eligible and not any(isinstance(a, torch.dtype) for a in (*args, *kwargs.values())):
            kwargs["dtype"] = dtype
    elif rule is not PROMOTED or any(x.dtype == dtype for x in eligible):
        args = tree_map(lambda x: x.to(dtype) if _is_eligible(x) else x, args)
    with torch.autocast(DEVICE, enabled=False):
        return op(*args, **kwargs)


@functools.cache
def _registered() -> tuple[torch.library.Library, torch.library.Library]:
    others, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    others.fallback(torch.library.fallthrough_kernel, KEY)
    for rule in (NARROWED, WIDENED, SUMMED_IN_FLOAT32, PROMOTED):
        for packet in (getattr(torch.ops.aten, name) for name in rule.split()):
            for op in (getattr(packet, name) for name in packet.overloads()):
                with contextlib.suppress(RuntimeError):  # an overload that only TorchScript has
                    if op.has_kernel_for_dispatch_key("AutocastCUDA"):
                        aten.impl(op, functools.partial(_cast_and_call, op, rule), KEY)
    return others, aten


def _redirected(original: Callable[..., Any], device_type: str = "cuda", *rest: Any) -> Any:
    return original(DEVICE if device_type in ("cuda", "meta") else device_type, *rest)


def _start(original: Any, context: Any, device_type: str, *args: Any, **kwargs: Any) -> None:
    _redirected(lambda device: original(context, device, *args, **kwargs), device_type)


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """Autocast that is on at the start, for the CPU or for CUDA, holds for meta tensors."""
    _registered()
    on = [device for device in ("cuda", "cpu") if torch.is_autocast_enabled(device)]
    with (
        torch.autocast(DEVICE, torch.get_autocast_dtype([*on, "cuda"][0]), enabled=bool(on)),
        dispatching_to(KEY),
        wrapped(torch.autocast, "__init__", _start),
        wrapped(torch, "is_autocast_enabled", _redirected),
        wrapped(torch, "set_autocast_enabled", _redirected),
        wrapped(torch, "get_autocast_dtype", _redirected),
        wrapped(torch, "set_autocast_dtype", _redirected),
        wrapped(torch.amp, "is_autocast_available", _redirected),
        wrapped(precision, "is_autocast", lambda _, x: torch.is_autocast_enabled(x.device.type)),
    ):
        yield
