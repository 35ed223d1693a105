"""What `make gpu` runs: the op tests on each GPU back end, and then the benchmarks.

Most of the time goes into compiling Triton kernels, so the tests run in several processes at once,
and they and the benchmarks have deadlines. The table is written after each case.
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch

from scanfuse.measure import bench
from scanfuse.measure.bench.cases import standard_cases

TEST_SECONDS, BENCHMARK_SECONDS = 220, 220
PYTEST = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


def test_commands() -> list[list[str]]:
    count = max(1, min(12, (os.cpu_count() or 1) - 2))
    tests = [*PYTEST, "tests/ops", "tests/models/test_golden.py", "--only=triton,cuda"]
    commands = [[*tests, f"--part={i}/{count}"] for i in range(count)]
    if sanitizer := shutil.which("compute-sanitizer"):
        smoke = [*PYTEST, "tests/ops/test_every_op.py", "-k", "matches_float64", "--only=cuda"]
        commands += [
            [sanitizer, "--error-exitcode=1", f"--tool={tool}", *smoke]
            for tool in ("memcheck", "racecheck")
        ]
    return commands


def run_tests() -> bool:
    deadline, environment = time.monotonic() + TEST_SECONDS, os.environ | {"OMP_NUM_THREADS": "1"}
    running = [subprocess.Popen(command, env=environment) for command in test_commands()]
    for process in running:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            print(f"not finished in {TEST_SECONDS} s: {process.args}")
    return all(process.wait() == 0 for process in running)


def markdown(report: bench.Report) -> str:
    rows = [bench.HEADINGS, ["---"] * len(bench.HEADINGS), *report.rows()]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{report.footer()}\n"


def run_benchmarks(device: torch.device, path: Path) -> None:
    deadline, cases = time.monotonic() + BENCHMARK_SECONDS, standard_cases(device)
    path.parent.mkdir(exist_ok=True)
    # The scans come first. Only the 4K frame is worth the minutes that torch.compile takes.
    cases.sort(key=lambda case: (case.op != "scan", case.op == "c2ssm"))
    report = bench.Report.on(device)
    for case in cases:
        if time.monotonic() > deadline:
            print(f"left out, for time: {case}")
            continue
        report.add(
            case, device, max_seconds=1, compiled=case.op == "c2ssm" and case.shape[2] > 2000
        )
        path.write_text(markdown(report))
    print(f"{markdown(report)}\nThe table is in {path}.")


if __name__ == "__main__":
    passed = run_tests()
    run_benchmarks(torch.device("cuda", 0), Path("out/gpu.md"))
    sys.exit(0 if passed else "some tests did not pass")
