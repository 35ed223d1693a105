import pytest
import torch
import torch.nn.functional as F

import scanfuse as sf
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
