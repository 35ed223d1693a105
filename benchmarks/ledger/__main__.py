import argparse
import dataclasses
import sys
import traceback
from pathlib import Path

from benchmarks import ledger
from benchmarks.ledger import budgets, cases, report, tables
from benchmarks.ledger.budgets import Budget
from benchmarks.ledger.run import Run
from benchmarks.machine_code import cuda_code
from scanfuse.measure.bench.sweep import sweep_cases
from scanfuse.measure.info import versions

ENLARGED = 6  # a drawn map is small enough for a CPU, and on a GPU would show only the launches


def _backends(case: cases.Case, only: str | None) -> list[str]:
    if only:
        return [only]
    if "cuda" in case.backends and (reason := cuda_code.why_unavailable()):
        print(f"  cuda: left out, as {reason}")
        return [backend for backend in case.backends if backend != "cuda"]
    return [*case.backends]


def _show(case: cases.Case, own: list[Budget], options: argparse.Namespace) -> tables.Findings:
    print(case)
    backends = _backends(case, options.backend)
    detailed = options.launches or options.opcodes
    compiled = not options.quick and (detailed or any(budget.compiles for budget in own))
    for run in (Run(case, backend) for backend in backends):
        lines = report.launch_lines(run, compiled, options.opcodes) if detailed else []
        print(report.summary(run, compiled), *lines, sep="\n")
    findings = {budget: budget.figures(backends) for budget in own}
    print(*(report.budget_line(*finding) for finding in findings.items()), sep="\n", flush=True)
    return findings


def _count(listed: list[Budget], options: argparse.Namespace) -> tables.Findings:
    """A case that cannot be counted prints its traceback, and is left out of the result."""
    findings: tables.Findings = {}
    for case in dict.fromkeys(budget.case for budget in listed):
        try:
            findings |= _show(case, [budget for budget in listed if budget.case == case], options)
        except Exception:
            print("  MISS  it could not be counted", traceback.format_exc(), sep="\n")
    return findings


def _swept(seed: int, quick: bool) -> dict[str, list[Budget]]:
    found: dict[str, list[Budget]] = {}
    for case in sweep_cases(seed):
        batch, channels, height, width = case.shape
        for factor in (1, ENLARGED):
            shape = batch, channels, factor * height, factor * width
            one = cases.of_bench(dataclasses.replace(case, shape=shape, threads=None))
            found.setdefault(case.op, []).extend(budgets.no_slower(one, roughly=quick))
    return found


def _options(arguments: list[str] | None) -> tuple[argparse.Namespace, dict[str, list[Budget]]]:
    """And the budgets of the families that they name."""
    parser = argparse.ArgumentParser("python -m benchmarks.ledger", ledger.__doc__, add_help=False)
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    parser.add_argument("families", nargs="*", help=", ".join(ledger.FAMILIES))
    parser.add_argument("-k", default="")
    parser.add_argument("--backend", choices=("triton", "cuda", "default"))
    parser.add_argument("--sweep", type=int)
    parser.add_argument("--table", nargs="?", const="-")
    for flag in ("--quick", "--launches", "--opcodes", "--record"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args(arguments)
    drawn = {} if options.sweep is None else _swept(options.sweep, options.quick)
    known = [*drawn] or ledger.FAMILIES
    if unknown := [name for name in options.families if name not in known]:
        parser.error(f"{unknown[0]} is none of {', '.join(known)}")
    if options.record and (options.backend or drawn):
        parser.error("--record takes every back end of the families' own cases")
    if options.table not in (None, "-") and not Path(options.table).is_file():
        parser.error(f"--table takes the page to write to, and there is no {options.table}")
    return options, {f: drawn.get(f) or ledger.budgets_of(f) for f in options.families or known}


def main(arguments: list[str] | None = None) -> int:
    options, families = _options(arguments)
    met, picked, markdown = 0, 0, ""
    for family, listed in families.items():
        own = [b for b in listed if options.k in str(b.case) and not (options.quick and b.compiles)]
        findings = _count(own, options)
        names = [str(budget) for budget, figures in findings.items() if budget.is_met(figures)]
        met, picked = met + len(names), picked + len(own)
        markdown += tables.table(family, findings) if options.table and findings else ""
        if options.record:
            budgets.record(family, [*{*budgets.recorded(family)} & {*map(str, listed)}, *names])
    total = f"{met} of {picked} budgets are met" if picked else "No budget fits those options"
    tools = ", ".join(f"{name} {version}" for name, version in versions().items())
    if options.table == "-":
        print(markdown)
    elif options.table:
        tables.write(Path(options.table), f"\n{total}, with {tools}.\n{markdown}")
    print(f"{total}.")
    return int(not 0 < picked == met)


if __name__ == "__main__":
    sys.exit(main())
