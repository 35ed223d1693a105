import numpy as np
import pytest
import torch

import scanfuse as sf
from scanfuse.measure import samples
from tests.support import (
    NARROW_OPERANDS,
    assert_close,
    assert_matches,
    assert_narrow_products_match,
    changed,
)


@pytest.mark.parametrize("size", [(2, 2), (4, 6), (7, 11), (13, 8), (15, 14), (1, 1511)], ids=str)
def test_even_odd_and_prime_sizes(variant, size):
    assert_matches(variant, samples.fourier_unit((1, 3, *size), bias=False))


@pytest.mark.large
@pytest.mark.parametrize("size", [(48, 48), (339, 34), (256, 250), (49, 121), (163, 326)], ids=str)
def test_larger_transforms(variant, size):
    assert_matches(variant, samples.fourier_unit((1, 3, *size)))


@pytest.mark.large
@pytest.mark.kernels_only
def test_a_side_with_two_large_prime_factors(variant):
    call = samples.fourier_unit((1, 1, 1, 163 * 167))
    assert_matches(variant, call)


@pytest.mark.large
@pytest.mark.parametrize("batch", [2, 3, 37])
def test_many_small_items(variant, batch):
    assert_matches(variant, samples.fourier_unit((batch, 9, 21, 10), 5))


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 40), (37, 2)])
def test_other_output_widths(variant, inputs, outputs):
    assert_matches(variant, samples.fourier_unit((2, inputs, 4, 5), outputs))


@pytest.mark.large
@pytest.mark.parametrize("size", [(48, 48), (17, 23)], ids=str)
def test_float16_at_any_size(variant, size):
    call = changed(samples.fourier_unit((1, 4, *size)), torch.Tensor.half)
    assert_matches(variant, call, outputs=5e-4, gradients=2e-3)


@pytest.mark.parametrize("width", [6, 7])
def test_against_a_full_complex_transform(variant, width):
    """The real part of a complex inverse needs no rule for a spectrum that is not Hermitian."""
    x, weight = torch.randn(1, 2, 5, width), torch.randn(4, 4)
    half = np.fft.fft2(x[0].double().numpy(), norm="ortho")[..., : width // 2 + 1]
    parts = np.stack([half.real, half.imag], 1).reshape(4, 5, -1)
    mixed = np.einsum("oi,ihw->ohw", weight.double().numpy(), parts).clip(0)
    half = mixed[0::2] + 1j * mixed[1::2]
    half[..., 1 : (width + 1) // 2] *= 2
    expected = np.fft.ifft2(half, s=(5, width), axes=(1, 2), norm="ortho").real
    found = sf.fourier_unit(x.to(variant.device), weight[..., None, None].to(variant.device))
    assert_close(found[0], torch.from_numpy(expected))


@pytest.mark.kernels_only
@NARROW_OPERANDS
@pytest.mark.parametrize("draw", [samples.fourier_unit, samples.fft_conv_block])
def test_narrow_products_err_at_most_twice_as_much(variant, draw, operands):
    assert_narrow_products_match(variant, draw((1, 128, 3, 4)), operands)


def test_a_block_over_several_tiles(variant):
    """Of pixels, of frequencies and of the gate's channels."""
    assert_matches(variant, samples.fft_conv_block((2, 30, 9, 31)))


@pytest.mark.kernels_only
def test_a_block_too_wide_for_the_3x3_kernel(variant):
    assert_matches(variant, samples.fft_conv_block((1, 70, 3, 4)))


def test_a_spectrum_beyond_the_range_of_float16(variant):
    x = torch.full((1, 1, 40, 40), 3000.0, dtype=torch.float16, device=variant.device)
    assert_close(sf.fourier_unit(x, torch.eye(2).to(x)), x, 1e-3)
