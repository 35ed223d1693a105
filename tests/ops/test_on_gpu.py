"""What only a real GPU can show."""

import pytest
import torch

from scanfuse.measure import check
from scanfuse.measure.samples import CALLS
from tests.support import assert_close, changed, needs

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("op", CALLS),
]


def _on(variant, op, device):
    if variant.device != "cuda":
        pytest.skip("needs a GPU back end")
    return changed(needs(variant, CALLS[op]()), lambda t: t.to(device))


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
def test_the_second_gpu(variant, op):
    call = _on(variant, op, "cuda:1")
    assert max(check.errors(check.results(call), check.exact_results(call)).values()) < 1e-4
    assert torch.cuda.current_device() == 0


def test_a_cuda_graph(variant, op):
    call, graph = _on(variant, op, "cuda"), torch.cuda.CUDAGraph()
    call.run()
    with torch.cuda.graph(graph):
        result = call.run()[0]
    next(iter(call.tensors.values())).mul_(0.5)
    graph.replay()
    assert_close(result, call.run()[0])
