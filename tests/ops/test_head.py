import math
from fractions import Fraction

import pytest
import torch

import scanfuse as sf
from scanfuse.dispatch.registry import OPS
from scanfuse.measure import check, samples
from scanfuse.ops.head import inputs, stages
from tests.ops.recording import registered_calls
from tests.support import (
    NARROW_OPERANDS,
    assert_close,
    assert_matches,
    assert_narrow_products_match,
    changed,
    needs,
    poisoned_memory,
)

FEW = (1, 5, 3, 4)


def assert_output_matches(variant, call):
    with poisoned_memory():
        (found,) = changed(needs(variant, call), lambda t: t.to(variant.device)).run()
    assert_close(found, changed(call, torch.Tensor.double).run()[0])


@pytest.mark.parametrize("scale", [0.4, 1, (1.5, 4)], ids=str)
def test_any_scale(variant, scale):
    assert_matches(variant, needs(variant, samples.streamed_head(FEW, scale)))


@pytest.mark.large
def test_a_large_scale(variant):
    assert_matches(variant, needs(variant, samples.streamed_head(FEW, 30)))


@pytest.mark.parametrize(("scale", "budget"), [(1.5, 1), (3.4, 1), (7, 150_000)])
def test_bands_under_a_budget(variant, scale, budget):
    assert_output_matches(variant, samples.streamed_head((1, 5, 3, 3), scale, budget=budget))


def test_gradients_in_bands(variant):
    assert_matches(variant, needs(variant, samples.streamed_head((2, 4, 2, 3), 1, budget=1)))


@pytest.mark.parametrize("budget", [1, 200_000, 1 << 30])
def test_without_a_kernel_under_any_budget(budget, monkeypatch):
    monkeypatch.setattr(sf.backends, "choose", lambda *_, **__: "reference")
    assert_matches(check.Variant("cpu"), samples.streamed_head(budget=budget))


@pytest.mark.parametrize(("width", "heads"), [(6, 3), (40, 2), (80, 2), (80, 5), (70, 1)])
def test_any_depth_and_number_of_heads(variant, width, heads):
    assert_output_matches(variant, samples.streamed_head(FEW, width=width, heads=heads))
    assert_matches(variant, needs(variant, samples.head_at_queries(FEW, 9, width, heads)))


@pytest.mark.kernels_only
@NARROW_OPERANDS
def test_narrow_products_err_at_most_twice_as_much(variant, operands):
    assert_narrow_products_match(variant, samples.streamed_head(FEW, width=32), operands)
    call = samples.head_at_queries((1, 32, 3, 4), width=128, heads=8)
    assert_narrow_products_match(variant, call, operands)


@pytest.mark.large
@pytest.mark.kernels_only
@NARROW_OPERANDS
def test_narrow_products_at_the_published_width(variant, operands):
    call = samples.streamed_head((1, 64, 5, 6), 4, width=256, heads=16)
    assert_narrow_products_match(variant, call, operands)


def test_an_axis_of_millions_of_cells(variant):
    """There the rule's nudge of 5e-7 per cell moves a pixel by a whole cell."""
    features, sizes = torch.randn(1, 1, 1, 2_500_001), torch.tensor([[3, 9_000_007]])
    y, x = torch.tensor([[[0, 1, 2, 2]]]), torch.tensor([[[0, 4_000_001, 8_999_999, 9_000_006]]])
    expected = inputs._in_pytorch(features.double(), y, x, sizes)
    given = [t.to(variant.device) for t in (features, y, x, sizes)]
    found = inputs.head_inputs(stages.choose_route(given[0]), *given)
    assert_close(found[:, :11], expected)
    assert not found[:, 11:].any()
    t = Fraction(2 * 4_000_001 + 1, 2) * 2_500_001 / 9_000_007
    cell = math.floor(t - Fraction(1, 2) + Fraction(5 * 2_500_001, 10**7))
    assert found[0, 6, 0, 1].item() == pytest.approx(2 * (t - cell - Fraction(1, 2)))


def test_a_pixel_outside_the_output_reads_the_nearest_cell(variant):
    """On a GPU the model's check of its queries runs beside this, and cannot stop it."""
    features, sizes = torch.arange(1.0, 7).view(1, 1, 2, 3), torch.tensor([[4, 6]])
    y, x = torch.tensor([[[-9, 10**9]]]), torch.tensor([[[10**9, -9]]])
    given = [t.to(variant.device) for t in (features, y, x, sizes)]
    found = inputs.head_inputs(stages.choose_route(given[0]), *given)
    assert_close(found[0, :4, 0].sum(0), torch.tensor([3.0, 4.0]))


@pytest.mark.kernels_only
def test_the_ops_that_only_a_gpu_has(variant):
    """Queries reach them all, and each checks its own arguments."""
    call = samples.head_at_queries(FEW, 4)
    call.family = "stage_gelu"
    needs(variant, call)
    found = dict(registered_calls(lambda: check.results(call, lambda t: t.to(variant.device))))
    own = [name for name in OPS if name.startswith(("stage_", "head_inputs"))]
    for overload in (OPS[name].overload for name in own):
        arguments = found[overload]
        for i in (i for i, argument in enumerate(arguments) if torch.is_tensor(argument)):
            for wrong in (arguments[i].to(torch.int16), arguments[i][None]):
                with pytest.raises((ValueError, TypeError), match=" must "):
                    overload(*arguments[:i], wrong, *arguments[i + 1 :])


@pytest.mark.parametrize(("cells", "outputs"), [(7, 21), (48, 96), (2**21 + 1, 2**23 + 4)])
def test_pixels_on_the_edge_of_a_cell(variant, cells, outputs):
    features, sizes = torch.randn(1, 1, 1, cells), torch.tensor([[2, outputs]])
    x = torch.cat([torch.arange(21), outputs - 1 - torch.arange(21)]).view(1, 1, -1)
    places = torch.zeros_like(x), x, sizes
    given = [t.to(variant.device) for t in (features, *places)]
    found = inputs.head_inputs(stages.choose_route(given[0]), *given)
    assert_close(found[:, :11], inputs._in_pytorch(features.double(), *places))
