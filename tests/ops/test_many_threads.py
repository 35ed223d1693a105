"""The CPU kernels where threads outnumber the batch items and channels."""

import ctypes

import pytest
import torch

import scanfuse as sf
from scanfuse.backends import cpu
from scanfuse.dispatch import torch_private
from scanfuse.measure import check, samples
from scanfuse.measure.bench.timing import threads
from tests.support import assert_close, assert_matches

pytestmark = pytest.mark.kernels_only


@pytest.fixture
def on_cpu(variant):
    if variant.backend != "cpu":
        pytest.skip("only the CPU has threads")
    return variant


def _slowly_fading(call):
    call.tensors["A"] = call.tensors["A"] / 300
    return call


@pytest.mark.parametrize(
    "draw",
    [
        lambda: samples.selective_scan_2d((1, 5, 29, 31), 3, 2),
        lambda: _slowly_fading(samples.selective_scan_2d((2, 20, 29, 31), 3, 2)),
        lambda: _slowly_fading(samples.selective_scan((1, 20, 1, 1500))),
        lambda: _slowly_fading(samples.selective_scan((1, 4, 1, 1500), 9, (None, None))),
        lambda: samples.selective_scan((1, 4, 1, 1500), softplus=False),
    ],
    ids=["2D", "2D, long memory", "1D, long memory", "constant B and C", "no softplus"],
)
def test_a_scan_in_spans_of_time(on_cpu, draw):
    with threads(12):
        assert_matches(on_cpu, draw())


@pytest.mark.one_per_backend
@pytest.mark.parametrize("op", ["gated_ffn", "pointwise", "conv3x3"])
def test_runs_that_go_to_any_free_thread(on_cpu, op):
    call = samples.CALLS[op]((3, 32, 200, 190))
    with threads(3):
        first, second = assert_matches(on_cpu, call), check.results(call)
    assert [name for name in first if not first[name].equal(second[name])] == []


@pytest.mark.parametrize("value", [torch.nan, 1e25])
def test_an_early_value_reaches_the_later_spans(on_cpu, value):
    call = samples.selective_scan((1, 4, 1, 3000), extras=())
    call.tensors["u"][0, 1, 745] = value
    with threads(1):
        expected = call.run()[0]
    with threads(12):
        found = call.run()[0]
    assert found.isnan().equal(expected.isnan())
    assert_close(found[..., 750:790].nan_to_num(), expected[..., 750:790].nan_to_num())
    assert_close(found[..., 1200:].nan_to_num(), expected[..., 1200:].nan_to_num())


@pytest.mark.one_per_backend
@pytest.mark.parametrize("name", ["c2ssm", "mambasr"])
@torch.no_grad()
def test_every_kernel_at_4k_has_jobs_for_64_threads(on_cpu, name, monkeypatch):
    """The kernels are lent a pool that notes their jobs and does not run them."""
    whole, most, running = ctypes.c_int64, {}, []
    body_type = ctypes.CFUNCTYPE(None, whole, whole, ctypes.c_void_p)

    @ctypes.CFUNCTYPE(ctypes.c_int, whole, whole, whole, body_type, ctypes.c_void_p)
    def parallel_for(begin, end, grain, body, context):
        most[running[-1]] = max(most[running[-1]], -(-(end - begin) // grain))
        if end - begin == 1:  # which may share out its own work
            body(begin, end, context)
        return 0

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_uint32))
    def count(place):
        place[0] = 64
        return 0

    def noting(name, kernel):
        def run(*arguments):
            leaves = torch_private.tree_leaves(arguments)
            if (size := max(x.numel() for x in leaves if torch.is_tensor(x))) > 1 << 20:
                running.append(key := (name, size))
                most.setdefault(key, 0)
                kernel(*arguments)

        return run

    kind = type(cpu.bind(lambda *_: "float32"))
    for key in vars(kind).keys() & vars(kind.native).keys() - {"__doc__", "has_pair_dot"}:
        run = noting(key, getattr(kind, key))
        monkeypatch.setattr(kind, key, run if key in cpu.NARROWING else staticmethod(run))
    pool = [ctypes.cast(f, ctypes.c_void_p).value for f in (parallel_for, count)]
    kind.native.use_torch_threads(*pool)
    try:
        if name == "c2ssm":
            model = sf.models.C2SSM(depths=(1, 1, 1), latent_depth=1, refine_depth=1)
            model(torch.empty(1, 3, 2160, 3840))
        else:
            model = sf.models.MambaSR(groups=1, blocks=1, encoder_blocks=1)
            model(torch.empty(1, 3, 540, 960), scale=4)
    finally:
        kind.native.use_torch_threads(*torch_private.thread_pool())
    assert len(most) > 8 and {key: jobs for key, jobs in most.items() if jobs < 64} == {}
