"""The CPU's bfloat16 products. A machine without the instruction runs their portable form."""

import dataclasses
from pathlib import Path

import pytest
import torch

from scanfuse.backends import cpu
from scanfuse.measure import check, samples
from scanfuse.ops.conv.pointwise import pointwise
from tests.oracle import Oracle
from tests.support import changed, poisoned_memory

pytestmark = pytest.mark.kernels_only
DRAWS = {
    "ffn": lambda: samples.gated_ffn((2, 21, 5, 70), outputs=19),
    "wide ffn": lambda: samples.gated_ffn((1, 128, 6, 7), 340, 128),
    "depthwise": lambda: samples.depthwise_silu((2, 21, 5, 7)),
    "pointwise": lambda: samples.pointwise((2, 67, 9, 13), 131),
    "norm and gate": lambda: samples.norm_gate((2, 21, 9, 13)),
    "modulator": lambda: samples.modulate((1, 128, 6, 9), 8, residual=False),
    "fft conv": lambda: samples.fft_conv_block((1, 30, 6, 7)),
    "head": lambda: samples.streamed_head((1, 64, 5, 6), 4, width=64, heads=4),
}


@pytest.fixture
def pairs(variant, monkeypatch):
    if variant.backend != "cpu":
        pytest.skip("for the CPU's kernels")
    kind = type(cpu.bind(lambda *_: "float32"))
    if (
        variant.instruction_set == "avx512"
        and "avx512_bf16" not in Path("/proc/cpuinfo").read_text()
    ):
        pytest.skip("this CPU does not multiply pairs")
    return lambda is_on: monkeypatch.setattr(kind, "has_pair_dot", is_on)


def _under_autocast(call):
    return dataclasses.replace(call, function=torch.autocast("cpu", torch.bfloat16)(call.function))


@pytest.mark.parametrize("autocast", [True, False], ids=["autocast", "bfloat16"])
@pytest.mark.parametrize("name", DRAWS)
def test_they_err_at_most_twice_as_much_as_plain_ones(pairs, name, autocast):
    call = DRAWS[name]() if autocast else changed(DRAWS[name](), torch.Tensor.bfloat16)
    results = []
    for is_on in (True, False):
        pairs(is_on)
        with poisoned_memory():
            results.append(check.results(_under_autocast(call) if autocast else call))
    narrow, wide = results
    oracle = Oracle(call, eps=torch.finfo(torch.bfloat16).eps)
    assert not oracle.faults(narrow, call.tolerance, [torch.bfloat16])
    assert not autocast or not narrow["output 0"].equal(wide["output 0"])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_other_types_keep_float32_products(pairs, dtype):
    call = changed(DRAWS["ffn"](), lambda t: t.to(dtype))
    pairs(False)
    expected = call.run()[0]
    pairs(True)
    assert call.run()[0].equal(expected)


def test_operands_are_rounded_to_the_nearest_and_a_nan_stays_in_its_pixel(pairs):
    pairs(True)
    x = torch.randn(1, 3, 5, 37).movedim(3, 1)
    x[0, 36, 1, 1] = torch.nan
    weight = torch.randn(9, 37)
    with torch.autocast("cpu", torch.bfloat16):
        found = pointwise(x, weight)
    exact = torch.einsum("oc,bchw->bohw", weight.bfloat16().double(), x.bfloat16().double())
    torch.testing.assert_close(found, exact.float(), equal_nan=True)
