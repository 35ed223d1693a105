import itertools
import time

import pytest
import torch

import scanfuse as sf
from scanfuse import backends
from scanfuse.inference import footprint
from scanfuse.measure import check, samples, subjects
from scanfuse.measure.bench import cases, peers, sweep, timing
from scanfuse.runtime import memory
from tests.support import assert_close

CPU, MIB = torch.device("cpu"), 1 << 20


class Hungry(torch.nn.Linear):
    """Takes memory that torch does not see."""

    def forward(self, x):
        return super().forward(x) * len(b"x" * (200 * MIB))


@pytest.mark.parametrize("train", [False, True])
def test_profile_finds_the_layer_that_takes_the_memory(train):
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), Hungry(4, 4), torch.nn.Linear(4, 4))
    result = sf.profile(model, torch.ones(2, 4), train=train)
    peaks = {layer.layer: layer.peak_bytes for layer in result.layers}
    assert 195 * MIB < peaks["1"] == result.peak_bytes < 330 * MIB
    assert max(peaks["0"], peaks["2"]) < 30 * MIB
    assert [name for name in peaks if "backward" in name] == [
        f"{i} backward" for i in (2, 1, 0)
    ] * train
    assert model[0].weight.grad is None and not model[0]._forward_hooks


def test_the_scan_keeps_to_its_memory():
    call = samples.selective_scan_2d((1, 128, 256, 256), states=16, rank=4)
    size, projected = 128 * 256 * 256 * 4, 4 * 36 * 256 * 256 * 4
    module = samples.record.Applied(torch.nn.Identity(), lambda _, **tensors: call.run(tensors)[0])
    assert sf.profile(module, **call.tensors).peak_bytes < 1.5 * size + projected


@pytest.mark.parametrize(("name", "size"), [("c2ssm", (1080, 1920)), ("mambasr", (480, 640))])
def test_the_estimate_covers_the_measured_peak(name, size):
    config = {"encoder_blocks": 1, "groups": 1, "blocks": 2} if name == "mambasr" else {}
    result, source, output = subjects.profile_model(
        name, size=size, scale=2 if config else None, config=config
    )
    estimate = footprint.estimate(sf.models.MODELS[name](**config), source, output)
    assert 1 < estimate / result.peak_bytes < 2


def test_a_training_estimate_does_not_count_the_heads_band_per_sample():
    model = sf.load("mambasr-tiny")
    assert (
        footprint.estimate(model, (24, 24), (1, 1152), training=True, batch=8) < model.memory_budget
    )


def test_check_fails_a_wrong_kernel(monkeypatch):
    kernels = type(backends.kernels("cpu"))
    monkeypatch.setattr(kernels, "fourier_forward", lambda _, out, *rest: out.fill_(torch.nan))
    assert {v.op for v in check.check() if not v.passed} == {"fourier_unit", "fft_conv_block"}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.matrix] * cases.is_compiled(name))
        for name in peers.pipelines(CPU)
    ],
)
def test_the_baselines_compute_the_same_scan(name):
    call = samples.selective_scan_2d()
    assert_close(peers.pipelines(CPU)[name](**call.tensors), call.run()[0])
    call = samples.selective_scan(extras=("D", "z", "delta_bias"))
    assert_close(peers.as_1d(peers.scans(CPU)[name])(**call.tensors), call.run()[0])


@pytest.mark.parametrize(
    "case", [*cases.standard_cases(CPU, small=True), *sweep.sweep_cases(0)[::3]], ids=str
)
def test_every_contender_runs(case):
    contenders = {n: c for n, c in case.contenders(CPU).items() if not cases.is_compiled(n)}
    results = [prepare((1, case.shape[1], 5, 6))() for prepare in contenders.values()]
    assert len(results) > 1
    assert all(t.isfinite().all() for t in torch.utils._pytree.tree_leaves(results))


def test_baselines_past_the_limits_are_skipped(monkeypatch):
    def slow(shape):
        return lambda: time.sleep(shape[2] * shape[3] * 1e-5)

    def large(shape):
        return lambda: b"x" * (shape[2] * shape[3] * 2000)

    monkeypatch.setattr(memory, "free", lambda device: 1 << 30)
    assert timing._why_too_large(slow, (1, 1, 2000, 2000), CPU, 1).startswith("would take about")
    assert timing._why_too_large(large, (1, 1, 2000, 2000), CPU, 1000).startswith(
        "would need about"
    )
    assert timing._why_too_large(large, (1, 1, 100, 100), CPU, 1000) is None


def test_a_sweep_depends_only_on_its_seed():
    first, again, other = ([str(case) for case in sweep.sweep_cases(seed)] for seed in (1, 1, 2))
    assert first == again != other


def test_check_fails_a_kernel_whose_bits_vary():
    drift = itertools.count()
    call = samples.Call("channel_norm", lambda x: x + 1e-6 * next(drift), {"x": torch.randn(99)})
    verdict = check._verdict("drift", check.Variant("cpu"), call)
    assert verdict.output_error < check.OUTPUT_TOLERANCE
    assert (verdict.same_bits, verdict.passed) == (False, False)
