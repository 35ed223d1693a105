"""What only a real GPU can show."""

import copy

import pytest
import torch

import scanfuse as sf
from scanfuse.measure import check
from scanfuse.measure.samples import CALLS
from tests.support import assert_close, changed, needs, tiny_c2ssm, tiny_mambasr

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
every_op = pytest.mark.parametrize("op", CALLS)
both_models = pytest.mark.parametrize("name", ["c2ssm", "mambasr"])


def _needs_gpu(variant):
    if variant.device != "cuda":
        pytest.skip("needs a GPU back end")


def _on(variant, op, device):
    _needs_gpu(variant)
    return changed(needs(variant, CALLS[op]()), lambda t: t.to(device))


@every_op
def test_a_side_stream(variant, op):
    call = _on(variant, op, "cuda")
    expected, x = call.run()[0], next(iter(call.tensors.values()))
    kept = x.clone()
    x.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a kernel on another stream would see the zeros
        x.copy_(kept)
        assert_close(call.run()[0], expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@every_op
def test_the_second_gpu(variant, op):
    call = _on(variant, op, "cuda:1")
    assert max(check.errors(check.results(call), check.exact_results(call)).values()) < 1e-4
    assert torch.cuda.current_device() == 0


@every_op
def test_a_cuda_graph(variant, op):
    call, graph = _on(variant, op, "cuda"), torch.cuda.CUDAGraph()
    call.run()
    with torch.cuda.graph(graph):
        result = call.run()[0]
    next(iter(call.tensors.values())).mul_(0.5)
    graph.replay()
    assert_close(result, call.run()[0])


def _captured(run):
    """The graph and its results. Kernels compile, and libraries set up, in a run before it."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        return graph, run()


def _model(variant, name):
    _needs_gpu(variant)
    model = tiny_c2ssm() if name == "c2ssm" else tiny_mambasr()
    return model.cuda(), torch.rand(2, 3, 21, 30, device="cuda")


@both_models
@torch.no_grad()
def test_a_model_in_a_cuda_graph(variant, name):
    (model, image), options = _model(variant, name), {} if name == "c2ssm" else {"scale": 2.5}
    graph, result = _captured(lambda: model.eval()(image, **options))
    image.uniform_()
    graph.replay()
    assert_close(result, model(image, **options))


@both_models
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_a_training_step_in_a_cuda_graph(variant, name, autocast):
    def step(model):
        """Returns the gradients. Those that a graph captures stay in place at each replay."""
        model.zero_grad()
        with torch.autocast("cuda", torch.bfloat16, autocast, cache_enabled=False):
            loss = model(image, **options).float().square().mean()
        loss.backward()
        torch.optim.SGD(model.parameters(), lr=1e-3).step()
        return [p.grad for p in model.parameters()]

    (model, image), options = _model(variant, name), {}
    if name == "mambasr":
        options["size"] = torch.tensor([[42, 60], [63, 90]], device=image.device)
        options["queries"] = torch.randint(42, (2, 100, 2), device=image.device)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        graph, gradients = _captured(lambda: step(model))
        for _ in range(2):
            image.uniform_()
            twin = copy.deepcopy(model)
            graph.replay()
            expected = [*step(twin), *twin.parameters()]
            for found, wanted in zip([*gradients, *model.parameters()], expected, strict=True):
                assert_close(found, wanted, 1e-2 if autocast else 1e-4)


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("kind", [sf.nn.SS2D, sf.nn.GatedFFN, sf.nn.ClusterScan])
def test_the_dry_run_foretells_the_peak(variant, kind, train):
    _needs_gpu(variant)
    layer, x = kind(32).cuda(), torch.randn(2, 384, 384, 32, device="cuda")
    x = x if kind is sf.nn.SS2D else x.movedim(3, 1)
    real, dry = (sf.profile(layer, x, train=train, dry_run=way) for way in (False, True))
    assert dry.peak_bytes == pytest.approx(real.peak_bytes, rel=0.15)
