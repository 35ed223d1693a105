"""A layer's or a model's result is what calling its children would give."""

import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo import config as compiler_config
from torch.nn.modules import module as all_modules
from torch.utils.flop_counter import FlopCounterMode

import scanfuse as sf
from scanfuse.nn.watching import unfused_layers
from tests.nn.subjects import SUBJECTS, all_plain, children, differences, enliven, results, subject
from tests.ops.recording import registered_calls
from tests.support import assert_close, tiny_c2ssm

EACH = pytest.mark.parametrize("name", SUBJECTS)
# The second C²SSM differs from the first only in a layer that has its own turn.
EACH_CHILD = pytest.mark.parametrize(
    "name", [pytest.param(n, marks=pytest.mark.matrix) if "with SS2D" in n else n for n in SUBJECTS]
)


@EACH
def test_unedited_it_stays_fused_in_copies_too(name):
    module, x, keywords = subject(name)
    for twin in (module, copy.deepcopy(module).bfloat16(), pickle.loads(pickle.dumps(module))):
        assert sf.profile(twin, x.to(next(twin.parameters()).dtype), **keywords).unfused == {}


@EACH
def test_a_global_hook_sees_every_child_and_changes_nothing(name):
    module, x, keywords = subject(name)
    expected, seen = results(module, x, keywords), set()
    with all_modules.register_module_forward_hook(lambda child, *_: seen.add(child)):
        assert not differences(results(module, x, keywords), expected)
    assert seen == {module, *children(module).values()}


@EACH
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@torch.no_grad()
def test_the_plain_path_in_half_precision(name, dtype):
    module, x, keywords = subject(name)
    expected = module(x, **keywords)
    with all_plain():
        with torch.autocast("cpu", dtype):
            assert_close(module(x, **keywords), expected, 0.1)
        found = module.to(dtype)(x.to(dtype), **keywords)
    assert found.dtype == dtype
    assert_close(found, expected, 0.1)


@EACH_CHILD
def test_a_hook_that_looks_sees_the_childs_own_call_and_changes_nothing(name):
    module, x, keywords = subject(name)
    expected, calls = results(module, x, keywords), {}

    def look(child, inputs, named, output):
        calls.setdefault(child, []).append((*inputs, *named.values(), output))

    handles = [c.register_forward_hook(look, with_kwargs=True) for c in children(module).values()]
    module(x, **keywords)
    plain_calls = calls.copy()
    for handle in handles:
        handle.remove()
    for path, child in children(module).items():
        calls.clear()
        with child.register_forward_hook(look, with_kwargs=True), unfused_layers(module) as left:
            assert not differences(results(module, x, keywords), expected), path
        torch.testing.assert_close(calls[child], plain_calls[child], rtol=1e-3, atol=1e-4)
        assert all(path.startswith(f"{n}.") for n in left.keys() - {type(module).__name__}), path


@EACH_CHILD
def test_a_hook_that_alters_takes_effect(name):
    """Scaling and shifting a linear child's output can be done in its weights, which leaves the
    layer fused. Other children are checked against the path that calls them all. In float64, so
    that a gradient whose terms nearly cancel is exact too."""
    module, x, keywords = subject(name)
    module, x = module.double(), x.double()
    before = results(module, x, keywords)

    def alter(child, _, output):
        return output * -0.7 + (0.2 if getattr(child, "bias", None) is not None else 0)

    def with_scaled(path, x, **keywords):
        own = module.get_submodule(path).named_parameters(path)
        scaled = {n: p * -0.7 + (0.2 if n.endswith("bias") else 0) for n, p in own}
        return torch.func.functional_call(module, scaled, x, keywords)

    for path, child in children(module).items():
        with child.register_forward_hook(alter):
            found = results(module, x, keywords)
        if hasattr(child, "weight"):
            expected = results(module, x, keywords, functools.partial(with_scaled, path))
        else:
            with all_plain(), child.register_forward_hook(alter):
                expected = results(module, x, keywords)
        assert not differences(found, expected, 1e-7), path
        assert differences(found, before) or ".fc" in path, path  # its one ReLU may be off


