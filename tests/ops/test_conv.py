"""The gated FFN and the internal ops, at widths that take their other paths."""

import pytest
import torch

from scanfuse.measure import samples
from scanfuse.ops.conv import resample
from tests.support import assert_matches, needs


@pytest.mark.parametrize(
    "settings", [{"normed": False}, {"outputs": 7}, {"hidden": 1}, {"hidden": 70}], ids=str
)
@pytest.mark.parametrize("channels", [5, 66])
def test_gated_ffn(variant, channels, settings):
    assert_matches(variant, needs(variant, samples.gated_ffn((1, channels, 7, 15), **settings)))


@pytest.mark.parametrize("draw", [samples.gated_ffn, samples.depthwise_silu])
def test_items_across_strips_and_walks(variant, draw):
    """On a GPU, the third item lies in two strips, and a program goes from one into the next."""
    assert_matches(variant, needs(variant, draw((3, 5, 8, 12), 5)))


@pytest.mark.large
@pytest.mark.parametrize("width", [1, 5, 24, 25])
@pytest.mark.parametrize("draw", [samples.gated_ffn, samples.depthwise_silu])
def test_narrow_maps_in_runs_of_rows(variant, draw, width):
    assert_matches(variant, needs(variant, draw((3, 40, 71, width))))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("size", [(3, 5), (1, 64), (5, 13), (30, 33), (40, 50)], ids=str)
def test_a_wide_convolution_on_few_patches_or_many(variant, size, layout):
    call = needs(variant, samples.conv3x3((1, 75, *size), outputs=90))
    call.tensors["weight"] = call.tensors["weight"].contiguous(memory_format=layout)
    assert_matches(variant, call)


@pytest.mark.parametrize("frozen", [["x"], ["weight"], ["weight", "bias"]], ids=str)
def test_a_convolution_with_frozen_parts(variant, frozen):
    call = needs(variant, samples.conv3x3())
    fixed, inner = {name: call.tensors.pop(name) for name in frozen}, call.function
    call.function = lambda **t: inner(**t, **{n: f.to(t["residual"]) for n, f in fixed.items()})
    assert_matches(variant, call)


def test_rms_norm(variant):
    assert_matches(variant, needs(variant, samples.channel_norm(centred=False)))


def test_a_wide_gate(variant):
    assert_matches(variant, needs(variant, samples.norm_gate((1, 130, 2, 3), wide=70)))


@pytest.mark.parametrize("size", [(2, 2), (6, 10)], ids=str)
def test_folded_first_and_last_convolutions(variant, size):
    def run(x, **weights):
        first, second, third, fourth = zip(*[iter(weights.values())] * 2, strict=True)
        return resample.up_then_conv(resample.conv_then_down(x, first, second), third, fourth)

    shapes = (5, 3, 3, 3), (5,), (6, 20, 1, 1), (6,), (16, 6, 1, 1), (16,), (3, 4, 3, 3), (3,)
    tensors = {
        "x": torch.randn(2, 3, *size),
        **{f"w{i}": torch.randn(s) for i, s in enumerate(shapes)},
    }
    assert_matches(variant, samples.Call("conv3x3", run, tensors))
