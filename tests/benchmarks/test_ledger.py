"""The budgets that `python -m benchmarks.ledger --record` has found met stay met."""

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import ledger
from benchmarks.ledger import budgets, roofline, tables
from benchmarks.ledger.__main__ import main
from benchmarks.ledger.budgets import Budget
from benchmarks.ledger.cases import Case, layer
from benchmarks.ledger.run import Run
from benchmarks.machine_code import cuda_code
from scanfuse.ops.norm.channel import channel_norm

MET = [
    pytest.param(budget, id=f"{family}: {budget}", marks=[pytest.mark.matrix] * budget.compiles)
    for family in ledger.FAMILIES
    for budget in ledger.budgets_of(family)
    if str(budget) in budgets.recorded(family)
]


@pytest.mark.parametrize("budget", MET)
def test_a_budget_stays_met(budget):
    held = budget.case.backends[: None if budget.other else 1]
    if "cuda" in held and (reason := cuda_code.why_unavailable()):
        pytest.skip(reason)
    figures = budget.figures(held)
    assert budget.is_met(figures), f"{figures}, and the limit is {budget.limit}"


@pytest.mark.parametrize("family", ledger.FAMILIES)
def test_every_recorded_budget_exists_once(family):
    names = [str(budget) for budget in ledger.budgets_of(family)]
    assert [name for name in budgets.recorded(family) if names.count(name) != 1] == []


def _product(dtype):
    a = torch.empty(8192, 8192, dtype=dtype)
    return lambda: (a @ a).relu(), [a]


PRODUCT = Case("a product", _product)


def test_an_estimate_by_hand():
    run, size = Run(PRODUCT, "default"), 4 * 8192**2
    product = 2 * 8192**3 / roofline.FLOPS["float32"]
    assert (run.launches, run.bytes, run.peak_bytes) == (2, 5 * size, 2 * size)
    assert run.estimate == pytest.approx(product + 2 * size / roofline.BANDWIDTH)
    assert run.ideal == pytest.approx(product)
    assert Run(PRODUCT.mixed(), "default").flops("bfloat16") == 2 * 8192**3
    assert Run(PRODUCT.trained(), "default").backward.flops("float32") == 4 * 8192**3


def test_a_kernel_is_counted_from_its_code():
    def norm(height):
        def call(module, x):
            return channel_norm(x, module.weight, module.bias, centred=True, eps=module.eps)

        return Run(layer("", lambda: torch.nn.LayerNorm(32), (1, 32, height, 1024), call), "triton")

    small, large = norm(1024), norm(2048)
    per_value = 32 * small.total("instructions") / (32 * 1024 * 1024)
    assert 4 < per_value < 100
    assert large.total("instructions") == pytest.approx(2 * small.total("instructions"), rel=0.05)
    assert small.rough_estimate <= small.estimate < small.plain.estimate


@pytest.mark.parametrize(
    ("figures", "is_met"), [((10, 14), True), ((14, 10), True), ((11, 11), False), ((9, 15), False)]
)
def test_the_worse_back_end_has_some_slack(figures, is_met):
    assert Budget(PRODUCT, "", len, 10, other=1.4).is_met(dict(enumerate(figures))) == is_met


def test_the_command_shows_records_and_tabulates(monkeypatch, tmp_path, capsys):
    listed = [
        Budget(PRODUCT, "launches", lambda run: run.launches, 2),
        Budget(PRODUCT, "GiB", lambda run: run.peak_bytes / 2**30, 0.25),
        Budget(Case("a fault", lambda _: 1 / 0), "launches", lambda run: run.launches, 2),
    ]
    monkeypatch.setattr(ledger, "budgets_of", lambda _: listed)
    monkeypatch.setattr(budgets, "MET", tmp_path)
    (page := tmp_path / "page.md").write_text(f"kept\n{tables.MARK}old")
    assert main(["norm", "--record", f"--table={page}"]) == 1
    out = capsys.readouterr().out
    assert "MISS  GiB" in out and "ZeroDivisionError" in out and "1 of 3 budgets are met" in out
    assert budgets.recorded("norm") == ["a product: launches"]
    assert page.read_text().startswith("kept\n") and "old" not in page.read_text()
    assert "| a product | 2 | 2 | 1.34 | 1.34 | GiB: **0.5** (budget 0.25) |" in page.read_text()
    del listed[1:]
    assert (main(["norm"]), main(["norm", "-k", "no such case"])) == (0, 1)


def test_a_sweep_counts_each_drawn_case_at_two_sizes(capsys):
    main(["modulator", "--sweep=0", "--quick"])
    out = capsys.readouterr().out
    assert out.count("rough estimate ÷ eager's") == 12 and "could not be counted" not in out
