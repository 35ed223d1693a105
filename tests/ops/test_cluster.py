import pytest
import torch

import scanfuse as sf
from scanfuse.measure import samples
from scanfuse.ops.cluster import functions as cluster
from scanfuse.reference import cluster as reference
from tests.oracle import noting_choices
from tests.support import (
    NARROW_OPERANDS,
    assert_close,
    assert_matches,
    assert_narrow_products_match,
    changed,
)

ASSIGNMENTS = pytest.mark.parametrize("assignment", ["hard", "soft"])


@ASSIGNMENTS
@pytest.mark.parametrize(
    ("shape", "settings"),
    [
        ((1, 6, 9, 11), {"heads": 3, "depth": None}),
        ((1, 5, 7, 10), {"heads": 1, "fold": 3, "centroids": (1, 2)}),
        ((1, 5, 2, 9), {"fold": 3, "centroids": (1, 1)}),  # with empty regions
        ((1, 5, 8, 9), {"centroids": (8, 8), "depth": 9}),
        ((1, 70, 5, 7), {"heads": 1, "depth": 40, "centroids": (2, 3)}),
        ((1, 66, 3, 4), {"heads": 1, "depth": 65, "centroids": (1, 2)}),
        ((1, 132, 3, 4), {"depth": None, "centroids": (1, 2)}),
        ((1, 4, 33, 35), {"heads": 1}),  # in more than one part
        ((2, 4, 5, 7), {"heads": 1, "fold": 2, "centroids": (1, 2), "scale_alpha": True}),
        ((1, 5, 3, 4), {"centroids": (1, 2), "anchors": [[-0.5, 1e30], [1.5, -1e30]]}),
        ((1, 5, 9, 8), {"fold": 2, "centroids": (1, 3), "anchors": [[0, 0], [0.5, 0.9], [1, 0.3]]}),
    ],
    ids=str,
)
def test_settings(variant, assignment, shape, settings):
    settings = dict(settings, assignment=assignment)
    anchors = settings.pop("anchors", None)
    call = samples.clusters(shape, **settings, anchors=anchors and torch.tensor(anchors))
    assert_matches(variant, call)


@ASSIGNMENTS
@pytest.mark.parametrize("used", ["centroids", "scores"])
def test_one_result_alone_with_an_alpha_per_region(variant, assignment, used):
    def run(x, alpha, key):
        settings = {"key": (key, None), "heads": 2, "fold": 2, "assignment": assignment}
        centroids, (scores, _) = sf.cluster_aggregate(x, alpha, 0.2, **settings)
        return centroids if used == "centroids" else scores

    tensors = {"x": torch.randn(2, 4, 7, 9) + 0.5, "alpha": torch.tensor([2.0, -3.0, 1.0, 5.0])}
    assert_matches(
        variant, samples.Call("cluster", run, tensors | {"key": torch.randn(6, 4, 1, 1)})
    )


@pytest.mark.parametrize("lean", [2e-3, -2e-3])
def test_a_sum_of_cosines_near_zero_keeps_its_sign(variant, lean):
    """The second half of the pixels all but cancels the first."""
    half, positions = torch.randn(1, 3, 4, 5), torch.tensor([[0.0, 0.0], [0.3, 0.9]])
    call = samples.clusters(
        (1, 3, 8, 5), 1, None, centroids=(1, 2), assignment="soft", anchors=positions
    )
    call.tensors |= {"x": torch.cat([half, lean - half], 2), "alpha": torch.tensor(0.05)}
    assert_matches(variant, call)


@pytest.mark.parametrize("alpha", [-2.0, 0.0])
def test_the_first_largest_score_wins(variant, alpha):
    x = torch.randn(1, 4, 4, 6, device=variant.device)
    found = sf.cluster_aggregate(x, alpha, 0.0)[1]
    expected = sf.cluster_aggregate(x.cpu().double(), alpha, 0.0, backend="reference")[1]
    assert found.indices.cpu().equal(expected.indices)
    assert found.scores.shape == (1, 1, 4, 6)


@pytest.mark.parametrize("anchors", [None, [[0.1, 0.9]] * 6], ids=["pooled", "sampled"])
def test_anchors_with_the_same_pixels_tie(variant, anchors):
    """Each row of the grid has the same bins, so only the first can win."""
    settings = {"centroids": (3, 2), "anchors": anchors and torch.tensor(anchors)}
    with noting_choices() as choices:
        changed(samples.clusters((1, 9, 1, 20), **settings), lambda t: t.to(variant.device)).run()
    assert choices[0].unique().tolist() == ([0] if anchors else [0, 1])


