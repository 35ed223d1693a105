"""The gated FFN and the internal ops, at widths that take their other paths."""

import pytest
import torch

from scanfuse.dispatch import precision
from scanfuse.measure import check, samples
from scanfuse.measure.samples.conv import up_and_down
from scanfuse.ops.conv import resample
from tests.oracle import TF32_EPS, Oracle
from tests.support import assert_matches, changed, needs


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


@pytest.mark.parametrize("folded", [False, True])
@pytest.mark.parametrize("shape", [(2, 6, 1, 1), (1, 48, 3, 5)], ids=str)
def test_changes_of_resolution(variant, shape, folded):
    """On every back end, as those without these kernels use their others."""
    assert_matches(variant, up_and_down(shape, 33 if shape[1] > 6 else 3, folded))


def test_the_last_convolution_crops_to_its_residual(variant):
    def run(x, image, up, up_bias, last, last_bias, **_):
        return resample.up_then_conv(x, (up, up_bias), (last, last_bias), image[:, :, :-3, :-1])

    tensors = up_and_down((2, 6, 4, 5), folded=True).tensors
    used = {name: t for name, t in tensors.items() if not name.startswith(("down", "first"))}
    assert_matches(variant, samples.Call("grow", run, used))


def _without(call, name):
    call.tensors[name].zero_()
    return call


NO_RESIDUAL = {
    "ffn, 32 wide": lambda: samples.gated_ffn((1, 32, 2, 24), 30, outputs=32),
    "ffn, 128 wide": lambda: samples.gated_ffn((1, 128, 2, 24), 30, outputs=128),
    "silu": lambda: samples.depthwise_silu((1, 128, 2, 24), 64),
    "gate": lambda: _without(samples.norm_gate((1, 128, 4, 8), 32), "residual"),
    "1×1": lambda: _without(samples.pointwise((1, 125, 4, 8), 64), "residual"),
    "3×3": lambda: _without(samples.conv3x3((1, 16, 4, 8), 32), "residual"),
    "up and down": lambda: _without(up_and_down((1, 16, 4, 8), folded=True), "image"),
}


@pytest.mark.kernels_only
@pytest.mark.parametrize(
    "operands",
    ["tf32", torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.matrix)],
    ids=str,
)
@pytest.mark.parametrize("name", NO_RESIDUAL)
def test_narrow_products_err_at_most_twice_as_much(variant, name, operands, monkeypatch):
    """Cut operands would also shrink the FFN's result, by 0.2%."""
    if variant.backend != "triton":
        pytest.skip("only Triton narrows these products")
    call, eps = NO_RESIDUAL[name](), TF32_EPS
    if operands == "tf32":
        monkeypatch.setattr(precision, "operands", lambda *_: "tf32")
    else:
        call, eps = changed(call, lambda t: t.to(operands)), torch.finfo(operands).eps
    found, oracle = check.results(call, lambda t: t.to(variant.device)), Oracle(call, eps=eps)
    assert not oracle.faults(found, call.tolerance, [operands])
    y, exact = found["output 0"].cpu(), oracle.exact["output 0"]
    assert check.relative_error(y, exact) > eps / 20
    assert abs((y * exact).sum() / exact.square().sum() - 1) < eps / 4
