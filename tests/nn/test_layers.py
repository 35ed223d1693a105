import copy

import pytest
import torch
import torch.nn.functional as F

import scanfuse as sf
from scanfuse.compat.mamba import Mamba
from tests.nn.subjects import all_plain, differences, enliven, results
from tests.support import assert_close


def test_ss2d_starts_from_the_published_values():
    layer = sf.nn.SS2D(40, d_state=5)
    assert_close(layer.A_logs.exp(), torch.arange(1.0, 6).expand(320, 5))
    steps = F.softplus(layer.dt_projs_bias)
    assert 0.00099 < steps.min() < 0.0015 and 0.07 < steps.max() < 0.1001
    assert 0.5 < layer.dt_projs_weight.abs().max() <= 3**-0.5
    assert layer.Ds.eq(1).all()


@pytest.mark.parametrize(
    "settings", [{"d_conv": 5}, {"bias": True, "conv_bias": False, "expand": 1.2}], ids=str
)
def test_ss2d_settings(settings):
    layer, x = sf.nn.SS2D(10, **settings), torch.randn(2, 4, 7, 10)
    assert_close(layer(x), layer.double()(x.double()))


@pytest.mark.large
@pytest.mark.parametrize("halved", [False, True])
def test_ss2d_is_finite_on_large_float16_inputs(variant, halved):
    layer = sf.nn.SS2D(16).to(variant.device)
    x = 100 * torch.randn(1, 12, 12, 16, device=variant.device)
    expected = layer(x)
    with torch.autocast(variant.device, torch.float16):
        assert_close(layer(x.half() if halved else x), expected, 0.02)


@pytest.mark.parametrize("mixed", [False, True])
def test_a_hooked_ss2d_is_finite_on_large_float16_inputs(mixed):
    layer, x = sf.nn.SS2D(16), 100 * torch.randn(1, 12, 12, 16)
    expected = layer(x)
    assert layer.inspect(x).y.sum(1).abs().max() > torch.finfo(torch.float16).max
    with torch.autocast("cpu", torch.float16, mixed):
        layer = layer if mixed else layer.half()
        assert_close(layer(x.half()), expected, 0.02)
        with all_plain():
            assert_close(layer(x.half()), expected, 0.02)


def test_ss2d_takes_mambairs_keywords_and_names_any_other():
    layer = sf.nn.SS2D(d_model=8, d_state=4, expand=1.5, dropout=0, input_resolution=(64, 64))
    with pytest.raises(TypeError, match="ssm_ratio"):
        sf.nn.SS2D(16, ssm_ratio=1)
    with pytest.raises(TypeError, match="residual"):
        layer(x := torch.ones(1, 3, 4, 8), residual=x)
    with pytest.raises(ValueError, match=r"orders must have shape \(4, 12\) or \(1, 4, 12\)"):
        layer(x, orders=sf.orders.snake(3, 4)[:2])


def test_ss2d_scans_in_the_orders_given():
    """With a 1×1 convolution, another order is the same as moving the pixels."""
    layer, x = enliven(sf.nn.SS2D(8, 3, d_conv=1)), torch.randn(2, 5, 7, 8)
    moves = torch.randperm(35)
    orders = moves[sf.reference.scan.four_directions(5, 7, "cpu")]

    def moved(x):
        y = layer(x.flatten(1, 2)[:, moves].view_as(x))
        return y.flatten(1, 2)[:, moves.argsort()].view_as(x)

    expected = results(layer, x, call=moved)
    assert not differences(results(layer, x, {"orders": orders}), expected)
    with all_plain():
        assert not differences(results(layer, x, {"orders": orders.expand(2, 4, 35)}), expected)
    assert "output" in differences(results(layer, x), expected)


