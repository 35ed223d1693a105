"""The GPU kernels compile, keep to their registers, and fit the GPUs. No GPU is needed."""

import importlib.util
import itertools
import shutil

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import instructions, offline
from scanfuse.measure import samples
from scanfuse.measure.bench.cases import standard_cases
from tests.emulation import cuda
from tests.support import build_elsewhere, run

SHARED_BYTES = {"sm_80": 163 << 10, "sm_90": 227 << 10, "sm_100": 227 << 10, "gfx942": 64 << 10}
needs_module = pytest.mark.skipif(
    not importlib.util.find_spec("scanfuse._cuda"), reason="built without nvcc"
)


def _both_ways(call, dtype=torch.float32):
    floats = {
        n: t.to(dtype).requires_grad_() for n, t in call.tensors.items() if t.is_floating_point()
    }
    if isinstance(call.function, torch.nn.Module):
        call.function.to(dtype)
    y = call.run(call.tensors | floats)[-1]
    y.backward(torch.empty_like(y))


def _assert_fits(function, target):
    launches = offline.compile_launches(function, target)
    assert launches
    for launch in launches:
        assert launch.grid[0] < 2**31 and len(launch.grid) == 1
        assert launch.kernel.metadata.shared <= SHARED_BYTES[target]
        if target.startswith("sm"):
            (usage,) = offline.resources(launch.kernel.asm["cubin"]).values()
            assert usage["REG"] * 32 * launch.kernel.metadata.num_warps <= 65536
            assert target != "sm_90" or usage["STACK"] == 0, launch.kernel.name


def every_triton_kernel(dtype=torch.float32):
    for draw in samples.CALLS.values():
        if (call := draw((2, 32, 48, 48))).family in offline.backends.kernel_names("triton"):
            _both_ways(call, dtype)


def every_benchmark_shape():
    for case in standard_cases(torch.device("cuda")):
        if case.op != "orders":
            _both_ways(case.draw(case.shape))


def test_triton_kernels_compile_without_spills():
    _assert_fits(every_triton_kernel, "sm_90")


@pytest.mark.matrix
@pytest.mark.parametrize("target", offline.TARGETS)
def test_triton_on_the_shapes_people_run(target):
    _assert_fits(every_benchmark_shape, target)


@pytest.mark.matrix
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_triton_in_half_precision(dtype):
    _assert_fits(lambda: every_triton_kernel(dtype), "sm_90")


def test_new_image_sizes_stop_compiling():
    def sizes(sides):
        return lambda: [
            samples.channel_norm((1, 32, *size)).run() for size in itertools.product(sides, sides)
        ]

    few, many = (offline.compile_launches(sizes(range(20, end)), "sm_90") for end in (24, 40))
    assert len(few) == len(many) <= 2


def _assert_cuda_fits(binary, target):
    usages = offline.resources(binary, f"-arch={target}")
    assert len(usages) >= 17
    assert [name for name, usage in usages.items() if usage["SHARED"] > 16 << 10] == []
    assert target != "sm_90" or [name for name, usage in usages.items() if usage["STACK"]] == []


@needs_module
def test_cuda_kernels_keep_to_their_registers():
    _assert_cuda_fits(offline.cuda_module().read_bytes(), "sm_90")


@needs_module
def test_the_cuda_scans_instructions_per_update():
    counts = instructions.cuda_counts()
    assert 4 < sum(counts["output"]) <= 9
    assert 12 < sum(counts["checkpoint"] + counts["reverse"]) <= 30


@needs_module
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_launch_error_is_an_exception():
    from scanfuse import _cuda

    with pytest.raises(RuntimeError, match="CUDA kernel did not start: "):
        _cuda.hermitian_step((0, 0), torch.zeros(1, 1, 1, 1, 2))


@pytest.mark.skipif(not cuda.is_possible(), reason="needs g++ and the CUDA toolkit")
def test_cuda_grids_on_the_shapes_people_run():
    script = """
import sys
from benchmarks import offline
from tests.emulation import cuda, test_compiling
cuda.install(sys.argv[1])
with offline.meta_tensors_on("cuda"):
    test_compiling.every_benchmark_shape()
print("all launched")
"""
    assert "all launched" in run("-c", script, cuda.build()).stdout


@pytest.mark.matrix
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_cuda_compiles_for_three_generations(tmp_path):
    library = build_elsewhere(tmp_path, TORCH_CUDA_ARCH_LIST="8.0;9.0;10.0")
    binary = next(library.glob("scanfuse/_cuda*")).read_bytes()
    for target in ("sm_80", "sm_90", "sm_100"):
        _assert_cuda_fits(binary, target)
    assert "sm_100" in offline.cuobjdump(binary, "-lptx")
