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


def triton_counts() -> dict[str, list[float]]:
    launches = offline.compile_launches(mambasr_training_step, "sm_90")
    names = ["summary", "carry", "output", "checkpoint", "carry back", "reverse"]
    sass = [offline.cuobjdump(launch.kernel.asm["cubin"], "-sass") for launch in launches]
    return {
        name: per_update(code)
        for name, code in zip(names, sass, strict=True)
        if "carry" not in name
    }


def cuda_counts() -> dict[str, list[float]]:
    """Of the installed module's kernels for the usual case: no gate, and B and C vary in time."""
    sass = offline.cuobjdump(offline.cuda_module().read_bytes(), "-sass", "-arch=sm_90")
    functions = dict(re.findall(r"Function : (\S+)(.*?)\.{10}", sass, re.DOTALL))
    marks = {
        "summary": "SweepE0ELb0",
        "output": "SweepE1ELb0",
        "checkpoint": "SweepE2ELb0",
        "reverse": "reverse_kernelILb0ELb0",
    }
    return {
        name: per_update(code)
        for name, mark in marks.items()
        for symbol, code in functions.items()
        if mark in symbol
    }


def main() -> None:
    for backend, counts in (("triton", triton_counts()), ("cuda", cuda_counts())):
        for name, loops in counts.items():
            print(f"{backend:7} {name:11} {' + '.join(f'{count:.1f}' for count in loops)}")


if __name__ == "__main__":
    main()
