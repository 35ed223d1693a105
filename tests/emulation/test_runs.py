"""Runs the shared op tests on the two GPU back ends without a GPU, each in a process of its own."""

import shutil
import subprocess

import pytest

from tests.emulation import cuda
from tests.support import ROOT, build_elsewhere, run

SHARED = [
    "-m",
    "pytest",
    "-q",
    "-x",
    "-p",
    "no:cacheprovider",
    "tests/ops",
    "tests/dispatch/test_replay.py",
    "tests/models/test_golden.py",
]
SMOKE = [
    "-k",
    "matches_float64 or any_sizes or grouped or settings or several_spans or small_gpu"
    " or output_widths",
]
SLOW_IN_TRITON = "past_32_bits or same_bits_each or black_input or expanded_inputs"
SLOW_IN_TRITON += " or (test_layouts and not sliced)"
SLOW_IN_TRITON += " or (a_replay_on_new and not (fourier_unit or norm))"
needs_toolkit = pytest.mark.skipif(not cuda.is_possible(), reason="needs g++ and the CUDA toolkit")


def run_interpreted(*selection):
    pytest.importorskip("triton")
    env = {"TRITON_INTERPRET": "1", "OMP_NUM_THREADS": "1"}
    return run(*SHARED, "--only=triton", *selection, env=env).stdout


@pytest.mark.parametrize("part", range(6))
def test_triton_in_its_interpreter(part):
    assert " passed" in run_interpreted(f"--part={part}/6", "-k", f"not ({SLOW_IN_TRITON})")


@pytest.mark.matrix
def test_the_rest_in_tritons_interpreter():
    assert " passed" in run_interpreted("-k", SLOW_IN_TRITON)


def run_emulated(*selection, sanitizer=None, sources=ROOT / "csrc", check=True):
    env = {"OMP_NUM_THREADS": "1"} | (sanitizer_environment(sanitizer) if sanitizer else {})
    module = cuda.build(sanitizer, sources)
    return run(
        *SHARED, "-s", "--only=cuda", f"--emulated-cuda={module}", *selection, env=env, check=check
    )


def sanitizer_environment(sanitizer):
    libraries = ["libtsan.so" if sanitizer == "thread" else "libasan.so", "libstdc++.so"]
    paths = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in libraries
    ]
    return {
        "LD_PRELOAD": " ".join(paths),
        "ASAN_OPTIONS": "detect_leaks=0",
        "TSAN_OPTIONS": "halt_on_error=1 ignore_noninstrumented_modules=1",
    }


@needs_toolkit
def test_cuda_on_cpu_threads():
    assert " passed" in run_emulated().stdout


@needs_toolkit
@pytest.mark.matrix
@pytest.mark.parametrize("sanitizer", ["address,undefined", "thread"])
def test_cuda_under_a_sanitizer(sanitizer):
    assert (
        " passed"
        in run_emulated(*SMOKE if sanitizer == "thread" else [], sanitizer=sanitizer).stdout
    )


@needs_toolkit
@pytest.mark.matrix
@pytest.mark.parametrize(
    ("sanitizer", "right", "wrong", "report"),
    [
        ("thread", "__syncwarp();\n    float sums[4];", "float sums[4];", "data race"),
        ("address,undefined", "if (!this->real) return;", "", "heap-buffer-overflow"),
    ],
    ids=["a removed barrier", "an overrun"],
)
def test_the_sanitizers_catch(tmp_path, sanitizer, right, wrong, report):
    source = shutil.copytree(ROOT / "csrc", tmp_path / "csrc") / "cuda/scan/backward.cu"
    assert right in source.read_text()
    source.write_text(source.read_text().replace(right, wrong))
    result = run_emulated(*SMOKE, sanitizer=sanitizer, sources=tmp_path / "csrc", check=False)
    assert result.returncode != 0
    assert report in result.stderr


@pytest.mark.matrix
def test_cpu_kernels_under_the_sanitizers(tmp_path):
    flags = "-fsanitize=address,undefined -fno-sanitize-recover=all"
    library = build_elsewhere(tmp_path, CXXFLAGS=f"-O1 {flags}", LDFLAGS=flags, SCANFUSE_CUDA="0")
    env = sanitizer_environment("address") | {"PYTHONPATH": str(library)}
    assert str(library) in run("-c", "import scanfuse; print(scanfuse.__file__)", env=env).stdout
    selection = "-k", "not reference and not torch_tools and not million and not 4k"
    assert " passed" in run(*SHARED, "-s", *selection, env=env).stdout
