"""The 1D Mamba layer, with the arguments and parameter names of mamba_ssm and of its forks."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from scanfuse.dispatch.checks import check, check_choice, check_positive
from scanfuse.nn import scan_layer
from scanfuse.nn.shortcut import Shortcut
from scanfuse.ops.conv.causal import causal_conv
from scanfuse.ops.scan.scan_1d import Inputs, scan_as
from scanfuse.reference.paths import BACKWARDS, FORWARDS, Path


class Direction(NamedTuple):
    path: Path
    rates: str  # the suffix of its A
    own: str  # and of its other parameters


def _directions(kind: str, slices: int) -> tuple[Direction, ...]:
    forwards, backwards = Direction(FORWARDS, "", ""), Direction(BACKWARDS, "_b", "_b")
    kinds = {
        "none": (forwards,),
        "v1": (forwards, backwards._replace(own="")),
        "v2": (forwards, backwards),
        "v3": (forwards, backwards, Direction(Path(slices=slices), "_s", "_s")),
    }
    check_choice("bimamba_type", kind, tuple(kinds))
    check_positive("nslices", slices)
    return kinds[kind]


class Mamba(nn.Module):
    """Maps (batch, L, d_model) to the same. The keyword-only arguments are the forks'.

    Args:
        bimamba_type: "none"; "v1", which also scans backwards, with a second A; "v2", which does so
            with a second set of parameters; "v3", which adds a third scan across `nslices` slices.
        bimamba: VideoMamba's name for "v2".
        if_divide_out: halves the sum of "v2". LocalMamba spells it `if_devide_out`.
        init_layer_scale: the first value of `gamma`, a factor on each output channel.
    """

    DEFAULT_TYPE = "none"

    def __init__(
        self,
        d_model: int,
        d_state: int = 16,
        d_conv: int = 4,
        expand: float = 2,
        dt_rank: int | str = "auto",
        dt_min: float = 0.001,
        dt_max: float = 0.1,
        dt_init: str = "random",
        dt_scale: float = 1.0,
        dt_init_floor: float = 1e-4,
        conv_bias: bool = True,
        bias: bool = False,
        use_fast_path: bool = True,
        layer_idx: int | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bimamba_type: str | None = None,
        bimamba: bool | None = None,
        if_divide_out: bool = False,
        if_devide_out: bool = False,
        init_layer_scale: float | None = None,
        nslices: int = 5,
    ) -> None:
        super().__init__()
        if bimamba is not None:
            if bimamba_type is not None:
                raise ValueError("give either bimamba or bimamba_type")
            bimamba_type = "v2" if bimamba else "none"
        self.bimamba_type, self.nslices = (bimamba_type or self.DEFAULT_TYPE).lower(), nslices
        self.bimamba, self.if_divide_out = (
            self.bimamba_type != "none",
            if_divide_out or if_devide_out,
        )
        inner, factory = int(expand * d_model), {"device": device, "dtype": dtype}
        rank: Any = math.ceil(d_model / 16) if dt_rank == "auto" else dt_rank
        self.d_model, self.d_inner, self.d_state, self.dt_rank = d_model, inner, d_state, rank
        self.d_conv, self.expand, self.layer_idx = d_conv, expand, layer_idx
        self.use_fast_path, self.init_layer_scale = use_fast_path, init_layer_scale
        if init_layer_scale is not None:
            self.gamma = nn.Parameter(
                torch.full((d_model,), float(init_layer_scale), device=device)
            )
        self.in_proj = nn.Linear(d_model, 2 * inner, bias, **factory)
        self.activation = "silu"
        for _, rates, own in _directions(self.bimamba_type, nslices):
            logs = scan_layer.initial_log_rates(inner, d_state, device)
            self.register_parameter(f"A{rates}_log", scan_layer.exempt_from_decay(logs))
            if own == rates:
                self._add_direction(own, conv_bias, factory)
        with torch.no_grad():  # the forks leave the other directions' as nn.Linear makes them
            weight = scan_layer.initial_step_weight((inner, rank), dt_init, dt_scale, device=device)
            step_bias = scan_layer.initial_step_bias(
                (inner,), dt_min, dt_max, dt_init_floor, device
            )
            self.get_parameter("dt_proj.weight").copy_(weight)
            self.get_parameter("dt_proj.bias").copy_(step_bias)
        vars(self.get_parameter("dt_proj.bias"))["_no_reinit"] = True  # for `_init_weights`
        self.out_proj = nn.Linear(inner, d_model, bias, **factory)
        self._shortcuts = {
            name: Shortcut(self, name, *["act"] * name.startswith("conv1d"))
            for name, _ in self.named_children()
            if name.startswith(("conv1d", "dt_proj"))
        }

    def _add_direction(self, own: str, conv_bias: bool, factory: dict[str, Any]) -> None:
        inner, width, rank = self.d_inner, self.d_conv, self.dt_rank
        skips = scan_layer.initial_skips(inner, factory["device"])
        self.register_parameter(f"D{own}", scan_layer.exempt_from_decay(skips))
        conv = nn.Conv1d(inner, inner, width, 1, width - 1, 1, inner, conv_bias, **factory)
        self.add_module(f"conv1d{own}", conv)
        self.act = nn.SiLU()
        self.add_module(f"x_proj{own}", nn.Linear(inner, rank + 2 * self.d_state, False, **factory))
        self.add_module(f"dt_proj{own}", nn.Linear(rank, inner, **factory))

    def _convolve(self, x: Tensor, own: str, path: Path) -> Tensor:
        if weights := self._shortcuts[f"conv1d{own}"].weights(self):
            (taps, bias), *_ = weights
            return causal_conv(x, taps[:, 0], bias, True, path)
        path.check(x.shape[2])
        convolved = getattr(self, f"conv1d{own}")(path.along(x))
        return path.back(self.act(convolved[..., : x.shape[2]]))

    def _project(self, u: Tensor, z: Tensor, own: str) -> Inputs:
        """All that a scan takes but A."""
        sizes = [self.dt_rank, self.d_state, self.d_state]
        r, B, C = getattr(self, f"x_proj{own}")(u.mT).split(sizes, 2)
        if weights := self._shortcuts[f"dt_proj{own}"].weights(self):
            delta, (weight, bias) = r, weights[0]
        else:
            delta, weight, bias = getattr(self, f"dt_proj{own}")(r), None, None
        return Inputs(u, delta.mT, u, B.mT, C.mT, getattr(self, f"D{own}"), z, bias, None, weight)

    def _scan(self, given: Inputs, direction: Direction) -> tuple[Tensor, Tensor]:
        A = scan_layer.rates(getattr(self, f"A{direction.rates}_log"))
        return scan_as(given.u.dtype, given._replace(A=A), True, path=direction.path)

    def _open(self, hidden_states: Tensor) -> list[Tensor]:
        """x and z, (batch, d_inner, L)."""
        check("hidden_states", hidden_states, ("batch", "L", self.d_model))
        return [half.mT for half in self.in_proj(hidden_states).chunk(2, 2)]

    def _close(self, y: Tensor) -> Tensor:
        out = self.out_proj(y.mT)
        return out if self.init_layer_scale is None else out * self.gamma

    def forward(self, hidden_states: Tensor, inference_params: Any = None) -> Tensor:
        """With `inference_params` it goes on from the states that they hold for this layer, unless
        their `seqlen_offset` is 0, and leaves the new ones there."""
        if inference_params is not None:
            states = self._cached_states(inference_params, hidden_states.shape[0])
            return self.step(hidden_states, *states)[0]
        (x, z), total = self._open(hidden_states), None
        for direction in _directions(self.bimamba_type, self.nslices):
            if direction.own == direction.rates:  # else it shares the last one's
                given = self._project(
                    self._convolve(x, direction.own, direction.path), z, direction.own
                )
            y = self._scan(given, direction)[0]
            total = y if total is None else total + y
        assert total is not None
        return self._close(total / 2 if self.if_divide_out and self.bimamba_type == "v2" else total)

    def step(
        self, hidden_states: Tensor, conv_state: Tensor, ssm_state: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Takes the next items of a stream, (batch, one or more, d_model). Returns their results,
        and the two states, which it has updated in place."""
        if self.bimamba_type != "none":
            raise ValueError(f"a stream cannot be scanned backwards, as {self.bimamba_type!r} does")
        x, z = self._open(hidden_states)
        check("conv_state", conv_state, (*x.shape[:2], self.d_conv), like=x)
        check("ssm_state", ssm_state, (*x.shape[:2], self.d_state), like=x)
        x = torch.cat([conv_state.mT.to(x.dtype), x.mT], 1).mT
        given = self._project(self._convolve(x, "", FORWARDS)[..., self.d_conv :], z, "")
        y, last = self._scan(
            given._replace(initial_state=ssm_state.clone()), Direction(FORWARDS, "", "")
        )
        conv_state.copy_(x[..., -self.d_conv :].detach())
        ssm_state.copy_(last.detach())
        return self._close(y), conv_state, ssm_state

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: torch.dtype | None = None, **_: Any
    ) -> tuple[Tensor, Tensor]:
        """The states that `step` starts from. The scan's is never in half precision."""
        like = next(self.in_proj.parameters(), self.get_parameter("D"))
        dtype, shape = dtype or like.dtype, (batch_size, self.d_inner)
        wide = torch.promote_types(dtype, torch.float32)
        return like.new_zeros(*shape, self.d_conv, dtype=dtype), like.new_zeros(
            *shape, self.d_state, dtype=wide
        )

    def _cached_states(self, inference_params: Any, batch: int) -> tuple[Tensor, Tensor]:
        if self.layer_idx is None:
            raise ValueError("a Mamba that is given inference_params needs its own layer_idx")
        cache = inference_params.key_value_memory_dict
        if self.layer_idx not in cache:
            cache[self.layer_idx] = self.allocate_inference_cache(batch, 0)
        elif inference_params.seqlen_offset == 0:
            for state in cache[self.layer_idx]:
                state.zero_()
        return cache[self.layer_idx]


class VideoMamba(Mamba):
    DEFAULT_TYPE = "v2"


class SegMamba(Mamba):
    DEFAULT_TYPE = "v3"
