"""Kernels whose work can be counted by hand."""

import shutil
import struct
import subprocess

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from benchmarks.machine_code import Counts, Launch, count, count_afresh, walk  # noqa: E402
from benchmarks.machine_code.binary import Kernel  # noqa: E402
from benchmarks.machine_code.triton_code import launch_of  # noqa: E402

X = torch.empty(1 << 20, device="meta")


def counted(kernel, programs, warps=1, **arguments):
    return count(launch_of(kernel, (programs,), {"x": X, "num_warps": warps, **arguments}))


@triton.jit(do_not_specialize=("jobs", "steps"))
def nested(x, jobs, steps):
    at = x + tl.arange(0, 32)
    value = tl.load(at)
    for _job in range(tl.program_id(0), jobs, tl.num_programs(0)):
        for _step in range(steps):
            value = tl.exp2(value)
        tl.debug_barrier()
    tl.store(at, value)


@pytest.mark.parametrize(("jobs", "steps"), [(0, 5), (7, 1), (30, 37), (5000, 8_294_400)])
def test_every_loop_counts_times_its_trips(jobs, steps):
    counts = counted(nested, 4, jobs=jobs, steps=steps)
    assert (counts.barriers, counts.doubts) == (jobs, [])
    assert (
        0 <= counts.special - jobs * steps <= 3 * jobs
    )  # an unrolled loop ends in predicated steps


def test_leaps_give_what_walking_each_trip_gives(monkeypatch):
    launch = launch_of(nested, (3,), {"x": X, "num_warps": 1, "jobs": 40, "steps": 203})
    leapt = count(launch)
    monkeypatch.setattr(walk, "FIRST_TRIPS", 1000)
    assert count_afresh(launch) == leapt


@triton.jit(do_not_specialize=("a", "b"))
def computed(x, a, b):
    at = x + tl.arange(0, 32)
    value, wide = tl.load(at), a.to(tl.int64) * 1_000_003
    trips = a // b % 50 + tl.minimum(a ^ b, 9) + (wide // b >> 3) % 11 + tl.abs(a - b) % 7
    while trips > 0:
        tl.debug_barrier()
        trips -= 1
    tl.store(at, value)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 2**31 - 1), st.integers(1, 2**31 - 1))
def test_trips_that_take_arithmetic_to_find(a, b):
    trips = a // b % 50 + min(a ^ b, 9) + (a * 1_000_003 // b >> 3) % 11 + abs(a - b) % 7
    assert counted(computed, 1, a=a, b=b).barriers == trips


@triton.jit
def triangle(x):
    at = x + tl.arange(0, 32)
    value = tl.load(at)
    for _ in range(tl.program_id(0)):
        value = tl.exp2(value)
    tl.store(at, value)


def test_a_large_grid_is_sampled():
    counts = counted(triangle, 1000)
    assert counts.special == pytest.approx(1000 * 999 / 2, rel=0.005)
    assert counts.longest == pytest.approx(2 * counts.instructions / 1000, rel=0.05)


@triton.jit
def guided(x, most, BOUNDED: tl.constexpr):
    at = x + tl.arange(0, 32)
    value, done = tl.load(at), 0
    while (tl.load(x + done) > 0) & ((done < most) | (not BOUNDED)):
        value = tl.exp2(value)
        done += 1
    tl.store(at, value)


def test_what_data_decides_is_reported():
    early = counted(guided, 1, most=500, BOUNDED=True)
    assert early.special == 500 and early.fewest < 40 and "data decides" in early.doubts[0]
    assert "only data ends the loop" in counted(guided, 1, most=500, BOUNDED=False).doubts[1]


@triton.jit
def product(x, depth, ROWS: tl.constexpr, TYPE: tl.constexpr):
    a = x + tl.arange(0, ROWS)[:, None] * 32 + tl.arange(0, 32)[None, :]
    b = x + tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
    total = tl.zeros((ROWS, 32), tl.float32)
    for k in range(0, depth, 32):
        total += tl.dot(tl.load(a + k).to(TYPE), tl.load(b + k).to(TYPE))
    tl.store(a, total)


@pytest.mark.parametrize(
    ("rows", "dtype", "name"), [(32, tl.float32, "tf32"), (64, tl.bfloat16, "bfloat16")]
)
def test_matrix_instructions_give_a_products_flops(rows, dtype, name):
    counts = counted(product, 10, 4, depth=640, ROWS=rows, TYPE=dtype, num_stages=1)
    assert counts.matrix_flops == {name: 10 * 2 * rows * 32 * 640}
    assert counts.shared_bytes > 0


def test_spills_are_found():
    assert counted(triangle, 1).spilled_bytes == 0
    cramped = counted(product, 1, depth=64, ROWS=32, TYPE=tl.float32, maxnreg=32)
    assert cramped.registers <= 32 and cramped.spilled_bytes > 0


@pytest.mark.parametrize(
    ("registers", "block_warps", "shared", "resident"),
    [(32, 4, 0, 64), (32, 1, 0, 32), (128, 4, 0, 16), (129, 4, 0, 12), (32, 4, 76 << 10, 8)],
)
def test_resident_warps(registers, block_warps, shared, resident):
    assert Counts({}, 0, 0, 0, block_warps, registers, shared, 0, []).resident_warps == resident


LANES = """
extern "C" __global__ void lanes(float* x, long length, int kind) {
  float value = x[threadIdx.x];
  for (long i = threadIdx.x; i < length / kind; i += blockDim.x) value = exp2f(value);
  for (int i = 0; i != kind * 1000; ++i)
    if (i % 4 == 0) __syncthreads();
  x[threadIdx.x] = value;
}
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_warp_runs_as_long_as_its_last_thread(tmp_path):
    (tmp_path / "k.cu").write_text(LANES)
    subprocess.run(["nvcc", "-cubin", "-arch=sm_90", "-ftz=true", "k.cu"], cwd=tmp_path, check=True)
    values = tuple(struct.pack("<q", value) for value in (1 << 40, 3 * (64 * 700 + 1), 3))
    kernel = Kernel((tmp_path / "k.cubin").read_bytes(), "lanes")
    counts = count(Launch(kernel, (1, 1, 1), 64, 0, values))
    assert counts.special - counts.of("MUFU.RCP") == 701 + 700
    assert counts.barriers == pytest.approx(2 * 750, rel=0.1)
