"""The ops under PyTorch's own tools."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import scanfuse as sf
from scanfuse.dispatch.registry import OPS
from scanfuse.measure import check, samples
from scanfuse.measure.samples import CALLS, Call
from tests.ops.recording import registered_calls
from tests.support import assert_close, changed, needs

TINY = (2, 4, 3, 5)
EACH_OP = pytest.mark.parametrize("op", CALLS)


@EACH_OP
@pytest.mark.large
@pytest.mark.kernels_only
@pytest.mark.one_per_backend
def test_opcheck(variant, op):
    call = needs(variant, CALLS[op](TINY))
    found = dict(registered_calls(lambda: check.results(call, lambda t: t.to(variant.device))))
    for overload, arguments in found.items():
        if not overload.name().endswith("_backward"):
            arguments = [
                a.clone().requires_grad_() if torch.is_tensor(a) and a.is_floating_point() else a
                for a in arguments
            ]
        assert set(torch.library.opcheck(overload, arguments).values()) == {"SUCCESS"}


def test_the_calls_reach_every_registered_op():
    found = registered_calls(lambda: [check.results(draw(TINY)) for draw in CALLS.values()])
    on_the_cpu = {name for name, op in OPS.items() if sf.backends.has_kernel("cpu", op.kernel)}
    assert {op.name().removeprefix("scanfuse::") for op, _ in found} == on_the_cpu


@EACH_OP
@pytest.mark.large
@pytest.mark.kernels_only
@pytest.mark.one_per_backend
def test_compiles_to_one_graph(variant, op):
    torch.compiler.reset()
    call = needs(variant, CALLS[op](TINY))
    compiled = Call(
        call.family, torch.compile(call.function, fullgraph=True, backend="aot_eager"), call.tensors
    )
    found = check.results(compiled, lambda t: t.to(variant.device))
    assert max(check.errors(found, check.exact_results(call)).values()) < check.GRADIENT_TOLERANCE


def _as_function(call):
    name, x = next(iter(call.tensors.items()))
    return (lambda t: call.run(call.tensors | {name: t})[0]), x


@EACH_OP
def test_a_second_derivative_is_right_or_refused(op):
    def second(call):
        function, x = _as_function(call)
        (slope,) = torch.autograd.grad(
            function(x.requires_grad_()).square().sum(), x, create_graph=True
        )
        return torch.autograd.grad(slope.square().sum(), x)[0]

    call = CALLS[op](TINY)
    expected = second(changed(call, torch.Tensor.double))
    try:
        assert_close(second(call), expected, 1e-3)
    except RuntimeError as error:
        assert 'use_backend("reference")' in str(error)


@EACH_OP
def test_function_transforms(op):
    function, x = _as_function(CALLS[op](TINY))
    leaf, direction = x.clone().requires_grad_(), torch.randn_like(x)
    (expected,) = torch.autograd.grad(function(leaf).square().sum(), leaf)
    assert_close(torch.func.grad(lambda t: function(t).square().sum())(x), expected, 1e-4)
    assert_close(torch.vmap(function)(torch.stack([x, direction]))[1], function(direction))
    with forward_ad.dual_level():
        tangent = forward_ad.unpack_dual(
            function(forward_ad.make_dual(x, direction)).square().sum()
        ).tangent
    assert_close(tangent, (expected * direction).sum(), 1e-3)


def _flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def test_flops_follow_the_stated_convention():
    pixels = 2 * 3 * 5
    assert _flops(samples.selective_scan(TINY, states=7).run) == 2 * pixels * 4 * 7 * 3
    projections = 4 * (2 + 2 * 7) * 4 + 4 * 4 * 2
    assert _flops(samples.selective_scan_2d(TINY, 7, 2).run) == 2 * pixels * (
        projections + 4 * 4 * 7 * 3
    )
    assert _flops(samples.fourier_unit((1, 4, 4, 4)).run) == 2 * (4 * 3 * 8 * 8 + 1.25 * 16 * 4 * 8)
    assert _flops(samples.gated_ffn(TINY, hidden=6).run) == 2 * pixels * (4 * 12 + 9 * 12 + 6 * 4)


def test_c2ssm_has_the_papers_multiply_adds():
    model = sf.models.C2SSM()
    with sf.use_backend("reference"):
        assert _flops(lambda: model(torch.rand(1, 3, 64, 64))) / 2 == pytest.approx(
            0.407e9, rel=0.02
        )


@EACH_OP
def test_batched_gradients(op):
    function, x = _as_function(CALLS[op](TINY))
    y = function(x.requires_grad_())
    incoming = torch.randn(3, *y.shape)
    (found,) = torch.autograd.grad(y, x, incoming, retain_graph=True, is_grads_batched=True)
    assert_close(found[2], torch.autograd.grad(y, x, incoming[2])[0])


def test_a_lazily_negated_input():
    call = samples.fourier_unit(TINY)
    x = call.tensors["x"]
    assert_close(call.run(call.tensors | {"x": torch.complex(x, -x).conj().imag})[0], call.run()[0])


def test_the_backward_pass_uses_its_forward_back_end():
    x = torch.randn(TINY, requires_grad=True)
    y = sf.fourier_unit(x, torch.randn(8, 8))
    with sf.use_backend("reference"):
        assert len(registered_calls(y.sum().backward)) == 1
        assert registered_calls(lambda: sf.fourier_unit(x, torch.randn(8, 8))) == []


class _Scanned(torch.utils.data.Dataset):
    def __len__(self):
        return 2

    def __getitem__(self, index):
        torch.manual_seed(index)
        return samples.selective_scan_2d((2, 32, 30, 30)).run()[0]


def test_in_forked_loader_workers():
    here = [_Scanned()[i] for i in range(2)]
    loader = torch.utils.data.DataLoader(
        _Scanned(), None, num_workers=2, multiprocessing_context="fork", timeout=60
    )
    for found, expected in zip(loader, here, strict=True):
        assert_close(found, expected)
