import pytest
import torch

import scanfuse as sf
from scanfuse import backends
from scanfuse.backends.gpu import scan as gpu_scan
from scanfuse.backends.preference import preferring
from scanfuse.measure import check, samples
from tests.support import assert_close, assert_matches, changed

SHORT = (2, 6, 1, 19)


def test_against_the_recurrence_written_out(variant):
    call = samples.selective_scan(SHORT, states=3)
    u, delta, A, B, C, D, z, bias, h = (t.double() for t in call.tensors.values())
    steps, outputs = torch.log1p(torch.exp(delta + bias[:, None])), []
    for t in range(u.shape[2]):
        step = steps[:, :, t, None]
        h = torch.exp(step * A) * h + step * B[..., t] * u[:, :, t, None]
        outputs.append(
            ((C[..., t] * h).sum(2) + D * u[:, :, t]) * z[:, :, t] * z[:, :, t].sigmoid()
        )
    y, last = changed(call, lambda t: t.to(variant.device)).run()
    assert_close(y, torch.stack(outputs, 2))
    assert_close(last, h)


@pytest.mark.parametrize("groups", [(3, 3), (2, 3), (None, 1), (2, None), (None, None)], ids=str)
def test_grouped_and_constant_matrices(variant, groups):
    assert_matches(variant, samples.selective_scan(SHORT, groups=groups))


@pytest.mark.parametrize("extras", [(), ("D",), ("z",), ("delta_bias", "initial_state")], ids=str)
def test_optional_arguments(variant, extras):
    call = samples.selective_scan(SHORT, extras=extras, softplus=False)
    call.tensors["B"] = call.tensors["B"][:, 0]
    assert_matches(variant, call)


@pytest.mark.parametrize("length", [16, 17, 64, 65, 129, 200])
def test_lengths_around_a_chunk_and_a_span(variant, length):
    assert_matches(variant, samples.selective_scan((1, 3, 1, length), states=2))


@pytest.mark.parametrize(
    ("channels", "states", "rank"), [(1, 1, 1), (35, 16, 2), (5, 37, 19), (70, 1, 48)]
)
def test_any_sizes_in_2d(variant, channels, states, rank):
    assert_matches(variant, samples.selective_scan_2d((1, channels, 3, 6), states, rank))


def test_2d_over_several_spans(variant):
    assert_matches(variant, samples.selective_scan_2d((1, 3, 10, 13), 2, 1))


@pytest.mark.kernels_only
@pytest.mark.parametrize(
    ("shape", "groups"),
    [((1, 2, 1, 390), (None, None)), ((4, 2, 1, 130), (1, 1))],
    ids=["spans of several segments", "several items to a program"],
)
def test_on_a_small_gpu(variant, monkeypatch, shape, groups):
    monkeypatch.setattr(gpu_scan, "_processors", lambda device: 1)
    for name in ("FORWARD_WARPS", "BACKWARD_WARPS"):
        monkeypatch.setattr(gpu_scan, name, 2)
    call = samples.selective_scan(shape, states=1, groups=groups)
    call.tensors["A"] /= 100  # so that a state outlasts its span
    assert_matches(variant, call)


@pytest.mark.parametrize(("channels", "states"), [(33, 17), (2, 50)])
def test_any_sizes_in_1d(variant, channels, states):
    assert_matches(variant, samples.selective_scan((1, channels, 1, 5), states=states))


@pytest.mark.kernels_only
def test_many_parts_add_up(variant):
    kernels = backends.kernels(variant.backend)
    if not isinstance(kernels, gpu_scan.GpuScan):
        pytest.skip("only a GPU has parts")
    parts = torch.randint(-9, 9, (3, 2, 2, 450, 37), device=variant.device).float()
    first, second = parts.new_empty(2, 2, 450, 5), parts.new_empty(2, 2, 16, 450).half().mT
    kernels.scan_add_up(parts, [(0, first), (21, second)])
    assert first.equal(parts.sum(0)[..., :5]) and second.equal(parts.sum(0)[..., 21:].half())


@pytest.mark.large
@pytest.mark.kernels_only
def test_threads_share_one_long_sequence(variant):
    assert_matches(variant, samples.selective_scan_2d((1, 70, 50, 47), 6, 3))


def test_no_steps(variant):
    call = changed(samples.selective_scan((2, 3, 1, 0)), lambda t: t.to(variant.device))
    y, last = call.run()
    assert y.shape == (2, 3, 0)
    assert last.equal(call.tensors["initial_state"])


@pytest.mark.parametrize("leading", [(1,), (3,), (2, 2)], ids=str)
def test_orders(variant, leading):
    orders = torch.rand(*leading, 21).argsort(-1)
    assert_matches(variant, samples.selective_scan_2d((2, 5, 3, 7), orders=orders))


