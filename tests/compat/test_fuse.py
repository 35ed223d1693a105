import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.modules import module as all_modules
from torch.nn.utils import prune

import scanfuse as sf
from tests.nn.subjects import children, differences, enliven, results
from tests.ops.recording import registered_calls
from tests.support import assert_close


class LikeMambaIR(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        own = sf.nn.SS2D(8, d_state=4)
        for name, part in (*own.named_children(), *own.named_parameters(recurse=False)):
            setattr(self, name, part)
        self.d_model, self.dropout = 8, nn.Dropout(dropout) if dropout else None

    def orders(self, height, width):
        return sf.reference.scan.four_directions(height, width, "cpu")

    def projections(self):
        return self.x_proj_weight, self.dt_projs_weight

    def recur(self, u, delta, A, B, C, D, bias):
        return sf.selective_scan(u, delta, A, B, C, D, None, bias, True)

    def directions(self, x):
        results = []
        for k, order in enumerate(self.orders(*x.shape[2:])):
            u, (x_proj, dt_proj) = x.flatten(2)[..., order], self.projections()
            r, B, C = (x_proj[k] @ u).split([1, 4, 4], 1)
            A, D = -self.A_logs.chunk(4)[k].exp(), self.Ds.chunk(4)[k]
            results.append(
                self.recur(u, dt_proj[k] @ r, A, B, C, D, self.dt_projs_bias[k])[
                    ..., order.argsort()
                ]
            )
        return results

    def forward_core(self, x):
        return self.directions(x)

    def merge(self, parts):
        return sum(parts)

    def gate(self, z):
        return F.silu(z)

    def forward(self, x, **keywords):
        u, z = self.in_proj(x).chunk(2, -1)
        y = self.merge(self.forward_core(self.act(self.conv2d(u.movedim(-1, 1)))))
        y = self.out_proj(self.out_norm(y.mT.reshape(z.shape)) * self.gate(z))
        return y if self.dropout is None else self.dropout(y)


class OtherGate(LikeMambaIR):
    def gate(self, z):
        return z.tanh()


class LikeVMamba(LikeMambaIR):
    def __init__(self):
        super().__init__()
        self.x_proj, self.dt_projs = nn.Linear(16, 36, False), nn.Linear(1, 64, False)
        del self.x_proj_weight, self.dt_projs_weight
        self.forward_core = functools.partial(self.core)

    def projections(self):
        return self.x_proj.weight.view(4, 9, 16), self.dt_projs.weight.view(4, 16, 1)

    def core(self, x):
        return self.out_norm(sum(self.directions(x)).mT.unflatten(1, x.shape[2:]))

    def forward(self, x):
        return self.out_proj(
            self.forward_core(self.conv2d(self.in_proj(x)[..., :16].movedim(-1, 1)))
        )


class OtherOrders(LikeMambaIR):
    def orders(self, height, width):
        return sf.orders.snake(height, width)


class Windows(LikeMambaIR):
    def __init__(self, side):
        super().__init__()
        self.side = side

    def orders(self, height, width):
        return sf.orders.windowed(height, width, self.side)


class WindowsWhereTheyFit(Windows):
    def orders(self, height, width):
        fits = height % self.side == width % self.side == 0
        return (Windows if fits else LikeMambaIR).orders(self, height, width)


class ReshapedWindows(LikeMambaIR):
    def forward(self, x):
        return super().forward(x.view(-1, 8, 8, 8)).view(x.shape)


class FrozenSmallGradient(LikeMambaIR):
    """Its gradients differ in one only, by 1%, and they are all tiny."""

    def recur(self, u, delta, A, *rest):
        return super().recur(u, delta, 0.99 * A + 0.01 * A.detach(), *rest)

    def forward(self, x):
        return 1e-6 * super().forward(x)


class Masked(LikeMambaIR):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.ones(4))

    def directions(self, x):
        return [m * y for m, y in zip(self.mask, super().directions(x), strict=True)]


class KeepsSteps(LikeMambaIR):
    def recur(self, u, delta, *rest):
        self.delta = delta.detach()
        return super().recur(u, delta, *rest)


class Unimported(LikeMambaIR):
    def recur(self, *arguments):
        return selective_scan_fn(*arguments)  # noqa: F821


class BatchNormed(LikeMambaIR):
    """The gradient of conv2d's bias is nothing but rounding."""

    def __init__(self):
        super().__init__()
        self.act = nn.BatchNorm2d(16)


class NoRecurrence(LikeMambaIR):
    def recur(self, u, delta, A, B, C, D, bias):
        return D[:, None] * u


class FrozenRates(LikeMambaIR):
    def recur(self, u, delta, A, *rest):
        return super().recur(u, delta, A.detach(), *rest)


