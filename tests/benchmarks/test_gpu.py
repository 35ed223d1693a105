"""`make gpu`, rehearsed on the CPU with things that go wrong."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks.gpu import cases, jobs, plan, tables
from benchmarks.gpu.records import Records
from scanfuse.measure import samples
from scanfuse.measure.bench import peers
from scanfuse.measure.bench.cases import OURS, Case
from scanfuse.measure.samples.record import layer
from tests.support import ROOT, assert_close, run


def python(name, script, **settings):
    return jobs.Job(name, [sys.executable, "-S", "-c", script], **settings)


def test_a_case_that_raises_and_one_that_hangs_cost_only_themselves(tmp_path):
    options = "--device=cpu", "--cases=tests.benchmarks.mishaps", "--groups=scan"
    options += "--case-seconds=8", "--seconds=3000", "--skip", "build", "tests", "compiling"
    ran = run("-m", "benchmarks.gpu", tmp_path, *options, check=False)
    assert ran.returncode == 1 and "cases: 2 timed, 2 failed" in ran.stdout, ran.stdout + ran.stderr
    assert (tmp_path / "summary.txt").read_text() in ran.stdout
    rows = [row for row in (tmp_path / "table.md").read_text().splitlines() if "| norm" in row]
    expected = "a kernel did not compile", " ms |", "did not finish", " ms |"
    assert all(words in row for words, row in zip(expected, rows, strict=True))
    log = (tmp_path / "logs/timings-scan.log").read_text()
    assert "in _raise" in log and "in _hang" in log
    again = run("-m", "benchmarks.gpu", tmp_path, check=False)
    assert "holds an earlier run" in again.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_it_ends_with_a_summary(tmp_path):
    command = ["make", "gpu", f"PYTHON={sys.executable}", f"OUT={tmp_path / 'a b'}"]
    ran = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert ran.returncode and "device: exit status 1" in ran.stdout
    assert "Traceback" in (tmp_path / "a b/logs/device.log").read_text()


def test_a_job_that_ignores_interrupts_is_killed_with_its_children(tmp_path):
    script = "import os, signal; signal.signal(2, signal.SIG_IGN); print(os.fork() or '');"
    listed = [python("deaf", script + "signal.pause()"), python("fails", "raise SystemExit(3)")]
    listed += [python("passes", ""), jobs.Job("absent", [str(tmp_path / "absent")])]
    jobs.run_together(listed, 3, tmp_path)
    outcomes = [job.outcome.partition(":")[0] for job in listed]
    assert outcomes == [jobs.LATE, "exit status 3", jobs.PASSED, "did not start"]
    child = (tmp_path / "deaf.log").read_text().split()[-1]
    waited = "while grep -qs '^State:.[RS]' /proc/$0/status; do sleep 0.1; done"
    assert (
        child.isdigit() and subprocess.run(["sh", "-c", waited, child], timeout=60).returncode == 0
    )


TESTS = """
import signal

def test_fails():
    assert 1 + 1 == 3

def test_ruins_the_context():
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

def test_hangs():
    signal.pause()

def test_passes():
    pass
"""


def test_failures_are_printed_and_the_other_tests_go_on(tmp_path):
    (tmp_path / "test_it.py").write_text(TESTS)
    options = "-p", "benchmarks.gpu.reporting", "--no-summary", "--numprocesses=1", "-p", "xdist"
    options += "--seconds-each=2", f"--records={tmp_path / 'tests'}"
    env = {"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    ran = run("-m", "pytest", *options, cwd=tmp_path, env=env, check=False)
    assert "assert (1 + 1) == 3" in ran.stderr and "in test_hangs" in ran.stderr
    assert "illegal memory access" in ran.stderr
    summary, is_sound = tables.summary(tmp_path, [jobs.Job("tests", [], outcome=jobs.LATE)], [])
    assert summary.startswith("tests: 1 passed, 3 failed, 0 not reached") and not is_sound


def test_the_table_has_estimates_and_what_a_first_run_took(tmp_path):
    Records(tmp_path / "timings").write("a", rows=[["a", OURS, "3.00 ms", "", "", ""]])
    for case in "ab":
        Records(tmp_path / "estimates").write(case, seconds={OURS: 0.002})
        Records(tmp_path / "kernels").write(f"{case}:", case=case, contender=OURS, seconds=0.005)
    tables.write_table(tmp_path)
    assert (tmp_path / "table.md").read_text().splitlines()[2:4] == [
        "| a | scanfuse | 3.00 ms |  |  |  | 2.00 ms |",
        "| b | scanfuse | under 5.00 ms, on a shared GPU |  |  |  | 2.00 ms |",
    ]


def test_every_case_has_a_group_and_the_headlines_come_first():
    groups = cases.groups(torch.device("cuda"))
    assert groups.keys() == plan.GROUPS.keys() and [*groups][:2] == [*plan.GROUPS][:2]
    assert [str(case) for case in groups["frame"]] == [
        "c2ssm 1×3×3840x2160, forward",
        "c2ssm 1×3×3840x2160, bfloat16 autocast, forward",
    ]
    assert len(groups["scan"]) == 4


def test_both_back_ends_run_under_the_sanitizers_and_far_offsets_run_once(monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: name)
    tests, far, *checked = plan.Plan(Path("out"), "cuda", "").tests()
    assert f"not {plan.FAR}" in tests.command and plan.FAR in far.command
    assert plan.FAR in (ROOT / "tests/ops/test_every_op.py").read_text()
    assert len({tuple(job.command) for job in checked}) == 4
    assert all(job.environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] == "1" for job in checked)


def test_an_autocast_case_runs_under_autocast():
    linear = layer(lambda width: torch.nn.Linear(width, width))
    case = Case("", "", (1, 4, 4, 4), linear, autocast=torch.bfloat16)
    assert case.contenders(torch.device("cpu"))[OURS](case.shape)().dtype == torch.bfloat16


def test_the_associative_baseline_computes_the_same_scan():
    call = samples.selective_scan_2d()
    assert_close(peers.four_copies(peers.associative, **call.tensors), call.run()[0])
    call = samples.selective_scan(extras=("D", "z", "delta_bias"))
    assert_close(peers.as_1d(peers.associative)(**call.tensors), call.run()[0])
