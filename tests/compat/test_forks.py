"""The forks' layers and functions, against a scan that is written out here in float64."""

import copy
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import scanfuse as sf
from scanfuse.compat.mamba import Mamba
from tests.nn.subjects import all_plain, differences, enliven, results
from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("installed")
LENGTH = 12


def _one_way(layer, x, z, conv_order, scan_order, rates, own):
    def weight(name):
        return layer.get_parameter(name.format(own))

    window, u = x.new_zeros(len(x), layer.d_inner, layer.d_conv), {}
    for t in conv_order:
        window = torch.cat([window[..., 1:], x[:, t, :, None]], 2)
        u[t] = F.silu((window * weight("conv1d{}.weight")[:, 0]).sum(2) + weight("conv1d{}.bias"))
    h, y = 0, {}
    for t in scan_order:
        r, B, C = (u[t] @ weight("x_proj{}.weight").T).split([1, 3, 3], 1)
        step = F.softplus(r @ weight("dt_proj{}.weight").T + weight("dt_proj{}.bias"))[..., None]
        h = (
            torch.exp(-step * weight(f"A{rates}_log").exp()) * h
            + step * B[:, None] * u[t][..., None]
        )
        y[t] = (h * C[:, None]).sum(2) + weight("D{}") * u[t]
    return torch.stack([y[t] for t in range(LENGTH)], 1) * F.silu(z)


def _written_out(layer, ways, factor, hidden):
    x, z = layer.in_proj(hidden).chunk(2, 2)
    out = layer.out_proj(factor * sum(_one_way(layer, x, z, *way) for way in ways))
    return out * getattr(layer, "gamma", 1)


UP, DOWN = range(LENGTH), range(LENGTH)[::-1]
ACROSS = [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]
FIRST, SECOND = (UP, UP, "", ""), (DOWN, DOWN, "_b", "_b")


@pytest.mark.parametrize(
    ("keywords", "ways", "factor"),
    [
        ({}, [FIRST], 1),
        ({"bimamba_type": "v1", "if_divide_out": True}, [FIRST, (UP, DOWN, "_b", "")], 1),
        (
            {"bimamba_type": "v2", "if_divide_out": True, "init_layer_scale": 0.3},
            [FIRST, SECOND],
            0.5,
        ),
        ({"bimamba": True}, [FIRST, SECOND], 1),
        ({"bimamba_type": "v3", "nslices": 3}, [FIRST, SECOND, (ACROSS, ACROSS, "_s", "_s")], 1),
    ],
    ids=["upstream", "Vim v1", "Vim v2", "VideoMamba", "SegMamba"],
)
def test_layers(keywords, ways, factor):
    layer, x = enliven(Mamba(10, 3, **keywords)), torch.randn(2, LENGTH, 10)
    wide = copy.deepcopy(layer).double()
    expected = results(wide, x.double(), call=functools.partial(_written_out, wide, ways, factor))
    assert all(grad.any() for grad in expected.values())
    assert not differences(results(layer, x), expected, 1e-4)
    with all_plain():
        assert not differences(results(layer, x), expected, 1e-4)


def test_no_direction_is_a_copy():
    layer, x = Mamba(10, 3, bimamba_type="v3", nslices=3), torch.randn(2, LENGTH, 10)
    with torch.profiler.profile() as profile:
        results(layer, x)
    assert not {e.name for e in profile.events()} & {"aten::flip", "aten::convolution"}


def test_a_fork_sets_only_the_defaults():
    for fork, kind in ("videomamba", "v2"), ("segmamba", "v3"), ("vim", "none"), (None, "none"):
        sf.compat.install(fork)
        from mamba_ssm import Mamba, __version__

        assert Mamba(4).bimamba_type == kind and __version__[0] == "12"[fork is None]
        assert Mamba(4, bimamba=False).bimamba_type == "none"
    with pytest.raises(ValueError, match="fork must be one of"):
        sf.compat.install("2dmamba")
    with pytest.raises(ValueError, match="slices must divide L = 7, got 5"):
        Mamba(4, bimamba_type="v3")(torch.ones(1, 7, 4))


def test_the_inner_functions():
    from mamba_ssm.ops import selective_scan_interface as ops

    one, two = (enliven(Mamba(10, 3, bimamba_type=kind)) for kind in ("none", "v1"))
    x = torch.randn(2, LENGTH, 10)

    def arguments(m):
        first = m.in_proj(x).mT.contiguous(), m.conv1d.weight, m.conv1d.bias
        return *first, m.x_proj.weight, m.dt_proj.weight

    rest = -one.A_log.exp(), None, None, one.D, one.dt_proj.bias
    assert_close(ops.mamba_inner_fn(*arguments(one), one.out_proj.weight, None, *rest), one(x))
    assert_close(one.out_proj(ops.mamba_inner_fn_no_out_proj(*arguments(one), *rest).mT), one(x))
    rates, last = (
        (-two.A_log.exp(), -two.A_b_log.exp()),
        {"D": two.D, "delta_bias": two.dt_proj.bias},
    )
    found = ops.bimamba_inner_fn(*arguments(two), two.out_proj.weight, None, *rates, **last)
    assert_close(found, two(x))


