"""A limit on one figure of one case."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.ledger.cases import Case
from benchmarks.ledger.run import Run

CODE = True  # for `compiles`
MET = Path(__file__).with_name("met")


@dataclass(frozen=True)
class Budget:
    """The case's first back end is held to the limit, and any others are only shown. With `other`,
    the better one is held to it, and the worse one to that many times the limit."""

    case: Case
    label: str
    figure: Callable[[Run], float]
    limit: float
    compiles: bool = False
    sign: str = "≤"  # or "<" or "≥"
    other: float | None = None

    def __str__(self) -> str:
        return f"{self.case}: {self.label}"

    def figures(self, backends: Iterable[str]) -> dict[str, float]:
        return {backend: self.figure(Run(self.case, backend)) for backend in backends}

    def is_met(self, figures: dict[str, float]) -> bool:
        values = [*figures.values()]
        if self.other is not None:
            values.sort(reverse=self.sign == "≥")
            if math.isfinite(self.other) and values[-1] > self.other * self.limit:
                return False
        held = values[0]
        return {"≤": held <= self.limit, "<": held < self.limit, "≥": held >= self.limit}[self.sign]


def no_slower(*cases: Case, roughly: bool = False) -> list[Budget]:
    """No op or layer may be estimated slower than its eager reference, or wait on the host."""

    def against_eager(run: Run) -> float:
        return (run.rough_estimate if roughly else run.estimate) / run.plain.estimate

    label = "rough " * roughly + "estimate ÷ eager's"
    return [
        budget
        for case in cases
        for budget in (
            Budget(case, label, against_eager, 1, compiles=not roughly),
            Budget(case, "waits on the host", lambda run: run.waits, 0),
        )
    ]


def recorded(family: str) -> list[str]:
    path = MET / f"{family}.txt"
    return path.read_text().splitlines() if path.exists() else []


def record(family: str, names: Iterable[str]) -> None:
    """A budget that was met stays on the list for as long as it exists."""
    (MET / f"{family}.txt").write_text("".join(f"{name}\n" for name in sorted({*names})))
