import argparse
import sys

from benchmarks import ledger
from benchmarks.ledger import budgets, cases, report
from benchmarks.ledger.budgets import Budget
from benchmarks.ledger.run import Run
from benchmarks.machine_code import cuda_code
from scanfuse.measure.bench.sweep import sweep_cases


def _backends(case: cases.Case, only: str | None) -> list[str]:
    if only:
        return [only]
    if "cuda" in case.backends and (reason := cuda_code.why_unavailable()):
        print(f"  cuda: left out, as {reason}")
        return [backend for backend in case.backends if backend != "cuda"]
    return [*case.backends]


def _show(listed: list[Budget], options: argparse.Namespace) -> dict[str, bool]:
    """Prints the budgets that the options pick. Returns whether each is met."""
    by_case: dict[cases.Case, list[Budget]] = {}
    for budget in listed:
        if options.k in str(budget.case) and not (options.quick and budget.compiles):
            by_case.setdefault(budget.case, []).append(budget)
    verdicts = {}
    for case, own in by_case.items():
        print(case)
        backends = _backends(case, options.backend)
        detailed = options.launches or options.opcodes
        compiled = not options.quick and (detailed or any(budget.compiles for budget in own))
        for run in (Run(case, backend) for backend in backends):
            lines = report.launch_lines(run, compiled, options.opcodes) if detailed else []
            print(report.summary(run, compiled), *lines, sep="\n")
        for budget in own:
            figures = budget.figures(backends)
            verdicts[str(budget)] = budget.is_met(figures)
            print(report.budget_line(budget, figures), flush=True)
    return verdicts


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.ledger", ledger.__doc__, add_help=False)
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    parser.add_argument("families", nargs="*", help=", ".join(ledger.FAMILIES))
    parser.add_argument("-k", default="")
    parser.add_argument("--backend", choices=("triton", "cuda", "default"))
    parser.add_argument("--sweep", type=int)
    for flag in ("--quick", "--launches", "--opcodes", "--record"):
        parser.add_argument(flag, action="store_true")
    options, verdicts = parser.parse_args(arguments), {}
    drawn = [] if options.sweep is None else sweep_cases(options.sweep)
    known = [*dict.fromkeys(case.op for case in drawn)] or ledger.FAMILIES
    if unknown := [name for name in options.families if name not in known]:
        parser.error(f"{unknown[0]} is none of {', '.join(known)}")
    if options.record and (options.backend or drawn):
        parser.error("--record takes every back end of the families' own cases")
    for family in options.families or known:
        if drawn:
            own = (cases.of_bench(case) for case in drawn if case.op == family)
            listed = budgets.no_slower(*own)
        else:
            listed = ledger.budgets_of(family)
        verdicts |= (found := _show(listed, options))
        if options.record:
            kept = {*budgets.recorded(family)} & {*map(str, listed)}
            budgets.record(family, [*kept, *filter(found.get, found)])
    if not verdicts:
        parser.error("no budget fits those options")
    print(f"{sum(verdicts.values())} of {len(verdicts)} budgets are met.")
    return int(not all(verdicts.values()))


if __name__ == "__main__":
    sys.exit(main())