@pytest.mark.kernels_only
@ASSIGNMENTS
@NARROW_OPERANDS
@pytest.mark.parametrize(("channels", "depth"), [(64, 64), (128, 32)])
def test_narrow_products_err_at_most_twice_as_much(variant, assignment, operands, channels, depth):
    """Diffusion has weights of its own, so that no result is rounded between the two ops."""

    def run(x, alpha, beta, key, key_bias, value, value_bias, weights):
        affine = {"key": (key, key_bias), "value": (value, value_bias)}
        centroids, found = cluster.cluster_aggregate(
            x, alpha, beta, **affine, assignment=assignment
        )
        return centroids, cluster.cluster_diffuse(weights, found)

    tensors = samples.clusters((1, channels, 6, 14), 1, depth, assignment=assignment).tensors
    tensors["weights"] = torch.randn(1, 1, 1, 4, channels)
    assert_narrow_products_match(variant, samples.Call("cluster", run, tensors), operands)


@pytest.mark.kernels_only
def test_a_small_gradient_survives_in_float16(variant):
    """Divided by the pixel count it is under float16's range, but alpha's is not."""
    x = (torch.rand(1, 3, 16, 16) * 1000).half()
    found = []
    for dtype, device in ((torch.float16, variant.device), (torch.float64, "cpu")):
        alpha = torch.tensor(3.0, device=device, requires_grad=True)
        with sf.use_backend("reference" if dtype == torch.float64 else variant.backend):
            y = sf.cluster_aggregate(x.to(device, dtype), alpha, 0.0)[0]
        found += torch.autograd.grad(y, alpha, torch.full_like(y, 2**-20))
    assert_close(*found, 1e-2)


@pytest.mark.kernels_only
def test_a_scans_result_may_exceed_float16_under_autocast(variant):
    with torch.device(variant.device):
        weights, scores = torch.full((1, 1, 1, 2, 3), 1e6), torch.full((1, 1, 2, 2, 2), 0.5)
        projection = torch.ones(4, 3, 1, 1)
    with torch.autocast(variant.device, torch.float16):
        y = cluster.diffuse_and_project(weights, sf.Assignment(scores), projection, torch.float16)
    assert_close(y, torch.full((1, 4, 2, 2), 3e6), 1e-3)


@pytest.mark.parametrize(
    ("shape", "settings"),
    [((1, 66, 1, 31), {"states": 2}), ((1, 17, 2, 3), {"states": 15, "rank": 3})],
    ids=["long", "wide"],
)
def test_the_scan_over_centroids(variant, shape, settings):
    assert_matches(variant, samples.centroid_scan(shape, **settings))


def test_a_cluster_without_pixels_is_its_anchor(variant):
    x = torch.ones(1, 3, 4, 4, device=variant.device, requires_grad=True)
    centroids, assignment = sf.cluster_aggregate(x, 1.0, 0.0)
    assert not assignment.indices.any()
    assert_close(centroids, torch.ones(1, 1, 1, 4, 3))
    assert torch.autograd.grad(centroids.sum(), x)[0].isfinite().all()


def test_an_index_out_of_range_gives_nothing(variant):
    with torch.device(variant.device):
        weights = torch.ones(1, 1, 1, 2, 3, requires_grad=True)
        scores = torch.ones(1, 1, 1, 4, requires_grad=True)
        y = sf.cluster_diffuse(
            weights, sf.Assignment(scores, torch.tensor([[[[1, 2, -1, 2**32]]]]))
        )
    assert y[0, 0, 0].tolist() == [1, 0, 0, 0]
    assert torch.autograd.grad(y.sum(), scores)[0].flatten().tolist() == [3, 0, 0, 0]


def test_soft_scores_sum_to_one(variant):
    x = torch.randn(1, 4, 5, 6, device=variant.device)
    scores, indices = sf.cluster_aggregate(x, 30.0, 0.0, heads=2, assignment="soft")[1]
    assert indices is None
    assert_close(scores.sum(2), torch.ones(1, 2, 5, 6))


@pytest.mark.large
@pytest.mark.kernels_only
@pytest.mark.one_per_backend
def test_sums_over_a_4k_frame(variant):
    """Rounding may flip a near-tie, so each choice is checked, and the rest compared under it."""
    x = torch.rand(1, 2160, 3840, 3).add_(torch.linspace(0, 1, 3840)[:, None] ** torch.arange(3))
    x = x.permute(0, 3, 1, 2)
    centroids, (scores, indices) = sf.cluster_aggregate(x.to(variant.device), 1.0, 0.0)
    arguments = x.double(), *torch.tensor([1.0, 0.0]).double(), *[None] * 5, 1, 1, (2, 2), False
    assert (reference.cluster_aggregate(*arguments)[1] - scores.cpu()).abs().max() < 1e-6
    assert_close(centroids, reference.cluster_aggregate(*arguments, chosen=indices.cpu())[0], 1e-6)
