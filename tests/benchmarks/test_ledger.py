"""The budgets that `python -m benchmarks.ledger --record` has found met stay met."""

import pytest

pytest.importorskip("triton")

from benchmarks import ledger
from benchmarks.ledger import budgets
from benchmarks.machine_code import cuda_code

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