def _step_by_step(layer, x, orders):
    """Δ, B, C and y, each (batch, K, channels, H·W), from the recurrence as it is written."""
    u = F.silu(layer.conv2d(layer.in_proj(x).chunk(2, -1)[0].movedim(-1, 1))).flatten(2)
    r, B, C = (layer.x_proj_weight @ u[:, None]).split([1, 3, 3], 2)
    delta = F.softplus(layer.dt_projs_weight @ r + layer.dt_projs_bias[..., None])
    y = layer.Ds.view(4, -1, 1) * u[:, None]
    for k, (order, A) in enumerate(
        zip(orders, -layer.A_logs.exp().unflatten(0, (4, -1)), strict=True)
    ):
        h = 0
        for p in order:
            step = delta[:, k, :, p, None]
            h = (step * A).exp() * h + step * B[:, k, None, :, p] * u[:, :, p, None]
            y[:, k, :, p] += (h * C[:, k, None, :, p]).sum(2)
    return delta, B, C, y


@pytest.mark.one_per_backend
@pytest.mark.parametrize("custom", [False, True])
def test_inspect(variant, custom):
    layer, x = enliven(sf.nn.SS2D(4, 3)), torch.randn(2, 3, 4, 4)
    orders = sf.orders.snake(3, 4) if custom else sf.reference.scan.four_directions(3, 4, "cpu")
    exact = copy.deepcopy(layer).double()
    steps = _step_by_step(exact, x.double(), orders)
    expected = results(
        exact, x.double(), call=lambda x: torch.cat(_step_by_step(exact, x, orders), 2)
    )
    layer, x = layer.to(variant.device), x.to(variant.device)
    given = orders.to(variant.device) if custom else None
    for value, step in zip(layer.inspect(x, given), steps, strict=True):
        assert_close(value, step.unflatten(3, (3, 4)))
    found = results(layer, x, call=lambda x: torch.cat(layer.inspect(x, given), 2).flatten(3))
    assert not differences(found, expected, 1e-4)


@pytest.mark.parametrize("kind", [sf.nn.SS2D, sf.nn.ClusterScan, Mamba])
def test_the_scans_constants_are_float32_under_any_default(kind, request):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.bfloat16)
    layer = kind(8)
    logs, skips = (layer.A_log, layer.D) if kind is Mamba else (layer.A_logs, layer.Ds)
    assert logs.dtype == skips.dtype == torch.float32
    assert_close(logs[0].exp(), torch.arange(1, logs.shape[1] + 1, dtype=torch.float32))
    assert (
        layer(torch.randn(2, 8, 8) if kind is Mamba else torch.randn(2, 8, 8, 8)).isfinite().all()
    )


@pytest.mark.parametrize("kind", [sf.nn.SS2D, Mamba])
def test_large_initial_steps(kind):
    layer = kind(64, dt_min=50, dt_max=100)
    steps = F.softplus(layer.dt_proj.bias if kind is Mamba else layer.dt_projs_bias)
    assert 50 <= steps.min() < 55 and 90 < steps.max() <= 100
    with pytest.raises(ValueError, match="dt_min and dt_max"):
        kind(8, dt_min=0)


@pytest.mark.parametrize("assignment", ["hard", "soft"])
def test_sampled_anchors_are_random_only_in_training(assignment):
    layer = sf.nn.ClusterScan(8, assignment=assignment, anchors="sampled")
    x = torch.randn(1, 8, 12, 12)
    assert not layer(x).equal(layer(x))
    layer.eval()
    assert layer(x).equal(layer(x))
    assert_close(layer(x), layer.double()(x.double()))


def test_soft_scores_stay_sharp_on_a_larger_map():
    layer = sf.nn.ClusterScan(8, assignment="soft")
    x = F.interpolate(torch.randn(1, 8, 4, 4), scale_factor=16)
    spreads = [
        layer(F.interpolate(x, scale_factor=s), return_assignment=True)[1].scores.std()
        for s in (1, 6)
    ]
    assert spreads[1].item() == pytest.approx(spreads[0].item(), rel=0.2)


@pytest.mark.parametrize(
    "kind",
    [
        sf.nn.ClusterScan,
        sf.nn.FFTConv,
        sf.nn.FourierUnit,
        sf.nn.GatedFFN,
        sf.nn.SpatialChannelModulator,
    ],
)
def test_the_wrong_width_is_named(kind):
    with pytest.raises(
        ValueError, match=r"x must have shape \(batch, 8, H, W\), got \(1, 6, 4, 4\)"
    ):
        kind(8)(torch.ones(1, 6, 4, 4))
