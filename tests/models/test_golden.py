"""The outputs and gradients of the authors' released code."""

import copy
import json
from unittest import mock

import numpy as np
import pytest
import torch

import scanfuse as sf
from scanfuse.ops.modulator import modulate
from tests.golden import recipe
from tests.nn.subjects import all_plain
from tests.support import ROOT, assert_close

GOLDEN = ROOT / "tests" / "golden"
CASES = json.loads((GOLDEN / "cases.json").read_text())
LAYERS = {
    "ss2d": lambda: sf.nn.SS2D(24),
    "cluster_scan_1head": lambda: sf.nn.ClusterScan(16, heads=1, fold=4),
    "cluster_scan_2heads": lambda: sf.nn.ClusterScan(24, heads=2, fold=2),
    "fft_conv": lambda: sf.nn.FFTConv(16),
    "gated_ffn": lambda: sf.nn.GatedFFN(16),
}


def _weights(case):
    return {name: torch.from_numpy(w) for name, w in recipe.state_dict(case["keys"]).items()}


def _run(module, name, values, device, **keywords):
    x = torch.from_numpy(values).to(device).requires_grad_()
    y = module.to(device)(x, **keywords)
    y.backward(torch.from_numpy(recipe.normal("output", y.shape)).to(device))
    golden = {
        key: torch.from_numpy(value) for key, value in np.load(GOLDEN / f"{name}.npz").items()
    }
    assert_close(y, golden["output"])
    return x, golden


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name]["keys"] in LAYERS])
def test_layer(variant, name):
    case = CASES[name]
    layer = LAYERS[case["keys"]]()
    layer.load_state_dict(_weights(case))
    x, golden = _run(layer, name, recipe.normal("input", case["input"]), variant.device)
    assert_close(x.grad, golden["grad.input"])
    for key, parameter in layer.named_parameters():
        assert_close(parameter.grad, golden[f"grad.{key}"])


def _largest_channels(model, x):
    """The channel that each modulator's maximum takes at each pixel."""
    with mock.patch("scanfuse.nn.modulator.modulate", wraps=modulate) as spy, torch.no_grad():
        model(x)
    return torch.cat([call.args[0].argmax(1).flatten().cpu() for call in spy.call_args_list])


def _c2ssm_gradient_tolerance(model, x):
    """At one pixel two channels are 7e-7 apart. If rounding swaps them, the gradient of their
    maximum rightly takes another path."""
    found = _largest_channels(model, x)
    with sf.use_backend("reference"):
        swaps = int((found != _largest_channels(copy.deepcopy(model).double(), x.double())).sum())
    return {0: 2e-5, 1: 3e-3}[swaps]


@pytest.mark.large
@pytest.mark.parametrize("name", [name for name in CASES if CASES[name]["keys"] not in LAYERS])
def test_model(variant, name):
    case = CASES[name]
    model, keywords = sf.load(_weights(case)), {"size": case["size"]} if "size" in case else {}
    x, golden = _run(model, name, recipe.image(case["input"]), variant.device, **keywords)
    assert_close(
        x.grad, golden["grad.input"], 3e-3 if keywords else _c2ssm_gradient_tolerance(model, x)
    )
    with torch.inference_mode():
        assert_close(model(x.detach(), **keywords), golden["output"])


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_calling_every_child_gives_the_same_output(name):
    case = CASES[name]
    if case["keys"] in LAYERS:
        module, x = LAYERS[case["keys"]](), recipe.normal("input", case["input"])
        module.load_state_dict(_weights(case))
    else:
        module, x = sf.load(_weights(case)), recipe.image(case["input"])
    with all_plain():
        y = module(torch.from_numpy(x), **{"size": case["size"]} if "size" in case else {})
    assert_close(y, torch.from_numpy(np.load(GOLDEN / f"{name}.npz")["output"]))