def _ss2d_as_written(layer, x):
    u, z = layer.in_proj(x).chunk(2, -1)
    u = layer.act(layer.conv2d(u.permute(0, 3, 1, 2)))
    scan = layer.x_proj_weight, layer.dt_projs_weight, layer.dt_projs_bias, -layer.A_logs.exp()
    y = sf.selective_scan_2d(u, *scan, layer.Ds, backend="reference")
    return layer.out_proj(layer.out_norm(y.permute(0, 2, 3, 1)) * F.silu(z))


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        result = super().__torch_function__(function, types, arguments, keywords)
        return 2 * result.as_subclass(torch.Tensor) if function is F.linear else result


class Squashed(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def _set(path, value):
    def edit(layer):
        owner, _, name = path.rpartition(".")
        setattr(layer.get_submodule(owner), name, value() if callable(value) else value)

    return edit


def _subclass_weight(layer):
    weight = layer.out_proj.weight.detach().as_subclass(Doubling)
    del layer.out_proj.weight
    layer.out_proj.weight = weight


EDITS = {
    "conv2d has another padding": _set(
        "conv2d", lambda: nn.Conv2d(16, 16, 3, padding=2, dilation=2, groups=16)
    ),
    "conv2d has another padding_mode": _set("conv2d.padding_mode", "reflect"),
    "conv2d has another groups": _set("conv2d", lambda: nn.Conv2d(16, 16, 3, padding=1)),
    "conv2d has lost its bias": _set("conv2d.bias", None),
    "act is now GELU": _set("act", nn.GELU),
    "out_norm is now RMSNorm": _set("out_norm", lambda: nn.RMSNorm(16)),
    "out_norm is now Identity": _set("out_norm", nn.Identity),
    "out_norm has another eps": _set("out_norm.eps", 0.1),
    "out_proj is now Squashed": _set("out_proj", lambda: Squashed(16, 8, False)),
    "out_proj has another out_features": _set("out_proj", lambda: nn.Linear(16, 5, False)),
    "out_proj has gained a bias": _set("out_proj.bias", lambda: nn.Parameter(torch.ones(8))),
    "out_proj has a weight that is not a plain tensor": _subclass_weight,
    "out_norm has a patched forward": _set("out_norm.forward", lambda: torch.tanh),
    "in_proj is now ParametrizedLinear": lambda m: nn.utils.parametrizations.weight_norm(m.in_proj),
    "in_proj has a hook": lambda m: m.in_proj.register_forward_pre_hook(lambda _, x: x[0].sin()),
    "conv2d has a hook": lambda m: m.conv2d.register_full_backward_hook(lambda _, g, __: (-g[0],)),
    "act has a hook": lambda m: m.act.register_full_backward_pre_hook(lambda _, g: (2 * g[0],)),
}


@pytest.mark.parametrize("reason", EDITS)
def test_an_edit_takes_effect_and_the_profile_names_it(reason):
    model, x = enliven(nn.Sequential(sf.nn.SS2D(8, 3), sf.nn.SS2D(8, 3))), torch.randn(2, 5, 7, 8)
    EDITS[reason](layer := model[1])
    as_written = functools.partial(_ss2d_as_written, layer)
    assert not differences(results(layer, x), results(layer, x, call=as_written))
    unfused = sf.profile(model, x).unfused
    assert list(unfused) == ["1"] and unfused["1"].startswith(reason)


@pytest.mark.parametrize("built", ["before", "after"])
def test_a_forward_that_is_patched_on_the_class(monkeypatch, built):
    layer, x, own = sf.nn.SS2D(8), torch.randn(1, 5, 7, 8), nn.Linear.forward
    monkeypatch.setattr(nn.Linear, "forward", functools.wraps(own)(lambda m, x: own(m, x).sin()))
    layer = layer if built == "before" else sf.nn.SS2D(8)
    assert_close(layer(x), _ss2d_as_written(layer, x))


def test_edits_to_a_sequential():
    layer, x = sf.nn.FFTConv(8), torch.randn(2, 8, 6, 7)
    edited, longer = copy.deepcopy(layer), copy.deepcopy(layer)
    edited.main_spatial[1] = nn.GELU()
    longer.main_spatial.append(nn.Tanh())
    with layer.main_spatial[1].register_forward_hook(lambda _, x, __: F.gelu(x[0])):
        assert_close(edited(x), layer(x))
    with layer.main_spatial.register_forward_hook(lambda _, __, y: y.tanh()):
        assert_close(longer(x), layer(x))
    assert not edited(x).allclose(layer(x)) and not longer(x).allclose(layer(x))


@pytest.mark.parametrize("mixer", ["cluster", "ss2d"])
def test_a_blocks_mixer_can_be_replaced_or_wrapped(mixer):
    block, x = tiny_c2ssm(mixer=mixer).decoder_level1[0], torch.randn(1, 8, 12, 13)
    before, block.SSSM = block(x), nn.Sequential(block.SSSM)
    assert_close(block(x), before)
    block.SSSM, n = nn.Identity(), block.norm1(x)
    y = x + n + block.conv_1(block.chan_attn(n) * n) + block.conv_2(block.spat_attn(n) * n)
    assert_close(block(x), y + block.ffn(block.norm2(y)))


def test_a_hooked_ffn_still_takes_a_norm_and_a_residual():
    layer, x = sf.nn.GatedFFN(8), torch.randn(1, 8, 5, 6)
    options = {"norm": (torch.rand(8), torch.rand(8)), "residual": True}
    expected = layer(x, **options)
    with all_plain():
        assert_close(layer(x, **options), expected)


def test_a_hooked_fourier_unit_takes_an_empty_batch():
    with all_plain():
        assert sf.nn.FourierUnit(4, 3)(torch.ones(0, 4, 5, 6)).shape == (0, 3, 5, 6)


def test_the_profile_and_the_flop_counter_measure_the_fused_path():
    model, x = tiny_c2ssm(), torch.rand(1, 3, 16, 16)

    def ops(run):
        return [op.name() for op, _ in registered_calls(run)]

    fused = ops(lambda: model(x))
    assert ops(lambda: sf.profile(model, x))[-len(fused) :] == fused
    with FlopCounterMode(display=False), unfused_layers(model) as left:
        model(x)
    assert left == {}
    model.output_proj.register_forward_hook(lambda *_: None)
    model.latent[0].ffn.dwconv.register_forward_hook(lambda *_: None)
    assert sf.profile(model, x).unfused == {
        "latent.0": "ffn.dwconv has a hook",
        "latent.0.ffn": "dwconv has a hook",
        "C2SSM": "output_proj has a hook",
    }


@pytest.mark.parametrize(
    "name",
    [n if n in ("SS2D", "Mamba") else pytest.param(n, marks=pytest.mark.matrix) for n in SUBJECTS],
)
def test_hooks_take_effect_in_one_compiled_graph(name):
    torch.compiler.reset()
    module, x, keywords = subject(name)
    for child in children(module).values():
        child.register_forward_hook(lambda _, __, y: 1.1 * y)
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert not differences(results(module, x, keywords, compiled), results(module, x, keywords))


@compiler_config.patch(skip_nnmodule_hook_guards=False)
def test_a_compiled_layer_follows_later_edits():
    torch.compiler.reset()
    layer, x = enliven(sf.nn.SS2D(8, 3)), torch.randn(1, 5, 7, 8)
    for reason in (
        "out_norm has another eps",
        "act is now GELU",
        "in_proj has a hook",
        "conv2d has another padding_mode",
    ):
        twin = copy.deepcopy(layer)
        compiled = torch.compile(twin, fullgraph=True, backend="eager")
        assert_close(compiled(x), layer(x))
        EDITS[reason](twin)
        assert not differences({reason: compiled(x)}, {reason: _ss2d_as_written(twin, x)}, 2e-5)
