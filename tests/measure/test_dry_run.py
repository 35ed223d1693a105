"""The dry run, on cases that can be counted by hand."""

import json
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import scanfuse as sf
from scanfuse import backends
from scanfuse.measure.dry_run import shapes
from scanfuse.measure.samples.record import Applied
from tests.measure.interpreted import LAYERS
from tests.support import run, tiny_c2ssm, tiny_mambasr

pytest.importorskip("triton")
MIB = 1 << 20


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def counted(function, *inputs, **options):
    module = Applied(nn.Identity(), lambda _, inputs: function(*inputs))
    return sf.profile(module, inputs=inputs, dry_run=True, **options)


def test_two_products_and_a_relu():
    model = nn.Sequential(nn.Linear(256, 512, False), nn.ReLU(), nn.Linear(512, 128, False))
    found = sf.profile(model, meta(1024, 256), dry_run=True)
    x, hidden, y, first, second = MIB, 2 * MIB, MIB // 2, MIB // 2, MIB // 4
    assert [(c.layer, c.launches, c.bytes_moved, c.peak_bytes) for c in found.layers] == [
        ("0", 1, x + first + hidden, hidden),
        ("1", 1, 2 * hidden, 2 * hidden),
        ("2", 1, hidden + second + y, hidden + y),
    ]
    assert (found.launches, found.own_launches, found.host_syncs) == (3, 0, 0)
    assert (found.peak_bytes, found.resident_bytes) == (2 * hidden, x + first + second)
    assert found.multiply_adds == 1024 * 512 * (256 + 128)
    assert found.product_flops == {"float32": 2 * found.multiply_adds}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    ("function", "launches", "moved", "peak"),
    [
        (lambda x: x.T[1:].unsqueeze(0).expand(9, -1, -1), 0, 0, 0),
        (lambda x: x.add_(1).add_(1), 2, 4, 0),
        (lambda x: x.T.reshape(-1), 1, 2, 1),
        (lambda x: x.half(), 1, 1.5, 0.5),
        (lambda x: torch.zeros_like(x), 1, 1, 1),
        (lambda x: x[:1].expand_as(x) * 2, 1, 1 + 1 / 512, 1),
        (lambda x: x.exp().exp().exp(), 3, 6, 2),
    ],
    ids=["views", "in place", "a hidden copy", "a cast", "a fill", "a broadcast", "freed maps"],
)
def test_elementwise_ops(mode, function, launches, moved, peak):
    with mode():
        found = counted(function, meta(512, 512))
    assert (found.launches, found.bytes_moved, found.peak_bytes) == (
        launches,
        moved * MIB,
        peak * MIB,
    )


@pytest.mark.parametrize(
    "waits",
    [
        lambda x: x.sum().item(),
        lambda x: x.cpu(),
        lambda x: x.tolist(),
        lambda x: x * 2 if (x > 0).all() else None,
        lambda x: x + torch.tensor([1.0], device=x.device),
        lambda x: x + torch.ones(4).to(x.device),
    ],
)
def test_a_wait_on_the_host(waits):
    assert counted(waits, meta(4)).host_syncs == 1


def test_a_shape_that_depends_on_data_is_refused():
    with pytest.raises(NotImplementedError, match=r"a dry run has no data, which aten\.nonzero"):
        counted(torch.nonzero, meta(4))


def test_a_convolution_takes_cudnns_precision_and_layout():
    layouts, conv, x = [], nn.Conv2d(8, 16, 3, padding=1), meta(1, 32, 32, 8).movedim(3, 1)
    conv.register_forward_hook(lambda _, __, y: layouts.append(y.stride(1)))
    flops = 2 * 32 * 32 * 9 * 8 * 16
    found = sf.profile(conv, x, dry_run=True)
    assert (found.product_flops, found.launches, layouts[-1]) == ({"tf32": flops}, 2, 1)  # a bias
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert sf.profile(conv, x, dry_run=True).product_flops == {"float32": flops}
    depthwise = sf.profile(nn.Conv2d(8, 8, 3, groups=8), x, dry_run=True)
    assert (depthwise.product_flops, depthwise.multiply_adds) == ({}, 30 * 30 * 9 * 8)


def test_autocast_follows_a_gpus_rules():
    def layers(x, weight):
        y = F.linear(x, weight)
        with torch.autocast("cuda", enabled=False):
            wide = F.linear(x, weight)
        dtypes[:] = [t.dtype for t in (y, F.gelu(y), F.layer_norm(y, (8,)), y.softmax(1), wide)]

    dtypes = []
    with torch.autocast("cpu", torch.bfloat16):
        found = counted(layers, meta(8, 8), meta(8, 8))
    assert dtypes == [torch.bfloat16] * 2 + [torch.float32] * 3
    assert found.product_flops == {"bfloat16": 1024, "float32": 1024}


