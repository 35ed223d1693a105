"""The GPU kernels compile, keep to their registers, and fit the GPUs. No GPU is needed.

The calls are those of scanfuse.measure.samples, so a new op's kernels are checked with its record.
"""

import importlib
import importlib.util
import itertools
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from triton.runtime.jit import JITFunction

from benchmarks.gpu.plan import TESTS
from benchmarks.ledger.cases import of_bench
from benchmarks.ledger.run import Run
from benchmarks.machine_code import binary, cuda_code, limits, triton_code
from scanfuse.measure import samples
from scanfuse.measure.bench.cases import Case, standard_cases
from tests.support import ROOT, build_elsewhere, run

SHAPE = (2, 32, 48, 48)
needs_module = pytest.mark.skipif(
    not importlib.util.find_spec("scanfuse._cuda"), reason="built without nvcc"
)


def sampled(dtype=torch.float32):
    draws = samples.CALLS | {"conv3x3 by cuDNN": lambda shape: samples.conv3x3(shape, outputs=160)}
    return [Case(name, "", SHAPE, draw, True, dtype) for name, draw in draws.items()]


def benchmarked():
    return standard_cases(torch.device("cuda"))


def launches(cases, backend="triton"):
    """An op with no kernel on that back end may launch the other's."""
    found = (launch for case in cases for launch in Run(of_bench(case), backend).own_launches)
    return [launch for launch in found if isinstance(launch.kernel, str) == (backend == "cuda")]


def assert_fit(found, target):
    assert found and all(limits.fits_a_grid(launch.grid) for launch in found)
    with triton_code.compiling_for(target):
        distinct = {triton_code.specialisation(k, given): (k, given) for k, _, given in found}
    faults = {
        name: limits.misfit(*launch, target, may_spill=target != "sm_90")
        for name, launch in distinct.items()
    }
    assert {name: fault for name, fault in faults.items() if fault} == {}


def declared_kernels():
    """The Triton functions that no other one names."""
    folder = ROOT / "triton_kernels"
    names = (
        ".".join(p.relative_to(folder).with_suffix("").parts) for p in folder.rglob("[!_]*.py")
    )
    modules = [importlib.import_module(f"scanfuse._triton.{name}") for name in names]
    functions = {f.fn for m in modules for f in vars(m).values() if isinstance(f, JITFunction)}
    named = {name for function in functions for name in function.__code__.co_names}
    own = (f for f in functions if f.__module__.startswith("scanfuse._triton"))
    return {f for f in own if f.__name__ not in named and ".core." not in f.__module__}


def test_every_triton_kernel_compiles_without_spills():
    """One launch of each: a sample's, or for those that no sample reaches, a benchmark's."""
    found = {launch.kernel.fn: launch for launch in launches([*benchmarked(), *sampled()])}
    assert_fit([*found.values()], "sm_90")
    assert {f.__name__ for f in declared_kernels() - found.keys()} == set()


@pytest.mark.parametrize(
    "ops",
    [("channel_norm", "pointwise"), pytest.param((), marks=pytest.mark.matrix)],
    ids=["two ops", "every op"],
)
def test_a_replay_launches_what_triton_would(tmp_path, ops):
    library, source = tmp_path / "libcuda.so.1", Path(__file__).with_name("driver.c")
    flags = "-shared", "-fPIC", f"-Wl,-soname,{library.name}"
    subprocess.run(["cc", *flags, source, "-o", library], check=True)
    places = {"TRITON_LIBCUDA_PATH": str(tmp_path), "TRITON_CACHE_DIR": str(tmp_path / "cache")}
    ran = run("-m", "tests.emulation.launches", library, *ops, env=places)
    assert ran.stdout.count("are alike") == len(ops or samples.CALLS)


@pytest.mark.matrix
@pytest.mark.parametrize("target", triton_code.TARGETS)
def test_triton_on_the_shapes_people_run(target):
    assert_fit(launches(benchmarked()), target)


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_triton_on_the_samples(dtype):
    assert_fit(launches(sampled(dtype)), "sm_90")


@pytest.mark.matrix
@pytest.mark.parametrize("target", ["sm_90", "sm_86", "sm_120"])
def test_specialisations_that_the_gpu_tests_reach(target):
    """Without --cover there are thousands, which take hours for each target."""
    options = "-p", "tests.emulation.compile_only", f"--compile-for={target}", "--only=triton"
    ran = run(
        "-m", "pytest", "-qs", "--cover", "-p", "no:cacheprovider", *options, *TESTS, timeout=None
    )
    assert "with 0 faults" in ran.stdout


def test_new_image_sizes_stop_compiling():
    def kernels(sides):
        shapes = ((1, 32, *size) for size in itertools.product(sides, sides))
        runs = (Run(of_bench(Case("", "", s, samples.channel_norm)), "triton") for s in shapes)
        return set().union(*(one.specialisations() for one in runs))

    assert 0 < len(kernels(range(20, 24))) == len(kernels(range(20, 40))) <= 2


def assert_cuda_fits(module, target):
    usages = binary.resources(module, f"-arch={target}")
    sources = (path.read_text() for path in (ROOT / "csrc/cuda").rglob("*.cu"))
    assert len(usages) >= sum(source.count("__global__") for source in sources) > 0
    assert [name for name, usage in usages.items() if usage["SHARED"] > 16 << 10] == []
    assert target != "sm_90" or [name for name, usage in usages.items() if usage["STACK"]] == []


@needs_module
def test_cuda_kernels_keep_to_their_registers():
    assert_cuda_fits(Path(importlib.util.find_spec("scanfuse._cuda").origin).read_bytes(), "sm_90")


@needs_module
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_launch_error_is_an_exception():
    from scanfuse import _cuda

    with pytest.raises(RuntimeError, match="CUDA kernel did not start: "):
        _cuda.hermitian_step((0, 0), torch.zeros(1, 1, 1, 1, 2))


@needs_module
def test_cuda_grids_on_the_shapes_people_run():
    if reason := cuda_code.why_unavailable():
        pytest.skip(reason)
    found = [
        started
        for launcher, _, arguments in launches(benchmarked(), "cuda")
        for started in cuda_code.launches_of(launcher, [*arguments.values()])
    ]
    assert found
    for launch in found:
        assert limits.fits_a_grid(launch.grid) and min(launch.grid) > 0, launch.kernel.name
        assert 0 < launch.threads <= 1024, launch.kernel.name
        # Any GPU gives a block 48 KiB without being asked.
        assert launch.dynamic_shared + launch.kernel.usage["SHARED"] <= 49 << 10, launch.kernel.name


@pytest.mark.matrix
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_compiles_for_each_generation(tmp_path):
    library = build_elsewhere(tmp_path, TORCH_CUDA_ARCH_LIST="8.0;8.6;9.0;10.0;12.0")
    module = next(library.glob("scanfuse/_cuda*")).read_bytes()
    for target in ("sm_80", "sm_86", "sm_90", "sm_100", "sm_120"):
        assert_cuda_fits(module, target)
    assert "sm_120" in binary.cuobjdump(module, "-lptx")
