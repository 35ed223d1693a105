"""What the tests share."""

import contextlib
import dataclasses
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import scanfuse as sf
from scanfuse import backends
from scanfuse.dispatch import precision
from scanfuse.measure import check
from tests.oracle import TF32_EPS, Oracle, noting_choices

ROOT = Path(__file__).parents[1]
TORCHRUN = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
TORCHRUN += ("--nproc-per-node=2",)
NARROW_OPERANDS = pytest.mark.parametrize(
    "operands", ["tf32", torch.bfloat16, torch.float16], ids=str
)
TINY_SR = {"groups": 1, "blocks": 1, "width": 8, "encoder_blocks": 1, "d_state": 3}
TINY_SR |= {"head_width": 16, "heads": 2, "hidden_width": 12}
TINY_C2 = {"widths": (8, 8, 16), "depths": (1, 1, 1), "latent_depth": 1, "refine_depth": 1}


def tiny_mambasr(**changes):
    return sf.models.MambaSR(**TINY_SR | changes)


def tiny_c2ssm(**changes):
    return sf.models.C2SSM(**TINY_C2 | changes)


def is_emulated(variant):
    return variant.backend in ("triton", "cuda") and variant.device == "cpu"


def needs(variant, call):
    if not variant.has(call.family):
        pytest.skip(f"{variant} has no kernel for {call.family}")
    return call


def changed(call, change):
    """The call with `change` applied to each floating tensor."""
    tensors = {n: change(t) if t.is_floating_point() else t for n, t in call.tensors.items()}
    return dataclasses.replace(call, tensors=tensors)


@contextlib.contextmanager
def poisoned_memory():
    """New tensors hold NaN, so that what a kernel leaves unwritten shows."""
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)


def _multiplies_pairs():
    return backends.kernels("cpu").has_pair_dot


def assert_matches(variant, call, layout=lambda t: t, **tolerance):
    """Outputs and every gradient, against the float64 reference."""
    with poisoned_memory(), noting_choices() as choices:
        found = check.results(call, lambda t: layout(t.to(variant.device)))
    dtype = next(iter(call.tensors.values())).dtype
    oracle = Oracle(call, choices, torch.finfo(dtype).eps)
    assert {n: t.shape for n, t in found.items()} == {n: t.shape for n, t in oracle.exact.items()}
    in_pairs = dtype == torch.bfloat16 and variant.backend == "cpu" and _multiplies_pairs()
    on_cpu = [dtype if call.rounds_inside or in_pairs else None]
    plain_in = {"reference": [], "cpu": on_cpu}.get(variant.backend, [dtype])
    allowed = call.tolerance.in_dtype(dtype)._replace(**tolerance)
    assert not oracle.faults(found, allowed, plain_in if dtype.itemsize == 2 else [])
    return found


def assert_narrow_products_match(variant, call, operands):
    """With the precision policy answering "tf32", or on tensors of a half dtype."""
    if variant.backend != "triton":
        pytest.skip("only Triton narrows products")
    if operands != "tf32":
        assert_matches(variant, changed(call, lambda t: t.to(operands)))
        return
    with mock.patch.object(precision, "operands", lambda *_: "tf32"), noting_choices() as choices:
        found = check.results(call, lambda t: t.to(variant.device))
    assert not Oracle(call, choices, TF32_EPS).faults(found, call.tolerance, [operands])


def assert_close(value, expected, tolerance=check.OUTPUT_TOLERANCE):
    assert value.shape == expected.shape
    assert check.relative_error(value, expected) <= tolerance


def heed_ctrl_c():
    """A shell starts its background jobs with SIGINT ignored, and their children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def run(*arguments, env=None, check=True, **options):
    """Runs Python in a process of its own."""
    command = [sys.executable, *map(str, arguments)]
    options = {"cwd": ROOT, "capture_output": True, "text": True, "timeout": 1800, **options}
    with mock.patch.dict(os.environ, env or {}):
        result = subprocess.run(command, **options)
    assert not (check and result.returncode), result.stdout[-6000:] + result.stderr[-6000:]
    return result


def build_elsewhere(folder, **env):
    """Builds a copy of the package under other settings. Returns the folder that holds it."""
    for name in ("csrc", "pysrc", "triton_kernels"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    run("setup.py", "build", "--build-lib=lib", cwd=folder, env=env)
    return folder / "lib"