def test_a_decorator_that_turns_autocast_off_is_followed_and_leaks_nothing():
    wide = torch.autocast("cuda", enabled=False)(torch.mm)
    with torch.autocast("cpu", torch.bfloat16):
        assert counted(wide, meta(8, 8), meta(8, 8)).product_flops == {"float32": 1024}
    assert not torch.is_autocast_enabled("cuda")


def test_dropout_is_one_launch_with_a_mask_of_bytes():
    found = sf.profile(nn.Dropout(), meta(512, 512), dry_run=True)
    assert (found.launches, found.peak_bytes) == (1, 1.25 * MIB)


def test_attention_holds_no_matrix():
    q = meta(1, 4, 4096, 64)
    assert counted(F.scaled_dot_product_attention, q, q, q).peak_bytes < 5 * MIB


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_keeps_maps_unless_they_are_checkpointed(reentrant):
    def block(x):
        return x.sin().sin().sin().sin()

    def peak(call):
        x = meta(512, 512).requires_grad_()
        return counted(lambda x: call(call(call(call(x)))), x, train=True).peak_bytes // MIB

    assert 16 <= peak(block) <= 18
    assert 7 <= peak(lambda x: checkpoint(block, x, use_reentrant=reentrant)) <= 11


def test_a_kernel_of_ours():
    from scanfuse.ops.norm.channel import channel_norm

    def norm(x, weight):
        return channel_norm(x, weight, weight.clone(), centred=True, eps=1e-5)

    found = counted(norm, meta(1, 64, 64, 64).movedim(3, 1), meta(64))
    assert (found.launches, found.own_launches) == (2, 1)
    assert (found.bytes_moved, found.peak_bytes) == (2 * MIB + 4 * 256, MIB + 512)


def test_a_scan_reads_its_map_once_for_each_direction():
    layer, size = sf.nn.SS2D(256, d_state=1), 512 * 256 * 256 * 4
    weights = meta(4, 18, 512), meta(4, 512, 16), meta(4, 512), meta(4 * 512, 1)
    found = counted(sf.selective_scan_2d, meta(1, 256, 256, 512).movedim(3, 1), *weights)
    assert 8 * size < found.bytes_moved < 24 * size and found.host_syncs == 0
    with sf.use_backend("reference"):
        assert sf.profile(layer, meta(1, 2, 2, 256), dry_run=True).own_launches == 0


@pytest.mark.parametrize("train", [False, True])
@pytest.mark.parametrize("name", ["c2ssm", "mambasr"])
def test_a_model_is_counted_and_left_as_it_was(name, train):
    model, keywords = (tiny_c2ssm(), {}) if name == "c2ssm" else (tiny_mambasr(), {"scale": 2})
    x, before = torch.rand(1, 3, 16, 24), [*model.parameters()]
    expected = model(x, **keywords)
    shapes._known.clear()
    found, again = (sf.profile(model, x, train=train, dry_run=True, **keywords) for _ in range(2))
    assert found == again and found.unfused == {} and found.own_launches > 0
    assert found.launches == sum(layer.launches for layer in found.layers)
    assert any("backward" in layer.layer for layer in found.layers) == train
    assert all(a is b and a.grad is None for a, b in zip(before, model.parameters(), strict=True))
    assert model(x, **keywords).equal(expected)


def test_multiply_adds_are_the_flop_counters():
    layer, x = sf.nn.SS2D(16), torch.randn(1, 6, 5, 16)
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        layer(x)
    assert 2 * sf.profile(layer, x, dry_run=True).multiply_adds == counter.get_total_flops()


def test_everything_is_put_back_after_an_error():
    def state():
        return dict(backends.BACKENDS), torch.tensor, torch.autocast.__init__, backends.kernels

    before, layer = state(), sf.nn.GatedFFN(8)
    with pytest.raises((ValueError, RuntimeError)):
        sf.profile(layer, meta(1, 5, 4, 4), dry_run=True)
    assert state() == before and not any(p.is_meta for p in layer.parameters())


def test_another_threads_autocast_is_left_alone():
    def other():
        with torch.autocast("cpu", torch.bfloat16):
            seen.append((torch.ones(2, 2) @ torch.ones(2, 2)).dtype)
            seen.append(torch.is_autocast_enabled("cuda"))

    def meanwhile(_):
        (thread := threading.Thread(target=other)).start()
        thread.join()

    seen = []
    counted(meanwhile, meta(1))
    assert seen[-2:] == [torch.bfloat16, False]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.matrix] * (name != "SS2D")) for name in LAYERS]
)
def test_against_the_real_allocations_of_an_interpreted_run(name):
    ran = run("-m", "tests.measure.interpreted", name, env={"TRITON_INTERPRET": "1"})
    for train, peak, launches in json.loads(ran.stdout):
        with sf.use_backend("triton"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            found = sf.profile(*LAYERS[name](), train=train, dry_run=True)
        assert found.own_launches == launches
        assert found.peak_bytes == pytest.approx(peak, abs=1024)  # a CPU allocates for scalars too
