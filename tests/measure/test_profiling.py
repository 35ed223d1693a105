"""A measured profile changes nothing, and measures the module alone."""

import copy
import json

import pytest
import torch
from torch import nn

import scanfuse as sf
from tests.support import run, tiny_c2ssm


@pytest.mark.parametrize("dry_run", [False, True])
@pytest.mark.parametrize("train", [False, True])
def test_the_module_and_its_input_are_left_as_they_were(train, dry_run):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 4))
    model[0].weight.grad = torch.ones(4, 4)
    model[3].bias.register_post_accumulate_grad_hook(lambda bias: bias.data.add_(1))
    x, state = torch.randn(8, 4, requires_grad=True), copy.deepcopy(model.state_dict())
    random = torch.get_rng_state()
    sf.profile(model, x, train=train, dry_run=dry_run)
    assert all(tensor.equal(state[name]) for name, tensor in model.state_dict().items())
    assert [p.grad.sum() for p in (x, *model.parameters()) if p.grad is not None] == [16]
    assert model.training and torch.get_rng_state().equal(random)


def test_an_input_that_the_module_writes_to_is_kept():
    x = -torch.ones(4)
    sf.profile(nn.ReLU(inplace=True), x)
    assert x.sum() == -4


def test_the_first_profile_in_a_process_counts_no_imports():
    script = """
import torch, scanfuse as sf
print([sf.profile(sf.nn.GatedFFN(8), torch.ones(1, 8, 9, 9), train=True).peak_bytes for _ in "ab"])
"""
    assert max(json.loads(run("-c", script).stdout)) < 4 << 20


@pytest.mark.parametrize("dry_run", [False, True])
def test_it_says_which_layer_left_the_fused_path(dry_run):
    model, x = tiny_c2ssm(), torch.rand(1, 3, 16, 16)
    assert sf.profile(model, x, dry_run=dry_run).unfused == {}
    name, layer = next(p for p in model.named_modules() if isinstance(p[1], sf.nn.GatedFFN))
    layer.dwconv.register_forward_hook(lambda *_: None)
    assert sf.profile(model, x, dry_run=dry_run).unfused[name] == "dwconv has a hook"


@pytest.mark.parametrize("train", [False, True])
def test_multiply_adds_are_the_forward_count(train):
    assert sf.profile(nn.Linear(5, 7), torch.ones(3, 5), train=train).multiply_adds == 105


def test_torch_compile_works_after_a_first_dry_run():
    script = """
import torch, scanfuse as sf
layer, x = sf.nn.ClusterScan(8), torch.randn(1, 8, 9, 9)
sf.profile(layer, x, dry_run=True)
print(torch.compile(layer, fullgraph=True, backend="eager")(x).equal(layer(x)))
"""
    assert run("-c", script).stdout.strip() == "True"


@pytest.mark.parametrize(
    ("module", "device", "options", "message"),
    [
        (nn.ReLU(), "meta", {}, "pass dry_run=True"),
        (nn.ReLU(), "cpu", {"train": True}, "train needs a parameter"),
        (nn.ReLU(), "cpu", {"depth": 0, "dry_run": True}, "depth must be at least 1"),
        (nn.LazyLinear(3), "cpu", {}, "lazy parameters"),
    ],
)
def test_mistakes(module, device, options, message):
    with pytest.raises(ValueError, match=message):
        sf.profile(module, torch.ones(2, device=device), **options)
