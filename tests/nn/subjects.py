"""Every layer and model, small and with parameters that all matter, and how to compare two runs."""

import torch
from torch import nn
from torch.nn.modules import module as all_modules

import scanfuse as sf
from scanfuse.compat.mamba import Mamba
from scanfuse.measure.check import relative_error
from tests.support import tiny_c2ssm, tiny_mambasr

MAP, IMAGE = (2, 8, 9, 11), (1, 3, 5, 6)
QUERIES = torch.cartesian_prod(torch.arange(0, 10, 3), torch.arange(0, 12, 2))[None]
SUBJECTS = {  # a maker, the input's shape, and keywords
    "SS2D": (lambda: sf.nn.SS2D(8, 3, bias=True), (2, 9, 11, 8), {}),
    "ClusterScan": (lambda: sf.nn.ClusterScan(8, heads=2, fold=2), MAP, {}),
    "soft ClusterScan": (lambda: sf.nn.ClusterScan(8, 2, 2, (1, 3), "soft", "sampled"), MAP, {}),
    "SpatialChannelModulator": (lambda: sf.nn.SpatialChannelModulator(64), (2, 64, 5, 6), {}),
    "FourierUnit": (lambda: sf.nn.FourierUnit(8, 5, bias=True), (2, 8, 9, 12), {}),
    "FFTConv": (lambda: sf.nn.FFTConv(8), MAP, {}),
    "GatedFFN": (lambda: sf.nn.GatedFFN(8), MAP, {}),
    "Mamba": (lambda: Mamba(8, 3, bimamba_type="v2"), (2, 20, 8), {}),
    "C2SSM": (lambda: tiny_c2ssm(folds=(2, 1, 1)), (1, 3, 21, 30), {}),
    "C2SSM with SS2D": (lambda: tiny_c2ssm(mixer="ss2d", modulator=False), (1, 3, 16, 23), {}),
    "MambaSR": (tiny_mambasr, IMAGE, {"scale": 2.4}),
    "SRNO at queries": (
        lambda: tiny_mambasr(encoder="rdn", groups=0),
        IMAGE,
        {"scale": 2, "queries": QUERIES},
    ),
}


@torch.no_grad()
def enliven(module):
    """At initial values biases are zero, and the recurrence adds next to nothing."""
    for name, parameter in module.named_parameters():
        if name.endswith(("dt_projs_bias", "dt_proj.bias", "_b.bias")):
            parameter.uniform_(-1, 1)
        elif "proj" in name and parameter.ndim == 2:
            parameter.normal_(0, parameter.shape[1] ** -0.5)
        else:
            parameter.add_(0.05 * torch.randn_like(parameter))
    return module.eval()


def spread(name, x):
    """Where all keys are alike, so are the soft scores, and α's gradient is mostly rounding."""
    return 16 * (x - 0.5) if name.startswith("soft") else x


def subject(name):
    make, shape, keywords = SUBJECTS[name]
    return enliven(make()), spread(name, torch.rand(shape) * 2 - 0.5), keywords


def children(module):
    """All that can be called."""
    return {n: m for n, m in module.named_modules() if n and not isinstance(m, nn.ModuleList)}


def results(module, x, keywords=None, call=None):
    """The output, and each gradient by name."""
    leaves = {"input": x.clone().requires_grad_()}
    leaves |= {name: p for name, p in module.named_parameters() if p.requires_grad}
    y = (module if call is None else call)(leaves["input"], **keywords or {})
    incoming = torch.arange(y.numel()).view(y.shape).sin().to(y)
    grads = torch.autograd.grad(y, list(leaves.values()), incoming, materialize_grads=True)
    return {"output": y.detach(), **dict(zip(leaves, grads, strict=True))}


def errors(found, expected):
    """Each result's, relative to its own norm."""
    assert {n: t.shape for n, t in found.items()} == {n: t.shape for n, t in expected.items()}
    return {name: relative_error(found[name], tensor) for name, tensor in expected.items()}


def differences(found, expected, tolerance=5e-4):
    """Those beyond rounding."""
    return {n: error for n, error in errors(found, expected).items() if not error <= tolerance}


def all_plain():
    """A context in which every layer calls its children."""
    return all_modules.register_module_forward_hook(lambda *_: None)