def test_more_orders_than_run_together(variant):
    assert_matches(
        variant, samples.selective_scan_2d((1, 2, 2, 3), 1, 1, torch.rand(7, 6).argsort())
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_orders_in_a_cuda_graph(variant):
    if variant.device != "cuda":
        pytest.skip("needs a GPU back end")
    tensors = {n: t.cuda() for n, t in samples.selective_scan_2d((2, 5, 3, 7)).tensors.items()}
    orders, graph = torch.rand(4, 21, device="cuda").argsort(), torch.cuda.CUDAGraph()
    expected = sf.selective_scan_2d(**tensors, orders=orders)
    with torch.cuda.graph(graph):
        found = sf.selective_scan_2d(**tensors, orders=orders)
    graph.replay()
    assert found.equal(expected)


@pytest.mark.skipif(bool(backends.BACKENDS["cuda"].missing), reason="built without nvcc")
def test_the_default_on_a_gpu():
    x = torch.empty(1, device="meta")
    with backends.pretend_gpu("triton"), preferring(None):
        assert backends.choose("scan_forward", x) == "cuda"


def test_the_built_in_directions(variant):
    call = changed(samples.selective_scan_2d((1, 4, 2, 3)), lambda t: t.to(variant.device))
    forwards = torch.tensor([[0, 1, 2, 3, 4, 5], [0, 3, 1, 4, 2, 5]], dtype=torch.int32)
    orders = torch.cat([forwards, forwards.flip(1)]).to(variant.device)
    assert_close(sf.selective_scan_2d(**call.tensors, orders=orders), call.run()[0])


@pytest.mark.parametrize("order", [[0, 1, 2, 2], [0, 1, 2, 4], [-1, 0, 1, 2], [0, 1, 2, 2**40]])
def test_orders_must_be_permutations(variant, order):
    call = samples.selective_scan_2d((1, 4, 2, 2), orders=torch.tensor([order]))
    with pytest.raises(ValueError, match=r"orders must hold permutations of 0 to 3, .* lacks 3"):
        call.run({name: t.to(variant.device) for name, t in call.tensors.items()})


@pytest.mark.large
@pytest.mark.kernels_only
def test_a_million_slow_steps(variant):
    """A constant input has a closed form. Plain float32 is run for the error that it makes."""
    length, rate = 1_000_000, torch.tensor([[-0.7e-5], [-1e-5], [-1.3e-5]])
    ones = torch.ones(1, 1, length, device=variant.device)
    y = sf.selective_scan(*[ones.expand(1, 3, -1)] * 2, rate.to(variant.device), ones, ones)
    exact = torch.expm1(rate.double() * torch.arange(1, length + 1)) / torch.expm1(rate.double())
    decay, h, plain = rate.exp().numpy()[:, 0], torch.zeros(3).numpy(), []
    for step in range(length):
        h = decay * h + 1
        if step % 1000 == 999:
            plain.append(torch.from_numpy(h))
    allowed = 2 * check.relative_error(torch.stack(plain, 1), exact[:, 999::1000])
    assert_close(y[0, :, 999::1000], exact[:, 999::1000], allowed)


def test_very_fast_decay(variant):
    call = samples.selective_scan(SHORT)
    call.tensors["A"] *= 1e4
    call.tensors["delta"] += 4
    assert_matches(variant, call)


@pytest.mark.parametrize("raw", [-30.0, 90.0])
def test_softplus_far_from_zero(variant, raw):
    call = samples.selective_scan(SHORT, extras=())
    call.tensors["delta"] += raw
    assert_matches(variant, call)


@pytest.mark.large
@pytest.mark.kernels_only
@pytest.mark.parametrize(
    "shape", [(65_537, 1, 1, 2), (1, 65_537, 1, 2), (1, 1, 1, 64 * 65_537)], ids=str
)
def test_more_than_65535_of_anything(variant, shape):
    call = samples.selective_scan(shape, states=1, extras=("D",))
    if shape[3] == 2:
        assert_matches(variant, call)
        return
    call.tensors["A"].fill_(-1)
    found = changed(call, lambda t: t.to(variant.device)).run()[0]
    tail = changed(call, lambda t: t[..., -200:].double() if t.ndim > 2 else t.double())
    with sf.use_backend("reference"):
        assert_close(found[..., -50:], tail.run()[0][..., -50:])


def test_autocast_keeps_float32(variant):
    call = changed(samples.selective_scan_2d((1, 4, 2, 3)), lambda t: t.to(variant.device))
    call.tensors["x"] = call.tensors["x"].half()
    call.tensors["x_proj_weight"] = (
        call.tensors["x_proj_weight"].half().float()
    )  # as a GPU rounds it
    with torch.autocast(variant.device, torch.float16):
        y = call.run()[0]
    assert y.dtype == torch.float32
    assert_close(y, changed(call, torch.Tensor.float).run()[0])


def test_complex_rates_are_refused():
    tensors = samples.selective_scan(SHORT).tensors
    with pytest.raises(TypeError, match="A must be real"):
        sf.selective_scan(**tensors | {"A": tensors["A"].cfloat()})


def test_subnormals_are_back_after_a_call():
    samples.selective_scan_2d().run()
    assert torch.tensor(1e-30) * 1e-10 > 0
