"""Every layer and both models under PyTorch's own tools."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import scanfuse as sf
from tests.support import TORCHRUN, assert_close, run, tiny_c2ssm, tiny_mambasr


class Applied(torch.nn.Module):
    def __init__(self, module, how):
        super().__init__()
        self.module, self.how = module, how

    def forward(self, x):
        return self.how(self.module, x)


MODULES = {
    "SS2D": lambda: Applied(sf.nn.SS2D(6), lambda m, x: m(x.movedim(1, -1))),
    "ClusterScan": lambda: sf.nn.ClusterScan(6, heads=2, fold=2),
    "soft ClusterScan": lambda: sf.nn.ClusterScan(
        6, fold=2, assignment="soft", anchors="sampled"
    ).eval(),
    "SpatialChannelModulator": lambda: sf.nn.SpatialChannelModulator(6),
    "FourierUnit": lambda: sf.nn.FourierUnit(6),
    "FFTConv": lambda: sf.nn.FFTConv(6),
    "GatedFFN": lambda: sf.nn.GatedFFN(6),
    "C2SSM": tiny_c2ssm,
    "MambaSR": lambda: Applied(tiny_mambasr(), lambda m, x: m(x, scale=2)),
}
EACH = pytest.mark.parametrize("name", MODULES)


def _input(name, batch=2, height=20, width=27):
    return torch.rand(batch, 3 if name in ("C2SSM", "MambaSR") else 6, height, width)


def _gradients(function, module, x):
    x = x.clone().requires_grad_()
    y = function(x)
    grads = torch.autograd.grad(y.float().square().sum(), [x, *module.parameters()])
    return torch.cat([t.flatten() for t in (y, *grads)])


@EACH
def test_one_graph_serves_every_size(name):
    torch.compiler.reset()
    module = MODULES[name]()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, size in enumerate([(2, 43, 57), (3, 33, 18), (4, 48, 64)]):
        x = _input(name, *size)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_close(_gradients(compiled, module, x), _gradients(module, module, x), 1e-4)


@pytest.mark.parametrize(
    "name", ["SS2D", *(pytest.param(n, marks=pytest.mark.matrix) for n in MODULES if n != "SS2D")]
)
def test_inductor(name):
    torch.compiler.reset()
    module, x = MODULES[name](), _input(name)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    assert_close(_gradients(compiled, module, x), _gradients(module, module, x), 1e-4)


@EACH
def test_export(name):
    module, sizes = MODULES[name](), dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(module, (_input(name),), dynamic_shapes=(sizes,))
    x = _input(name, 3, 33, 18)
    assert "torch.ops.scanfuse" in program.graph_module.code
    assert_close(program.module()(x), module(x))


@EACH
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(name, dtype):
    module, x = MODULES[name](), _input(name)
    mixed = torch.autocast("cpu", dtype)(module)
    for given in (x, x.to(dtype)):
        assert_close(_gradients(mixed, module, given), _gradients(module, module, x), 0.05)


@EACH
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(name, reentrant):
    module, x = MODULES[name](), _input(name).requires_grad_()
    checkpoint(module, x, use_reentrant=reentrant).square().sum().backward()
    assert x.grad.equal(torch.autograd.grad(module(x).square().sum(), x)[0])


@EACH
def test_inference_mode(name):
    module, x = MODULES[name](), _input(name, height=9, width=5)
    with torch.inference_mode():
        found = module(x)
    assert_close(found, module(x), 1e-6)
    assert _gradients(module, module, x).isfinite().all()  # with whatever the first call cached


def test_onnx_export_gets_the_reference(monkeypatch):
    import torch.onnx

    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    program = torch.export.export(MODULES["C2SSM"](), (_input("C2SSM"),))
    assert "torch.ops.scanfuse" not in program.graph_module.code


def in_two_processes():
    torch.distributed.init_process_group("gloo")
    for name, build in MODULES.items():
        torch.manual_seed(0)
        module, x = build(), _input(name)
        expected = torch.autograd.grad(module(x).square().mean(), list(module.parameters()))
        parallel = torch.nn.parallel.DistributedDataParallel(module)
        parallel(x.chunk(2)[torch.distributed.get_rank()]).square().mean().backward()
        found = torch.cat([p.grad.flatten() for p in module.parameters()])
        assert_close(found, torch.cat([g.flatten() for g in expected]), 1e-4)
    del parallel  # which can deadlock if it outlives the group
    torch.distributed.destroy_process_group()
    print("the same gradients")


def test_distributed_data_parallel():
    assert (
        run(*TORCHRUN, "-m", "tests.models.test_torch_tools").stdout.count("the same gradients")
        == 2
    )


if __name__ == "__main__":
    in_two_processes()
