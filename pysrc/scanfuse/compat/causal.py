"""The causal convolution under the interfaces of causal_conv1d and of its extension.

Both gained arguments from release to release, in the middle of their lists. All those forms work.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.compat.extensions import recomputed_gradients
from scanfuse.dispatch.checks import check, check_choice
from scanfuse.ops.conv.causal import causal_conv

Maybe = Tensor | None


def _is_silu(activation: str | None) -> bool:
    check_choice("activation", activation, (None, "silu", "swish"))
    return activation is not None


def _packed(x: Tensor, weight: Tensor, bias: Maybe, silu: bool, seq_idx: Tensor) -> Tensor:
    """Several sequences to a row. They are moved apart by the zeros that each should see first."""
    check("seq_idx", seq_idx, (x.shape[0], x.shape[2]), like=x, dtypes=(torch.int32, torch.int64))
    starts = F.pad(seq_idx.diff() != 0, (1, 0))
    places = (1 + starts * (weight.shape[1] - 1)).cumsum(1)[:, None].expand_as(x) - 1
    apart = x.new_zeros(*x.shape[:2], int(places[..., -1].max()) + 1).scatter(2, places, x)
    return causal_conv(apart, weight, bias, silu).gather(2, places)


def _convolve(
    x: Tensor, weight: Tensor, bias: Maybe, silu: bool, seq_idx: Maybe = None, before: Maybe = None
) -> Tensor:
    if seq_idx is not None:
        if before is not None:
            raise ValueError("give either seq_idx or initial_states")
        return _packed(x, weight, bias, silu, seq_idx)
    if before is None:
        return causal_conv(x, weight, bias, silu)
    joined = torch.cat([before.to(x.dtype), x], 2)
    return causal_conv(joined, weight, bias, silu)[..., before.shape[2] :].contiguous()


def _last(count: int, x: Tensor, before: Maybe) -> Tensor:
    """The last inputs, with zeros where there are too few."""
    x = x if before is None else torch.cat([before.to(x.dtype), x], 2)
    return F.pad(x, (count - x.shape[2], 0))


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Maybe = None,
    seq_idx: Any = None,
    initial_states: Any = None,
    return_final_states: bool = False,
    final_states_out: Maybe = None,
    activation: str | None = None,
) -> Any:
    """x is (batch, D, L), the weight (D, width), and the states (batch, D, width − 1)."""
    if isinstance(seq_idx, str):  # release 1.0
        activation, seq_idx = seq_idx, None
    if isinstance(initial_states, str):  # release 1.1
        activation, initial_states = initial_states, None
    y = _convolve(x, weight, bias, _is_silu(activation), seq_idx, initial_states)
    if not return_final_states:
        return y
    states = _last(weight.shape[1] - 1, x, initial_states)
    return y, states if final_states_out is None else final_states_out.copy_(states)


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Maybe = None, activation: str | None = None
) -> Tensor:
    """x is (batch, D) or (batch, D, L). The state, of the last inputs, is updated in place."""
    steps = x[..., None] if x.ndim == 2 else x
    y = _convolve(steps, weight, bias, _is_silu(activation), before=conv_state)
    conv_state.copy_(_last(conv_state.shape[2], steps.detach(), conv_state))
    return y.view_as(x)


@torch.no_grad()
def forward(x: Tensor, weight: Tensor, bias: Maybe, *rest: Any) -> Tensor:
    """`rest` is ([seq_idx, [initial_states, final_states_out,]] silu)."""
    *optional, silu = rest
    seq_idx, before, after = optional + [None] * (3 - len(optional))
    if after is not None:
        after.copy_(_last(after.shape[2], x, before))
    return _convolve(x, weight, bias, silu, seq_idx, before)


@torch.no_grad()
def backward(x: Tensor, weight: Tensor, bias: Maybe, dout: Tensor, *rest: Any) -> list[Any]:
    """`rest` is ([seq_idx,] dx, silu), or (seq_idx, initial_states, dfinal_states, dx, whether to
    return the initial states' gradient, silu). x's gradient goes to dx, if that is given."""
    has_states = len(rest) > 3
    seq_idx, before, dafter, dx, _, silu = (
        rest
        if has_states
        else (rest[0] if len(rest) == 3 else None, None, None, rest[-2], False, rest[-1])
    )

    def run(x: Tensor, weight: Tensor, bias: Maybe, before: Maybe) -> Tensor:
        y = _convolve(x, weight, bias, silu, seq_idx, before)
        return y if dafter is None else torch.cat([y, _last(dafter.shape[2], x, before)], 2)

    incoming = dout if dafter is None else torch.cat([dout, dafter], 2)
    _, (of_x, *grads) = recomputed_gradients(run, (x, weight, bias, before), incoming)
    return [of_x if dx is None else dx.copy_(of_x), *grads[: 2 + has_states]]


def update(x: Tensor, conv_state: Tensor, weight: Tensor, bias: Maybe, silu: bool) -> Tensor:
    return causal_conv1d_update(x, conv_state, weight, bias, "silu" if silu else None)
