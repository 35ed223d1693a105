import pytest
import torch

from scanfuse.measure import samples
from tests.support import NARROW_OPERANDS, assert_matches, assert_narrow_products_match, needs


def test_a_map_in_several_parts(variant):
    assert_matches(variant, needs(variant, samples.modulate((2, 3, 30, 37), 1, residual=False)))


def test_more_parts_and_hidden_units_than_a_tile_has_rows(variant, monkeypatch):
    if variant.backend == "triton":
        monkeypatch.setattr("scanfuse._triton.modulator.TILE", 64)
    assert_matches(variant, needs(variant, samples.modulate((1, 7, 6, 7), 6, residual=False)))


@pytest.mark.parametrize("shift", [0, -5], ids=["mixed", "negative"])
def test_values_that_tie_share_a_maximums_gradient(variant, shift):
    call = needs(variant, samples.modulate((2, 5, 6, 7), 4, residual=False))
    call.tensors["x"] = torch.randint_like(call.tensors["x"], -1, 2) + shift
    assert_matches(variant, call)


@pytest.mark.kernels_only
@NARROW_OPERANDS
def test_narrow_products_err_at_most_twice_as_much(variant, operands):
    call = samples.modulate((1, 128, 6, 9), 8, residual=False)
    assert_narrow_products_match(variant, call, operands)
