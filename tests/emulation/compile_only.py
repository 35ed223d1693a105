"""A pytest plugin that compiles each Triton kernel which the tests would launch on a GPU.

    pytest -p tests.emulation.compile_only --compile-for=sm_90,sm_86 --only=triton tests/ops

Nothing is launched, so the tests' own verdicts mean nothing. The exit status is the compiler's.
"""

import contextlib
import dataclasses
import sys

import pytest
from triton.runtime.jit import KernelInterface

from benchmarks.machine_code import limits, triton_code
from scanfuse import backends
from scanfuse.measure import check
from tests import support

_seen, _faults = set(), []


def pytest_addoption(parser):
    parser.addoption("--compile-for", default="", help="targets, by commas; with none, it counts")


def _compile(kernel, arguments, targets):
    with triton_code.compiling_for("sm_90"):
        name = triton_code.specialisation(kernel, arguments)
    for target in targets if name not in _seen else ():
        try:
            fault = limits.misfit(kernel, arguments, target)
        except Exception as error:
            fault = f"does not compile: {error}\n{error.__cause__ or ''}"
        if fault:
            _faults.append(fault)
            print(f"\n{name} for {target} {fault}", file=sys.__stdout__, flush=True)
    _seen.add(name)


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
            kernel, dict(zip(kernel.arg_names, args, strict=False)) | named, targets
        )

    KernelInterface.__getitem__ = launcher
    on_cpu = dataclasses.replace(backends.BACKENDS["triton"], device="cpu", automatic=False)
    backends.BACKENDS["triton"] = on_cpu


def pytest_sessionfinish(session):
    print(f"\n{len(_seen)} specialisations were reached, with {len(_faults)} faults")
    session.exitstatus = int(bool(_faults) or not _seen)
