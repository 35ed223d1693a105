import pytest
import torch

import scanfuse as sf
from scanfuse.dispatch.layout import new_map
from scanfuse.dispatch.recycling import SMALLEST_BYTES, recycling
from tests.support import assert_close, tiny_c2ssm, tiny_mambasr

LIKE = torch.empty(1, 1, 512, 512)


def test_a_block_is_reused_only_once_nothing_sees_it():
    with recycling():
        view = new_map(LIKE, 8)[:, 1:].fill_(1)
        address = view.untyped_storage().data_ptr()
        other = new_map(LIKE, 8).fill_(2)
        assert view.eq(1).all()
        del view
        assert new_map(LIKE, 8).data_ptr() == address != other.data_ptr()


def test_a_model_gives_the_same_results(monkeypatch):
    model, x = tiny_c2ssm(), torch.rand(1, 3, 24, 32, requires_grad=True)

    def results():
        with torch.no_grad():
            return model(x), torch.autograd.grad(torch.enable_grad()(lambda: model(x).sum())(), x)[
                0
            ]

    expected = results()
    monkeypatch.setattr("scanfuse.dispatch.recycling.SMALLEST_BYTES", 1)
    for found, wanted in zip(results(), expected, strict=True):
        assert_close(found, wanted, 0)


@pytest.mark.parametrize(
    "result",
    [
        lambda: sf.nn.ClusterScan(16)(torch.randn(1, 16, 256, 260)),
        lambda: tiny_mambasr().features(torch.rand(1, 3, 360, 370)),
    ],
    ids=["ClusterScan", "MambaSR.features"],
)
@torch.no_grad()
def test_a_large_result_is_an_ordinary_tensor(result):
    y = result()
    size, first = y.numel(), y[0, 0, 0, 0].item()
    assert y.nbytes > SMALLEST_BYTES and y.untyped_storage().nbytes() == y.nbytes
    assert y.resize_(2 * size)[0] == first
