"""Other people's tools for editing and measuring a module's children, run for real."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import scanfuse as sf
from tests.nn.subjects import SUBJECTS, children, differences, results, subject
from tests.support import assert_close

NAMES = [name for name in SUBJECTS if name not in ("soft ClusterScan", "C2SSM with SS2D")]
EACH = pytest.mark.parametrize("name", NAMES)


def _products(module):
    kinds = nn.Linear | nn.Conv1d | nn.Conv2d
    return {name: child for name, child in children(module).items() if isinstance(child, kinds)}


def _with_weights_of(edited, fresh):
    """The unedited module, which stays fused, with the weights that the edited one last used."""
    for name, child in _products(fresh).items():
        child.weight.detach().copy_(edited.get_submodule(name).weight)
    return fresh


@EACH
def test_lora_learns_and_merges(name):
    import peft

    module, x, keywords = subject(name)
    before = module(x, **keywords)
    targets = [n for n, child in _products(module).items() if getattr(child, "groups", 1) == 1]
    config = peft.LoraConfig(r=2, lora_alpha=1, target_modules=targets, init_lora_weights=False)
    adapted = peft.get_peft_model(module, config)
    found = results(adapted, x, keywords)
    moved = {n for n, grad in found.items() if "lora_B" in n and grad.any()}
    assert len(moved) >= len([n for n in targets if ".fc" not in n])  # whose one ReLU may be off
    assert not found["output"].allclose(before, atol=1e-3)
    merged = adapted.merge_and_unload()
    assert sf.profile(merged, x, **keywords).unfused == {}
    again = results(merged, x, keywords)
    assert not differences(again, {key: found[key] for key in ("output", "input")})


@EACH
def test_a_pruned_checkpoint(name):
    module, x, keywords = subject(name)
    loaded, baked = subject(name)[0], copy.deepcopy(module)
    for child in (*_products(module).values(), *_products(loaded).values()):
        prune.l1_unstructured(child, "weight", 0.3)
    loaded.load_state_dict(module.state_dict())
    found, expected = (
        results(loaded, x, keywords),
        results(_with_weights_of(module, baked), x, keywords),
    )
    for path, child in _products(module).items():
        expected[f"{path}.weight_orig"] = expected.pop(f"{path}.weight") * child.weight_mask
    assert not differences(found, expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["SS2D", "FFTConv", "Mamba"])
@pytest.mark.parametrize(
    "normalise",
    [
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.parametrizations.spectral_norm,
        nn.utils.parametrizations.weight_norm,
    ],
    ids=lambda function: f"{function.__module__}.{function.__name__}",
)
def test_normalised_weights_train(name, normalise):
    module, x, _ = subject(name)
    baked = copy.deepcopy(module)
    for child in _products(module).values():
        normalise(child)
    optimiser = torch.optim.SGD(module.train().parameters(), 0.01)
    for _ in range(2):
        optimiser.zero_grad()
        module(x).square().mean().backward()
        assert all(p.grad.any() for p in module.parameters())
        optimiser.step()
    y = module.eval()(x)
    baked.load_state_dict(module.state_dict(), strict=False)
    assert_close(y, _with_weights_of(module, baked)(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")
@pytest.mark.parametrize("name", ["SS2D", "ClusterScan", "Mamba"])
def test_dynamic_quantisation(name):
    module, x, _ = subject(name)
    quantised = torch.ao.quantization.quantize_dynamic(module, {nn.Linear})
    assert 1e-3 < (quantised(x) - module(x)).norm() / module(x).norm() < 0.3


def test_torchinfo_counts_every_convolution():
    import torchinfo

    layer, hidden = sf.nn.GatedFFN(8), 21
    summary = torchinfo.summary(layer, (1, 8, 5, 6), verbose=0)
    assert summary.total_mult_adds == 30 * (8 * 2 * hidden + 9 * 2 * hidden + hidden * 8)
    assert sf.profile(layer, torch.ones(1, 8, 5, 6)).unfused == {}
