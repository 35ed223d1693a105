"""Plain `torch.onnx.export` with dynamic sizes, run in onnxruntime at other sizes."""

import pytest
import torch

import scanfuse as sf
from scanfuse.compat import scans
from scanfuse.compat.mamba import Mamba
from scanfuse.measure import samples
from scanfuse.measure.samples.record import Applied
from tests.nn.subjects import enliven
from tests.support import assert_close, tiny_mambasr

onnxruntime = pytest.importorskip("onnxruntime")
SLOW = pytest.mark.matrix


def _op(draw, **settings):
    """With all but its first tensor as constants."""
    call = draw((2, 6, 5, 7), **settings)
    first = next(iter(call.tensors))
    return lambda x: call.run(call.tensors | {first: x})[-1]


def _scan_1d(x):
    u, A = x.flatten(2), -torch.arange(1.0, 13).view(6, 2) / 4
    B = u[:, :4].unflatten(1, (2, 2))
    return sf.selective_scan(u, u.sin(), A, B, A.cos(), A[:, 0], u, None, True)


def _scan_2d(x):
    steps = torch.arange(x.shape[2] * x.shape[3])
    weights = [torch.arange(n).sin() for n in (60, 12, 12, 24)]
    shaped = [
        w.view(s) for w, s in zip(weights, [(2, 5, 6), (2, 6, 1), (2, 6), (12, 2)], strict=True)
    ]
    orders = torch.stack([steps.flip(0), steps])
    return sf.selective_scan_2d(x, *shaped[:3], -shaped[3].abs(), orders=orders, merge=False)


class _OnTheExtension(torch.autograd.Function):
    """As VMamba calls its kernel."""

    @staticmethod
    def forward(ctx, u, A, B):
        y, states = scans.oflex_forward(u, u.sin(), A, B, B.cos(), None, None, True, 1, True)
        ctx.save_for_backward(states)
        return y


def _on_the_extension(x):
    u = x.flatten(2)
    return _OnTheExtension.apply(u, -torch.ones(6, 2), u[:, :4].unflatten(1, (2, 2)))


def _layer(layer, how=lambda m, x: m(x)):
    return Applied(enliven(layer), how)


def _function(function):
    return Applied(torch.nn.Identity(), lambda _, x: function(x))


class _Positional(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x=x)


SUBJECTS = {
    "selective_scan": lambda: _function(_scan_1d),
    "selective_scan_2d": lambda: _function(_scan_2d),
    "an extension": lambda: _function(_on_the_extension),
    "hard clusters": lambda: _function(_op(samples.clusters, fold=3, centroids=(1, 2))),
    "fourier_unit": lambda: _function(_op(samples.fourier_unit)),
    "gated_ffn": lambda: _function(_op(samples.gated_ffn)),
    "soft ClusterScan": lambda: _layer(sf.nn.ClusterScan(6, 2, 2, (1, 3), "soft", "sampled")),
    "SpatialChannelModulator": lambda: _layer(sf.nn.SpatialChannelModulator(6)),
    "Vim's Mamba": lambda: _layer(Mamba(6, bimamba_type="v2"), lambda m, x: m(x.flatten(2).mT)),
    "SS2D": lambda: _layer(sf.nn.SS2D(6), lambda m, x: m(x.movedim(1, -1))),
    "ClusterScan": lambda: _layer(sf.nn.ClusterScan(6, 2, 2)),
    "FFTConv": lambda: _layer(sf.nn.FFTConv(6)),
    "MambaSR by scale": lambda: _layer(tiny_mambasr(groups=0), lambda m, x: m(x[:, :3], 2.3)),
}
IN_THE_MODELS = "SS2D", "ClusterScan", "FFTConv"  # which tests/inference/test_exporting.py runs


def _export(module, height=9, width=14):
    x, sizes = torch.randn(2, 6, height, width), {0: "batch", 2: "height", 3: "width"}
    return torch.onnx.export(module, (x,), dynamic_shapes=(sizes,), verbose=False).model_proto


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[SLOW] * (n in IN_THE_MODELS)) for n in SUBJECTS]
)
def test_at_other_sizes(name):
    module = _Positional(SUBJECTS[name]()).eval()
    file = _export(module)
    assert {opset.domain for opset in file.opset_import} == {""}
    session = onnxruntime.InferenceSession(file.SerializeToString())
    for batch, height, width in (1, 1, 1), (1, 2, 19), (3, 15, 25):
        x = torch.randn(batch, 6, height, width)
        assert_close(torch.from_numpy(session.run(None, {"x": x.numpy()})[0]), module(x), 1e-4)


def test_the_scan_is_one_node_at_a_fixed_size_too():
    module = _Positional(_function(_scan_1d)).eval()
    small, large = (
        [node.op_type for node in program.model.graph]
        for side in (3, 30)
        for program in [torch.onnx.export(module, (torch.randn(2, 6, side, side),), verbose=False)]
    )
    assert small == large and small.count("Scan") == 1


def test_torch_export_saves_a_dynamic_mambasr(tmp_path):
    module = _Positional(_layer(tiny_mambasr(groups=0), lambda m, x: m(x, 2.3)))
    sizes = dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC)
    program = torch.export.export(module, (torch.rand(2, 3, 9, 14),), dynamic_shapes=(sizes,))
    torch.export.save(program, tmp_path / "model.pt2")
    x = torch.rand(3, 3, 15, 25)
    assert_close(torch.export.load(tmp_path / "model.pt2").module()(x), module(x))