class WeightedDirections(LikeMambaIR):
    def merge(self, parts):
        return sum(parts) + 0.1 * parts[1]


class NeedsMore(LikeMambaIR):
    def forward(self, x, prompt):
        return super().forward(x) + prompt


@pytest.mark.parametrize(
    "kind", [LikeMambaIR, functools.partial(LikeMambaIR, 0.2), OtherGate, LikeVMamba, BatchNormed]
)
def test_a_module_moves_to_the_2d_scan_and_keeps_its_parameters(kind):
    model, x = nn.Sequential(kind()).eval(), torch.randn(2, 6, 11, 8)
    before = model(x)
    state = copy.deepcopy(model.state_dict())
    parameters = list(model.parameters())
    seed = torch.get_rng_state()
    with torch.no_grad():
        assert [sf.compat.fuse(model).fused for _ in range(2)] == [["0"]] * 2
    assert torch.get_rng_state().equal(seed) and not model[0].training
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert "scanfuse::scan_2d" in [op.name() for op, _ in registered_calls(lambda: model(x))]
    twin = pickle.loads(pickle.dumps(copy.deepcopy(model)))
    assert_close(model(x), before)
    model[0].Ds.detach().zero_()
    assert_close(twin(x), before)


LEFT = {
    "snake": (OtherOrders, "On a 5×9 map its output differs"),
    "windows of 16": (lambda: Windows(16), "On a 18×23 map its output differs"),
    "windows of 32": (lambda: Windows(32), "On a 67×70 map"),
    "windows of 64": (lambda: Windows(64), "On a 67×70 map"),
    "windows of 256": (lambda: Windows(256), "On a 5×270 map"),
    "windows that fit": (lambda: WindowsWhereTheyFit(64), "On a 64×128 map"),
    "one size": (ReshapedWindows, "It does not run on a 5×9 map"),
    "no recurrence": (NoRecurrence, "differs from the four-direction scan's"),
    "frozen": (FrozenRates, "its gradient of A_logs differs"),
    "1% frozen": (
        FrozenSmallGradient,
        "gradient of A_logs differs from the four-direction scan's by 1.0%",
    ),
    "a mask of ones": (Masked, "its output differs"),
    "a side effect": (KeepsSteps, "It keeps a tensor in `delta`"),
    "not installed": (Unimported, "Call scanfuse.compat.install() before"),
    "a prompt": (NeedsMore, "Its forward needs `prompt`"),
}


@pytest.mark.parametrize("name", LEFT)
def test_an_edited_module_is_left_alone_with_a_sentence(name):
    make, words = LEFT[name]
    report = sf.compat.fuse(model := nn.ModuleDict({"edited": make()}))
    reason = report.left["edited"]
    assert report.fused == [] and words in reason and f"edited: {reason}" in str(report)
    assert reason[0].isupper() and reason.endswith(".") and "Error" not in reason
    assert not {"forward", "forward_core"} & set(vars(model["edited"]))


def test_modules_of_one_class_are_judged_by_their_settings():
    model = nn.Sequential(Windows(1000), Windows(16), Windows(1000))
    report = sf.compat.fuse(model)
    assert (report.fused, list(report.left)) == (["0", "2"], ["1"])


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: nn.Linear(2, 2), "No module has the parameter A_logs"),
        (lambda: sf.nn.SS2D(8), "fused already"),
        (lambda: sf.compat.mamba.Mamba(8), "1D Mamba blocks"),
        (lambda: LikeMambaIR().to("meta"), "on the meta device"),
    ],
)
def test_it_says_why_nothing_was_fused(make, words):
    text = str(sf.compat.fuse(make()))
    assert text.startswith("fused nothing") and words in text


def _is_fused(run):
    return "scanfuse::scan_2d" in [op.name() for op, _ in registered_calls(run)]


def _pair(kind=LikeMambaIR):
    """A module, and its fused copy."""
    fused = copy.deepcopy(own := enliven(kind()))
    assert sf.compat.fuse(fused).fused == [""]
    return own, fused, torch.randn(2, 6, 11, 8)


def test_directions_that_the_module_weighs_stay_apart():
    own, fused, x = _pair(WeightedDirections)
    assert _is_fused(lambda: fused(x)) and not differences(results(fused, x), results(own, x))


def test_the_comparison_reaches_no_hook():
    layer, seen = LikeMambaIR(), []
    for module in layer.modules():
        module.register_forward_hook(lambda *_: seen.append("forward"))
        module.register_full_backward_hook(lambda *_: seen.append("backward"))
    layer.Ds.register_hook(lambda _: seen.append("gradient"))
    with all_modules.register_module_forward_pre_hook(lambda *_: seen.append("global")):
        assert sf.compat.fuse(layer).fused == [""] and seen == []
        layer(torch.randn(1, 3, 4, 8).requires_grad_()).sum().backward()
    assert set(seen) == {"forward", "backward", "gradient", "global"}


