import pytest
import torch
import torch.nn.functional as F

from tests.support import assert_close

pytestmark = pytest.mark.usefixtures("installed")


def _exact(x, weight, bias):
    windows = F.pad(x.double(), (3, 0)).unfold(2, 4, 1)
    return F.silu((windows * weight[:, None]).sum(3) + bias[:, None])


@pytest.fixture
def given():
    return torch.randn(2, 5, 9), torch.randn(5, 4), torch.randn(5)


@pytest.mark.parametrize("between", [0, 1, 4], ids=["1.0", "1.1", "1.2"])
def test_each_releases_function(given, between):
    from causal_conv1d import causal_conv1d_fn

    assert_close(causal_conv1d_fn(*given, *[None] * between, "silu"), _exact(*given))


def test_states_carry_a_stream(given):
    from causal_conv1d import causal_conv1d_fn, causal_conv1d_update

    x, *weights = given
    first, states = causal_conv1d_fn(x[..., :2], *weights, None, None, True, activation="swish")
    second, states = causal_conv1d_fn(x[..., 2:7], *weights, None, states, True, None, "silu")
    last = [causal_conv1d_update(x[..., t], states, *weights, "silu")[..., None] for t in (7, 8)]
    assert_close(torch.cat([first, second, *last], 2), _exact(*given))


def test_packed_sequences_do_not_see_each_other(given):
    from causal_conv1d import causal_conv1d_fn

    x, *weights = given
    numbers = torch.tensor([[0, 0, 1, 2, 2, 2, 2, 2, 2], [0] * 9], dtype=torch.int32)
    found = causal_conv1d_fn(*given, numbers, activation="silu")
    assert_close(
        found[:1], torch.cat([_exact(part, *weights) for part in x[:1].split([2, 1, 6], 2)], 2)
    )
    assert_close(found[1], _exact(*given)[1])


@pytest.mark.parametrize(("before", "after"), [(0, 0), (1, 0), (3, 1)], ids=["1.0", "1.1", "1.2"])
def test_each_releases_extension(given, before, after):
    import causal_conv1d_cuda as extension

    leaves, dout, room = [t.clone().requires_grad_() for t in given], *torch.randn(2, 2, 5, 9)
    y = _exact(*leaves)
    assert_close(extension.causal_conv1d_fwd(*given, *[None] * before, True), y)
    found = extension.causal_conv1d_bwd(
        *given, dout, *[None] * before, room, *[False] * after, True
    )
    assert found[0] is room and len(found) == 3 + after
    for value, expected in zip(found, torch.autograd.grad(y, leaves, dout.double()), strict=False):
        assert_close(value, expected)
