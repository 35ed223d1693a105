"""Benchmarks and profiles of the user's own shapes, settings and code."""

import json
import re
import sys

import matplotlib
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import scanfuse as sf
from scanfuse import cli
from scanfuse.measure import bench, samples
from scanfuse.measure.bench import own, peers, timing
from scanfuse.measure.bench.cases import OURS
from scanfuse.runtime import plots
from tests.pictures import load
from tests.support import assert_close


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(timing, "ENOUGH", [(2, 0.0)])
    monkeypatch.setattr(bench, "product_flops", lambda device: 1e9)


@pytest.fixture
def report(capsys):
    def command(*arguments):
        with pytest.raises(SystemExit) as ended:
            cli.main([*map(str, arguments), "--json"])
        return ended.value.code or json.loads(capsys.readouterr().out)

    return command


@pytest.mark.parametrize("op", own.subjects())
def test_every_op_and_layer_takes_a_shape(op):
    case = own.own_case(op, shape := (2, 3 if op in ("c2ssm", "mambasr") else 6, 4, 5), {})
    result = case.contenders(torch.device("cpu"))[OURS](shape)()
    assert torch.utils._pytree.tree_leaves(result)[0].shape[0] == 2


def test_contenders_get_our_tensors():
    seen = []

    def mine(x, x_proj, dt_proj, dt_bias, A, D):
        seen.append((x.shape, x.dtype, A.shape[1], x.requires_grad))
        return 2 * x

    options = {"train": True, "contenders": {"mine": mine}, "max_seconds": 1e6, "compiled": False}
    found = sf.benchmark("scan", (1, 6, 4, 5), torch.bfloat16, d_state=3, **options)
    assert set(seen) == {((1, 6, 4, 5), torch.bfloat16, 3, True)}
    assert "mine (yours)" in str(found) and "runs as" in str(found)


def test_a_contending_module_is_left_as_it_was():
    mine = nn.Linear(6, 6)
    found = sf.benchmark(
        "ss2d", (1, 6, 4, 5), "float16", train=True, contenders={"mine": mine}, compiled=False
    )
    assert found.results[0].timings[1].runs and mine.weight.dtype == torch.float32


@pytest.mark.parametrize("how", [{"dtype": torch.bfloat16}, {"autocast": torch.bfloat16}], ids=str)
@pytest.mark.parametrize("op", ["ffn", "head", "fftconv"])
def test_plain_baselines_multiply_in_the_cases_precision(op, how):
    class Products(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments, keywords=None):
            if function.overloadpacket.__name__ in ("convolution", "mm", "addmm"):
                seen.add(arguments[0].dtype)
            return function(*arguments, **keywords or {})

    case, seen = own.own_case(op, (1, 6, 4, 5), {}, **how), set()
    run = case.contenders(torch.device("cpu"))["eager"](case.shape)
    with Products():
        run()
    assert seen == {torch.bfloat16}


@pytest.mark.parametrize("name", ["OpenVINO", "ONNX Runtime"])
def test_a_runtime_computes_what_we_do(name):
    case = own.own_case("ffn", (1, 6, 4, 5), {})
    contenders = case.contenders(torch.device("cpu"))
    if name not in contenders:
        pytest.skip(f"{name} is not installed")
    found, expected = (contenders[n](case.shape)() for n in (name, OURS))
    assert_close(torch.as_tensor(found), expected)
    assert sys.modules.get("openvino_telemetry") is None


def test_the_sequential_peer_computes_our_scan():
    tensors = samples.selective_scan_2d((2, 6, 3, 4)).tensors
    found = peers.four_copies(peers.sequential, *tensors.values())
    assert_close(found, sf.selective_scan_2d(**tensors))


@pytest.mark.parametrize(("settles", "runs"), [(False, 8), (True, 6)])
def test_an_unsteady_case_is_repeated_and_then_marked(monkeypatch, settles, runs):
    def take_turns(turns, timings, device):
        for name in turns:
            timings[name].runs += [1, 1] if settles and timings[name].runs else [1, 3]

    monkeypatch.setattr(timing, "_take_turns", take_turns)
    found = sf.benchmark("ffn", (1, 6, 4, 5), compiled=False)
    assert len(found.results[0].timings[0].runs) == runs
    assert ("unsteady" in str(found)) != settles


def test_a_curves_axes_have_plain_numbers(tmp_path):
    points = [plots.Point(500_000, 0.7, 130 << 20), plots.Point(8_000_000, 15, 1300 << 20)]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        plots.curves({"a": points}, "pixels", "title", tmp_path / "curve.svg")
    labels = re.findall(r">([^<]+)</text>", (tmp_path / "curve.svg").read_text())
    assert {"2M", "1,000", "10"} <= {*labels} and not any("$" in label for label in labels)


def test_bench_draws_a_curve(report, tmp_path):
    shapes = "--shape=1x8x4x5", "--shape=1x8x8x10", "--set=expansion=2", "--no-compile"
    found = report("bench", "ffn", *shapes, "--plot", tmp_path / "curve.png")["results"]
    assert [r["case"] for r in found] == [
        f"ffn 1×8×{s}, expansion=2, forward" for s in ("5x4", "10x8")
    ]
    assert load(tmp_path / "curve.png").std() > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bench ffn --shape=8x8", "BATCHxCHANNELSxHEIGHTxWIDTH"),
        ("bench ffn --shape=1x0x8x8", "must be at least 1"),
        ("bench ffn --shape=1x8x8x8 --set=wide=2", "'wide'"),
        ("bench ffn --dtype=int8", "dtype must be one of"),
        ("bench --train", "needs an op's name"),
        ("profile no_such_package:model", "cannot be imported"),
        ("profile builtins:dict", "must return a torch.nn.Module"),
    ],
)
def test_mistakes(report, arguments, message):
    assert message in report(*arguments.split())


def test_profile_compares_sizes_and_variants_of_the_users_model(report, tmp_path, monkeypatch):
    code = "import torch\ndef make(width, side): return torch.nn.Conv2d(3, width, side)"
    (tmp_path / "my_restorer.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    options = "--size=4x2", "--size=8x4", "--set=width=1", "--set=side=1", "--set=width=5"
    found = report("profile", "my_restorer:make", *options, "--plot=curves.png")
    assert [run["multiply_adds"] for run in found] == [24, 96, 120, 480]
    assert found[2]["case"] == "my_restorer:make, width=5, 4x2, forward"
    assert load(tmp_path / "curves.png").std() > 0


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_multiply_adds_are_the_published_forms_with_the_scan_and_the_fft(backend):
    model = nn.Sequential(sf.nn.SS2D(4, 3), sf.nn.FourierUnit(4))
    with sf.use_backend(backend):
        found = sf.profile(model, torch.randn(1, 4, 4, 4))
    shell, direction = 4 * 16 + 9 * 8 + 8 * 4, 8 * (1 + 2 * 3) + 8 + 3 * 8 * 3
    expected = {"0": 16 * (shell + 4 * direction), "1": 4 * 3 * 8 * 8 + 1.25 * 16 * 4 * 8}
    assert {s.layer: s.multiply_adds for s in found.layers if s.multiply_adds} == expected
    assert found.multiply_adds == sum(expected.values()) and "G multiply-adds" in str(found)


def test_a_module_that_reads_values_has_no_count():
    class Choosy(nn.Module):
        def forward(self, x):
            return x if x.sum() > 0 else -x

    assert sf.profile(Choosy(), torch.ones(3)).multiply_adds is None
