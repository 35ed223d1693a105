"""A pytest plugin that compiles each Triton kernel which the tests would launch on a GPU.

    pytest -p tests.emulation.compile_only --compile-for=sm_90,sm_86 --only=triton tests/ops

Nothing is launched, so the tests' own verdicts mean nothing. The exit status is the compiler's.
"""

import collections
import contextlib
import dataclasses
import sys

import pytest
from triton.runtime.jit import KernelInterface

from benchmarks.machine_code import limits, triton_code
from scanfuse import backends
from scanfuse.measure import check
from tests import support

_seen, _faults = collections.defaultdict(set), []  # specialisations, by kernel


def pytest_addoption(parser):
    parser.addoption("--compile-for", default="", help="targets, by commas; with none, it counts")
    parser.addoption("--at-most", type=int, default=sys.maxsize, help="specialisations of a kernel")


def _compile(kernel, arguments, targets, most):
    with triton_code.compiling_for("sm_90"):
        name = triton_code.specialisation(kernel, arguments)
    seen = _seen[name.split()[0].removeprefix("scanfuse._triton.")]
    for target in targets if name not in seen and len(seen) < most else ():
        try:
            fault = limits.misfit(kernel, arguments, target)
        except Exception as error:
            fault = f"does not compile: {error}\n{error.__cause__ or ''}"
        if fault:
            _faults.append(fault)
            print(f"\n{name} for {target} {fault}", file=sys.__stdout__, flush=True)
    seen.add(name)


def _without_an_oracle(*_, **__):
    raise NotImplementedError


def _as_far_as_the_oracle(*arguments, compare=support.assert_matches, **keywords):
    with contextlib.suppress(NotImplementedError):
        compare(*arguments, **keywords)


# Before conftest.py and the tests import them: a test goes on past its comparisons, to its later
# launches, and none is left out as too slow to emulate.
support.Oracle, support.assert_matches = _without_an_oracle, _as_far_as_the_oracle
support.is_emulated, check.relative_error = lambda _: False, lambda *_: 0.0


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    targets = [*filter(None, config.getoption("--compile-for").split(","))]
    config.option.tbstyle, config.option.no_summary = "no", True

    def launcher(kernel, _):
        return lambda *args, **named: _compile(
            kernel,
            dict(zip(kernel.arg_names, args, strict=False)) | named,
            targets,
            config.getoption("--at-most"),
        )

    KernelInterface.__getitem__ = launcher
    on_cpu = dataclasses.replace(backends.BACKENDS["triton"], device="cpu", automatic=False)
    backends.BACKENDS["triton"] = on_cpu


def pytest_sessionfinish(session):
    counts = collections.Counter({kernel: len(names) for kernel, names in _seen.items()})
    print("", *(f"{count:6} {kernel}" for kernel, count in counts.most_common()), sep="\n")
    print(f"{counts.total()} specialisations were reached, with {len(_faults)} faults")
    session.exitstatus = int(bool(_faults) or not _seen)
