"""Counts what a kernel executes in one launch, from its sm_90 code. It needs no GPU.

Sampled warps are walked through the code with the launch's real arguments, so every loop counts
times its trips. An instruction counts once per warp that comes to it, even if predicated off, as it
takes an issue slot all the same. Data in memory is unknown: `Counts.doubts` lists each branch that
depends on it, and the true count then lies between about `fewest` and `instructions`.
"""

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from benchmarks.machine_code.binary import Kernel, digest, remembered
from benchmarks.machine_code.flow import Flow
from benchmarks.machine_code.semantics import Threads
from benchmarks.machine_code.walk import Walk

SAMPLED_WARPS = 128
OPERAND_TYPES = {"TF32": "tf32", "BF16": "bfloat16"}


def address(x: Tensor) -> int:
    """One that a meta tensor could have: not null, and aligned as its storage would be."""
    return (1 << 40) + x.storage_offset() * x.element_size()


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, int, int]
    threads: int  # per block
    dynamic_shared: int
    arguments: tuple[bytes, ...]


@dataclass
class Counts:
    """Instructions are per warp: times 32, they are per thread."""

    opcodes: Counter[str]  # over the whole launch
    fewest: float  # instructions, if data skips all that it can
    longest: float  # the instructions of the busiest warp
    warps: int
    block_warps: int
    registers: int
    shared_bytes: int
    spilled_bytes: int
    doubts: list[str]

    def of(self, *prefixes: str) -> float:
        return sum(count for opcode, count in self.opcodes.items() if opcode.startswith(prefixes))

    @property
    def instructions(self) -> float:
        return self.opcodes.total()

    @property
    def barriers(self) -> float:
        """Block barriers, once for each warp that waits at one."""
        return self.of("BAR.")

    @property
    def special(self) -> float:
        return self.of("MUFU")

    @property
    def matrix(self) -> float:
        return self.of("HMMA", "HGMMA")

    @property
    def matrix_flops(self) -> Counter[str]:
        """By operand type, as executed: with padding, and all three products of tf32x3."""
        flops: Counter[str] = Counter()
        for opcode, count in self.opcodes.items():
            if shape := re.match(r"HMMA\.16(8)(\d+)|HGMMA\.64x(\d+)x(\d+)", opcode):
                n, k = map(int, filter(None, shape.groups()))  # a warp has 16 rows in both
                kind = OPERAND_TYPES.get(opcode.rpartition(".")[2], "float16")
                flops[kind] += 2 * 16 * n * k * count
        return flops

    @property
    def resident_blocks(self) -> int:
        """On one SM of an H100. Each quarter of it has 16,384 registers, dealt 256 at a time."""
        by_registers = 4 * (64 // math.ceil(self.registers / 8))
        by_shared = (228 << 10) // (math.ceil((self.shared_bytes + 1024) / 128) * 128)
        return min(32, min(64, by_registers) // self.block_warps, by_shared)

    @property
    def resident_warps(self) -> int:
        return self.resident_blocks * self.block_warps


def _sample(launch: Launch, block_warps: int, warps: int) -> dict[str, np.ndarray]:
    """The special registers of one warp from each equal share of the launch."""
    count = min(warps, SAMPLED_WARPS)
    edges = np.arange(count + 1) * warps // count
    chosen = np.random.default_rng(0).integers(edges[:-1], edges[1:]).repeat(32)
    lane = np.tile(np.arange(32), count)
    z, y, x = np.unravel_index(chosen // block_warps, launch.grid[::-1])
    places = {"TID.X": chosen % block_warps * 32 + lane, "TID.Y": 0 * lane, "TID.Z": 0 * lane}
    places |= {"CTAID.X": x, "CTAID.Y": y, "CTAID.Z": z, "LANEID": lane, "CgaCtaId": 0 * lane}
    return {f"SR_{name}": value for name, value in places.items()}


def _doubts(walk: Walk) -> Sequence[str]:
    branches = ", ".join(f"{16 * at:#x}" for at in sorted(walk.undecided))
    return [
        *[f"data decides the branches at {branches}"] * bool(branches),
        *(
            f"only data ends the loop at {16 * at:#x}: counted once"
            for at in sorted(walk.unbounded)
        ),
        *["a long loop's trips differ, and were sampled"] * walk.uneven,
    ]


_flow = functools.cache(Flow)
_METHOD = digest(b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))))


@functools.cache
def count(launch: Launch) -> Counts:
    _, *settings = vars(launch).values()
    key = _METHOD, digest(launch.kernel.cubin), launch.kernel.name, settings
    return remembered(key, lambda: count_afresh(launch))


def count_afresh(launch: Launch) -> Counts:
    kernel, flow = launch.kernel, _flow(launch.kernel)
    block_warps = math.ceil(launch.threads / 32)
    warps = math.prod(launch.grid) * block_warps
    banks = kernel.banks(launch.grid, launch.threads, launch.arguments)

    def walked(generous: bool) -> tuple[Walk, np.ndarray]:
        threads = Threads(_sample(launch, block_warps, warps), banks)
        threads.active = threads.registers["SR_TID.X"] < launch.threads
        walk = Walk(flow, threads, generous)
        return walk, sum(len(flow.blocks[at].code) * n for at, n in walk.visits.items())

    walk, per_warp = walked(True)
    opcodes: Counter[str] = Counter()
    for start, visits in walk.visits.items():
        times = float(visits.mean()) * warps
        opcodes.update({name: n * times for name, n in flow.blocks[start].opcodes.items()})
    return Counts(
        opcodes,
        fewest=float((walked(False)[1] if walk.undecided else per_warp).mean()) * warps,
        longest=float(per_warp.max()),
        warps=warps,
        block_warps=block_warps,
        registers=kernel.usage["REG"],
        # What a kernel declares includes the 1 KiB that the system takes from each block.
        shared_bytes=max(0, kernel.usage["SHARED"] - 1024) + launch.dynamic_shared,
        spilled_bytes=kernel.usage["STACK"],
        doubts=[*_doubts(walk)],
    )
