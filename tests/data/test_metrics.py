import numpy as np
import pytest
import torch

from scanfuse.data.metrics import Protocol
from tests.pictures import scene

color, metrics = (pytest.importorskip(f"skimage.{name}") for name in ("color", "metrics"))


@pytest.mark.parametrize("protocol", [Protocol(True, 3), Protocol(False, 0)], ids=str)
def test_scores_equal_scikit_images(protocol):
    reference = scene(40, 50) / 255
    image = (reference + np.random.default_rng(0).normal(0, 0.05, reference.shape)).clip(0, 1)
    found = protocol.scores(
        *(torch.from_numpy(a).permute(2, 0, 1)[None] for a in (image, reference))
    )
    if protocol.luma:
        image, reference = (color.rgb2ycbcr(a)[3:-3, 3:-3, :1] / 255 for a in (image, reference))
    settings = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 2}
    expected = {
        "psnr": metrics.peak_signal_noise_ratio(reference, image, data_range=1),
        "ssim": metrics.structural_similarity(reference, image, data_range=1, **settings),
        "ncc": np.corrcoef(image.ravel(), reference.ravel())[0, 1],
        "nae": np.abs(image - reference).sum() / reference.sum(),
    }
    assert found == pytest.approx(expected, rel=1e-9)


def test_too_small_an_image_is_refused():
    with pytest.raises(ValueError, match="at least 19x19"):
        Protocol(True, 4).scores(torch.ones(3, 18, 30), torch.ones(3, 18, 30))