@pytest.mark.parametrize("kind", [LikeMambaIR, LikeVMamba])
def test_a_hook_on_any_child_takes_effect_after_fusing(kind):
    own, fused, x = _pair(kind)
    for path in children(own):
        hooks = [
            module.get_submodule(path).register_forward_hook(lambda _, __, y: y.sin())
            for module in (own, fused)
        ]
        with hooks[0], hooks[1]:
            assert not differences(results(fused, x), results(own, x)), path
    assert sf.profile(fused, x).unfused == {}


@pytest.mark.parametrize("when", ["before", "after"])
def test_lora_and_pruning(when):
    import peft

    def edit(layer):
        torch.manual_seed(1)
        config = peft.LoraConfig(r=2, target_modules=["in_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(config, layer).requires_grad_()
        prune.l1_unstructured(layer.out_proj, "weight", 0.3)
        prune.l1_unstructured(layer, "x_proj_weight", 0.3)

    fused, x = copy.deepcopy(own := enliven(LikeMambaIR())), torch.randn(2, 6, 11, 8)
    edit(own)
    for step in (edit, sf.compat.fuse)[:: 1 if when == "before" else -1]:
        step(fused)
    assert _is_fused(lambda: fused(x)) and not differences(results(fused, x), results(own, x))


def test_a_method_or_a_setting_that_is_changed_after_fusing():
    own, fused, x = _pair(lambda: Windows(1000))
    for name, value in (("side", 4), ("gate", torch.tanh), ("__DEBUG__", True)):
        twins = copy.deepcopy((own, fused))
        for twin in twins:
            setattr(twin, name, value)
        assert_close(twins[1](x), twins[0](x))
        assert "has changed since it was fused" in sf.profile(twins[1], x).unfused["Windows"]


def test_a_method_that_is_patched_on_the_class_after_fusing(monkeypatch):
    own, fused, x = _pair()
    monkeypatch.setattr(LikeMambaIR, "gate", OtherGate.gate)
    assert_close(fused(x), own(x))


@pytest.mark.parametrize("kind", [LikeMambaIR, LikeVMamba])
def test_a_fused_module_compiles_to_one_graph(kind):
    torch.compiler.reset()
    own, fused, x = _pair(kind)
    compiled = torch.compile(fused, fullgraph=True, backend="eager")
    assert _is_fused(lambda: torch.export.export(fused, (x,)).module()(x))
    assert_close(compiled(x), own(x))
    for module in (own, fused):
        module.out_proj = nn.Identity()
    assert_close(compiled(x), own(x))


@pytest.mark.parametrize("kind", [LikeMambaIR, LikeVMamba])
def test_unfuse(kind):
    model, x = nn.Sequential(kind()), torch.randn(1, 6, 11, 8)
    attributes, before = dict(vars(model[0])), model(x)
    sf.compat.fuse(model)
    assert [sf.compat.unfuse(model) for _ in range(2)] == [["0"], []]
    assert vars(model[0]) == attributes and model(x).equal(before)


@pytest.mark.parametrize("kind", [LikeMambaIR, LikeVMamba, lambda: sf.nn.SS2D(8)])
def test_data_parallels_replicas_use_their_own_parameters(kind, monkeypatch):
    """torch's own `replicate`, with a scaling in place of the copy to each GPU."""

    def broadcast(tensors, devices, *_, **__):
        return [[t * (1 + 0.1 * device) for t in tensors] for device in devices]

    own, x = enliven(kind()), torch.randn(1, 6, 11, 8)
    sf.compat.fuse(fused := copy.deepcopy(own))
    monkeypatch.setitem(
        nn.parallel.replicate.__globals__, "_broadcast_coalesced_reshape", broadcast
    )

    def scaled(x):
        return torch.func.functional_call(own, {n: 1.1 * p for n, p in own.named_parameters()}, x)

    replica = nn.parallel.replicate(fused, [0, 1])[1]
    assert _is_fused(lambda: replica(x))
    found = results(fused, x, call=nn.parallel.replicate(fused, [0, 1])[1])
    assert not differences(found, results(own, x, call=scaled))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="DataParallel needs a GPU")
def test_data_parallel_on_gpus():
    own, fused, x = _pair()
    devices = [0, torch.cuda.device_count() - 1]
    found = results(fused.cuda(), x.cuda(), call=nn.DataParallel(fused, devices))
    assert not differences(found, results(own, x), 5e-3)  # convolutions may be in TF32