@pytest.mark.parametrize("pieces", [[1] * LENGTH, [2, 1, 6, 3]], ids=["steps", "runs"])
def test_a_stream_equals_one_pass(pieces):
    from mamba_ssm.utils.generation import InferenceParams

    layer, x = enliven(Mamba(10, 3, layer_idx=7)), torch.randn(2, LENGTH, 10)
    states = layer.allocate_inference_cache(2, LENGTH)
    assert_close(
        torch.cat([layer.step(part, *states)[0] for part in x.split(pieces, 1)], 1), layer(x)
    )
    cache = InferenceParams(LENGTH, 2)
    for _ in range(2):
        outputs = []
        for part in x.split(pieces, 1):
            outputs.append(layer(part, inference_params=cache))
            cache.seqlen_offset += part.shape[1]
        assert_close(torch.cat(outputs, 1), layer(x))
        cache.reset(LENGTH, 2)
    with pytest.raises(ValueError, match="cannot be scanned backwards"):
        Mamba(10, 3, bimamba=True).step(x, *states)


@pytest.mark.parametrize("fused", [False, True])
def test_blocks(fused):
    from mamba_ssm.modules import block, mamba_simple

    x, residual = torch.randn(2, 2, 5, 8)
    first = mamba_simple.Block(8, Mamba, fused_add_norm=fused)
    second = block.Block(8, Mamba, lambda d: nn.Linear(d, d), fused_add_norm=fused)
    assert [name for name, _ in first.named_children()] == ["mixer", "norm"]
    y, total = first(x, residual)
    assert total.equal(x + residual)
    assert_close(y, first.mixer(F.layer_norm(total, [8])))
    y, total = second(x)
    assert_close(total, x + second.mixer(F.layer_norm(x, [8])))
    assert_close(y, second.mlp(F.layer_norm(total, [8])))
    first.residual_in_fp32 = True
    assert [t.dtype for t in first.bfloat16()(x.bfloat16())] == [torch.bfloat16, torch.float32]


def test_init_weights():
    from mamba_ssm.models.mixer_seq_simple import _init_weights

    layer = Mamba(32, bias=True).apply(functools.partial(_init_weights, n_layer=4))
    assert layer.out_proj.weight.abs().max().item() == pytest.approx(1 / 16, rel=0.01)
    assert layer.dt_proj.bias.all() and not layer.in_proj.bias.any()


def test_names_for_text_say_so_when_called():
    from mamba_ssm import MambaLMHeadModel
    from mamba_ssm.utils.generation import GenerationMixin
    from mamba_ssm.utils.hf import load_config_hf

    for function in (GenerationMixin().generate, load_config_hf, MambaLMHeadModel):
        with pytest.raises(NotImplementedError, match="for generating text"):
            function("any")


def test_spatial_mambas_scan_returns_every_state():
    import selective_scan_cuda_oflex_rh as extension

    given = [*torch.randn(2, 2, 4, 6), -torch.rand(4, 3), torch.randn(2, 1, 3, 6), torch.randn(4)]
    u, delta, A, B, bias = leaves = [t.double().requires_grad_() for t in given]
    steps, h, states = F.softplus(delta + bias[:, None])[:, :, None], 0, []
    for t in range(6):
        h = torch.exp(steps[..., t] * A) * h + steps[..., t] * B[..., t] * u[..., t, None]
        states.append(h)
    arguments = *given[:4], None, given[4]
    out, last = extension.fwd(*arguments, True, 1, True)
    assert_close(out, torch.stack(states, 3))
    assert_close(last[:, :, -1, 1::2], h)
    dout = torch.randn_like(out)
    *grads, of_D, of_bias = extension.bwd(*arguments, dout, last, True, 1)
    expected = torch.autograd.grad(torch.stack(states, 3), leaves, dout.double())
    assert of_D is None
    for found, exact in zip([*grads, of_bias], expected, strict=True):
        assert_close(found, exact)


def test_spatial_mambas_convolution_repeats_the_border():
    from Dwconv.dwconv_layer import DwConv2d

    layer, x = enliven(DwConv2d(3, (5, 3), (2, 1))), torch.randn(2, 3, 4, 6)
    plain = nn.Conv2d(3, 3, (5, 3), padding=(2, 1), groups=3, padding_mode="replicate")
    plain.load_state_dict(layer.state_dict())
    assert_close(layer(x), plain(x))
