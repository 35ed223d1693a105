import numpy as np
import pytest
import torch

from scanfuse.data.degradations import Degradation
from scanfuse.data.pixels import as_samples, as_tensor
from tests.pictures import load, save, scene


def _degraded(image, seed=0, **amounts):
    return Degradation(**amounts)(image, np.random.default_rng(seed))


@pytest.mark.parametrize("chroma", ["4:2:0", "4:2:2", "4:4:4"])
def test_jpeg_is_what_a_file_gives(tmp_path, chroma):
    expected = load(save(tmp_path / "a.jpg", scene(), quality=40, subsampling=chroma))
    result = _degraded(as_tensor(scene()), jpeg=40, chroma=chroma)
    assert np.array_equal(as_samples(result, np.uint8), expected)


def test_noise_and_blur_have_their_sigma():
    noisy = _degraded(torch.full((1, 3, 99, 99), 0.5), noise=10)
    assert 255 * noisy.std() == pytest.approx(10, rel=0.02)
    point = torch.zeros(1, 1, 21, 21)
    point[..., 10, 10] = 1
    spread = _degraded(point, blur=1.5)[0, 0]
    assert spread.sum() == pytest.approx(1) and torch.allclose(spread, spread.T)
    assert spread.sum(0) @ torch.arange(-10.0, 11).square() == pytest.approx(1.5**2, rel=0.01)


def test_ranges_and_chances_follow_the_seed():
    flat = torch.full((1, 3, 32, 32), 0.5)
    first, again = ([_degraded(flat, s, noise="4-12@0.25") for s in range(200)] for _ in range(2))
    assert all(map(torch.equal, first, again))
    sigmas = [255 * image.std() for image in first if not image.equal(flat)]
    assert 35 < len(sigmas) < 65 and 3.8 < min(sigmas) < 5 and 11 < max(sigmas) < 12.5


@pytest.mark.parametrize(
    "amounts",
    [
        {"jpeg": 0},
        {"jpeg": "90-40"},
        {"noise": -1},
        {"blur": "1@2"},
        {"blur": "1,5"},
        {"chroma": 411},
    ],
    ids=str,
)
def test_mistakes_are_named(amounts):
    with pytest.raises(ValueError, match=f"{next(iter(amounts))} must be"):
        Degradation(**amounts)
