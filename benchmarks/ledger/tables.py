"""The ledger in Markdown: a table for each family, with a row for each case."""

from collections import Counter
from pathlib import Path

from benchmarks.ledger.budgets import Budget
from benchmarks.ledger.cases import Case
from benchmarks.ledger.report import number
from benchmarks.ledger.run import Run

MARK = "<!-- The rest is written by `python -m benchmarks.ledger --table docs/gpu.md`. -->\n"
FEWEST_FOR_A_COLUMN = 4  # cases; a rarer figure is named in the last column
type Findings = dict[Budget, dict[str, float]]  # the figures, by back end


def _heading(budget: Budget) -> str:
    return budget.label.removesuffix(", forward").removesuffix(", backward")


def _cell(budget: Budget, figures: dict[str, float]) -> str:
    values = [*map(number, figures.values())]
    text = " / ".join(values if len({*values}) > 1 else values[:1])
    return text if budget.is_met(figures) else f"**{text}** (budget {number(budget.limit)})"


def _row(case: Case, own: Findings, columns: list[str]) -> list[str]:
    run = Run(case, case.backends[0])
    cells = {_heading(budget): _cell(budget, figures) for budget, figures in own.items()}
    counts = {"launches": number(run.launches), "GB moved": number(run.bytes / 1e9)}
    eager = number(run.plain.launches), number(run.plain.bytes / 1e9)
    pairs = zip((cells.pop(name, count) for name, count in counts.items()), eager, strict=True)
    shown = [cell for pair in pairs for cell in pair] + [cells.pop(name, "") for name in columns]
    return [str(case), *shown, "; ".join(f"{name}: {cell}" for name, cell in cells.items())]


def table(family: str, findings: Findings) -> str:
    """What must be zero, and is, is left out."""
    cases = dict.fromkeys(budget.case for budget in findings)
    kept = {b: figures for b, figures in findings.items() if b.limit or any(figures.values())}
    uses = Counter(_heading(b) for b in kept if b.label not in ("launches", "GB moved"))
    columns = [name for name, count in uses.items() if count >= FEWEST_FOR_A_COLUMN]
    rows = [["case", "launches", "eager's", "GB moved", "eager's", *columns, "other budgets"]]
    rows += [
        _row(case, {b: f for b, f in kept.items() if b.case == case}, columns) for case in cases
    ]
    rows = rows if len(columns) < len(uses) else [row[:-1] for row in rows]
    rows.insert(1, ["---"] * len(rows[0]))
    return f"\n### {family}\n\n" + "".join(f"| {' | '.join(row)} |\n" for row in rows)


def write(page: Path, tables: str) -> None:
    start, mark, _ = page.read_text().partition(MARK)
    page.write_text(start + (mark or MARK) + tables)
