"""Every layer and both models under PyTorch's own tools."""

import copy
import gc
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import scanfuse as sf
from scanfuse.nn.watching import unfused_layers
from scanfuse.ops.conv.padding import crop_or_pad
from tests.nn.subjects import all_plain, differences, enliven, errors, spread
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
    "C2SSM": lambda: enliven(tiny_c2ssm()),  # at initial values most pixels are near a tie
    "MambaSR": lambda: Applied(tiny_mambasr(), lambda m, x: m(x, scale=2)),
}
EACH = pytest.mark.parametrize("name", MODULES)


def _input(name, batch=2, height=20, width=27):
    x = torch.rand(batch, 3 if name in ("C2SSM", "MambaSR") else 6, height, width)
    return spread(name, x)


def _gradients(function, module, x):
    """The output, and each gradient by name."""
    leaves = {"input": x.clone().requires_grad_(), **dict(module.named_parameters())}
    y = function(leaves["input"])
    grads = torch.autograd.grad(y.float().square().sum(), list(leaves.values()))
    return {"output": y.detach(), **dict(zip(leaves, grads, strict=True))}


def _assert_same(function, module, x):
    assert not differences(_gradients(function, module, x), _gradients(module, module, x), 1e-4)


@EACH
def test_one_graph_serves_every_size(name):
    torch.compiler.reset()
    module = MODULES[name]()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    for number, size in enumerate([(2, 43, 57), (3, 33, 18), (4, 48, 64)]):
        x = _input(name, *size)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            _assert_same(compiled, module, x)


@pytest.mark.parametrize(
    "name", ["SS2D", *(pytest.param(n, marks=pytest.mark.matrix) for n in MODULES if n != "SS2D")]
)
def test_inductor(name):
    torch.compiler.reset()
    module, x = MODULES[name](), _input(name)
    compiled = torch.compile(module, fullgraph=True, dynamic=True)
    _assert_same(compiled, module, x)


def test_inductor_on_c2ssms_padding():
    """Its code for the gradient of an `index_select` has written out of bounds, where that came
    channels-last from a convolution."""
    torch.compiler.reset()
    weight = torch.randn(12, 3, 4, 4)

    def pad_and_crop(x):
        height, width = x.shape[2:]
        padded = crop_or_pad(x, height + -height % 8, width + -width % 8)
        y = F.conv2d(padded.contiguous(memory_format=torch.channels_last), weight, None, 2, 1)
        return x + crop_or_pad(F.pixel_shuffle(y, 2), height, width)

    compiled = torch.compile(pad_and_crop, fullgraph=True, dynamic=True)
    for size in [(2, 20, 27), (4, 33, 18), (2, 16, 24)]:
        x = _input("C2SSM", *size)
        found, expected = (_gradients(f, nn.Identity(), x) for f in (compiled, pad_and_crop))
        assert not differences(found, expected, 1e-5)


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
    module, x = MODULES[name](), _input(name, *(2, 51, 60) if name == "C2SSM" else ())
    mixed = torch.autocast("cpu", dtype)(module)
    expected = _gradients(module, module, x)
    for given in (x, x.to(dtype)):
        beyond = differences(_gradients(mixed, module, given), expected, 0.05)
        # Rounding flips a few maxima and assignments, in the plain form too. So a gradient may err
        # twice as much as it does there, on inputs that differ by a rounding.
        for _ in range(8 if beyond else 0):
            near = (x * (1 + torch.finfo(dtype).eps * (torch.rand_like(x) - 0.5))).to(given.dtype)
            with all_plain():
                plain = errors(_gradients(mixed, module, near), expected)
            beyond = {n: error for n, error in beyond.items() if not error <= 2 * plain[n]}
        assert not beyond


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
    results = _gradients(module, module, x)  # with whatever the first call cached
    assert all(tensor.isfinite().all() for tensor in results.values())


def _replicated(module, x):
    parallel = nn.parallel.DistributedDataParallel(module)
    parallel(x).square().mean().backward()
    return {name: p.grad for name, p in module.named_parameters()}


def _sharded(module, x, every_child):
    """FSDP2 on each child that has parameters, or on each scan layer and block, as is usual."""
    from torch.distributed.fsdp import fully_shard

    for child in list(module.modules())[:0:-1]:
        is_unit = type(child).__name__ in ("SS2D", "ClusterScan", "Block")
        if is_unit or (every_child and list(child.parameters(recurse=False))):
            fully_shard(child)
    with unfused_layers(fully_shard(module)) as left:
        module(x).square().mean().backward()
    assert every_child or all(reason.startswith("SSSM is now") for reason in left.values())
    return {name: p.grad.full_tensor() for name, p in module.named_parameters()}


def _mean_over_items(module, x):
    parameters = dict(module.named_parameters())
    loss = sum(module(item).square().mean() for item in x.chunk(2)) / 2
    return dict(zip(parameters, torch.autograd.grad(loss, list(parameters.values())), strict=True))


def in_two_processes():
    warnings.filterwarnings("error", r".*\(FSDP(SS2D|ClusterScan)\) returned a view")
    torch.distributed.init_process_group("gloo")
    for name, build in MODULES.items():
        torch.manual_seed(0)
        module, x = build(), _input(name)
        fused, own = _mean_over_items(module, x), x.chunk(2)[torch.distributed.get_rank()]
        with all_plain():
            plain = _mean_over_items(module, x)
        assert not differences(_replicated(copy.deepcopy(module), own), fused, 1e-4), name
        for every_child, expected in ((False, fused), (True, plain)):
            found = _sharded(copy.deepcopy(module), own, every_child)
            assert not (beyond := differences(found, expected, 1e-4)), (name, every_child, beyond)
    gc.collect()  # DDP can deadlock if it outlives the group
    torch.distributed.destroy_process_group()
    print("the same gradients")


def test_ddp_and_fsdp2():
    output = run(*TORCHRUN, "-m", "tests.models.test_torch_tools").stdout
    assert output.count("the same gradients") == 2


if __name__ == "__main__":
    in_two_processes()
