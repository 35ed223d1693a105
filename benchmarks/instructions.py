"""Counts the scan's instructions per state update, from sm_90 machine code. Needs no GPU.

Run as `python -m benchmarks.instructions`. A step loop is an innermost loop with exponentials in
it. Each loop takes one exponential per state update, so their ratio is the figure.
"""

import re
from collections import Counter

import torch

import scanfuse as sf
from benchmarks import offline


def step_loops(sass: str) -> list[Counter[str]]:
    """The opcodes of each innermost loop that holds exponentials and no division."""
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\d+\s+)?([A-Z0-9_.]+)(.*?);", sass)
    code = [(int(address, 16), opcode, operands) for address, opcode, operands in lines]
    jumps = [
        (int(target[1], 16), address)
        for address, opcode, operands in code
        if opcode.startswith("BRA") and (target := re.search(r"0x([0-9a-f]+)", operands))
    ]
    loops = [(start, end) for start, end in jumps if start < end]
    innermost = [a for a in loops if not any(a[0] <= b[0] and b[1] < a[1] for b in loops)]
    bodies = [Counter(op for at, op, _ in code if start <= at <= end) for start, end in innermost]
    return [body for body in bodies if body["MUFU.EX2"] >= 8]


def per_update(sass: str) -> list[float]:
    return [body.total() / body["MUFU.EX2"] for body in step_loops(sass)]


def mambasr_training_step() -> None:
    shapes = (64, 48, 48, 128), (4, 36, 128), (4, 128, 4), (4, 128), (512, 16), (512,)
    x, *parameters = (torch.empty(shape, requires_grad=True) for shape in shapes)
    y = sf.selective_scan_2d(x.permute(0, 3, 1, 2), *parameters)
    y.backward(torch.empty_like(y))


def main() -> None:
    for launch in offline.compile_launches(mambasr_training_step, "sm_90"):
        binary = launch.kernel.asm["cubin"]
        counts = " + ".join(f"{n:.1f}" for n in per_update(offline.cuobjdump(binary, "-sass")))
        (usage,) = offline.resources(binary).values()
        print(f"triton {launch.kernel.name:20} {counts:14} {usage['REG']} registers")


if __name__ == "__main__":
    main()
