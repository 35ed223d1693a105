"""A pytest plugin that compiles each Triton kernel which the tests would launch on a GPU.

    pytest -p tests.emulation.compile_only --compile-for=sm_90,sm_86 --only=triton tests/ops

Nothing is launched, so the tests' own verdicts mean nothing. The exit status is the compiler's.
"""

import collections
import contextlib
import dataclasses

import pytest
import torch
from triton.runtime.jit import KernelInterface

from benchmarks.machine_code import limits, triton_code
from scanfuse import backends
from scanfuse.measure import check
from tests import support

_reached = collections.defaultdict(dict)  # by kernel and specialisation: its arguments and forms


def pytest_addoption(parser):
    parser.addoption("--compile-for", default="", help="targets, by commas; with none, it counts")
    parser.addoption(
        "--cover", action="store_true", help="only enough to have each argument's forms"
    )
    parser.addoption("--share", default="0/1", help="I/N compiles the I-th of N shares")


def _emptied(value):
    """Triton sees only a tensor's dtype and alignment."""
    if torch.is_tensor(value):
        return value.new_empty(16)[value.data_ptr() % 16 // value.itemsize :]
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_emptied, value))
    return value


def _forms(trait, place=()):
    """Each dtype, layout, setting and tile size. Counts that are no power of 2 are one form."""
    trait = getattr(trait, "value", trait)
    if isinstance(trait, tuple):
        return {form for i, part in enumerate(trait) for form in _forms(part, (*place, i))}
    return {(place, "ragged" if type(trait) is int and trait & (trait - 1) else repr(trait))}


def _note(kernel, arguments):
    with triton_code.compiling_for("sm_90"):
        traits = triton_code.traits(kernel, arguments)
    if (name := str(traits)) not in _reached[kernel.fn]:
        kept = {key: _emptied(value) for key, value in arguments.items()}
        _reached[kernel.fn][name] = kernel, kept, _forms(tuple(traits.values()))


def _covering(launches):
    left = set().union(*(forms for *_, forms in launches))
    while left:
        yield (best := max(launches, key=lambda launch: len(launch[2] & left)))
        left -= best[2]


def _fault(kernel, arguments, target):
    try:
        return limits.misfit(kernel, arguments, target)
    except Exception as error:
        return f"does not compile: {error}\n{error.__cause__ or ''}"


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
    config.option.tbstyle, config.option.no_summary = "no", True
    KernelInterface.__getitem__ = lambda kernel, _: (
        lambda *args, **named: _note(
            kernel, dict(zip(kernel.arg_names, args, strict=False)) | named
        )
    )
    on_cpu = dataclasses.replace(backends.BACKENDS["triton"], device="cpu", automatic=False)
    backends.BACKENDS["triton"] = on_cpu


def pytest_sessionfinish(session):
    option, faults = session.config.option, 0
    choose = _covering if option.cover else list
    chosen = [launch for own in _reached.values() for launch in choose(own.values())]
    share, shares = map(int, option.share.split("/"))
    print(f"\n{sum(map(len, _reached.values()))} specialisations were reached", flush=True)
    for target in filter(None, option.compile_for.split(",")):
        for kernel, arguments, _ in chosen[share::shares]:
            if fault := _fault(kernel, arguments, target):
                faults += 1
                with triton_code.compiling_for(target):
                    print(triton_code.specialisation(kernel, arguments), fault, flush=True)
        print(f"{len(chosen[share::shares])} were compiled for {target}", flush=True)
    print(f"with {faults} faults")
    session.exitstatus = int(bool(faults) or not chosen)
