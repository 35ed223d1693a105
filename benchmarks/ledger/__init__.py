"""What the GPU path costs, counted without a GPU and held to budgets.

    python -m benchmarks.ledger [FAMILY ...]    each figure beside its budget; exits 1 on a miss
      -k TEXT         only the cases whose names contain it
      --backend NAME  only triton, cuda or default
      --quick         only the budgets that need no compiling: launches, bytes, memory, waits
      --launches      each case's launches too, by kernel: instructions, registers, estimate, limit
      --opcodes       and each kernel's commonest instructions
      --record        makes tests of the budgets that are met
      --sweep SEED    draws cases as `scanfuse bench --sweep` does; FAMILY is then one of its ops
      --table [PAGE]  prints the figures in Markdown too, or ends that page with them

Each family has a file here with a list `BUDGETS`. A `Case` makes a call on meta tensors, and a
`Budget` takes one figure from its `Run` (see run.py), for instance:

    case = layer("FFTConv 64 wide", lambda: sf.nn.FFTConv(64), (1, 64, 270, 480))
    Budget(case, "launches", lambda run: run.launches, 14)
    Budget(case.trained(), "barriers", lambda run: run.backward.total("barriers"), 1e6, CODE)

`--record` adds the names of those that are met to met/FAMILY.txt, and tests/benchmarks/
test_ledger.py holds them from then on: under `make matrix` if they need compiling, else in CI.

A kernel need not describe itself. Its instructions come from its code (benchmarks/machine_code),
and its FLOPs from its op's multiply-adds, in the type that `kernels.operands` gave. Its bytes are
each tensor argument once; in a 2D scan, a (batch, 1, L, D) argument once for each direction, of
which a launch has all unless it has an argument or field `directions`. Where that is wrong, pass a
view of just what the launch touches, or state it: `@triton.jit(launch_metadata=f)`, with
`f(grid, _, arguments)` returning `{"bytes": n}`.

The CUDA back end is counted once the package has been built in this checkout, for sm_90.
"""

import importlib

from benchmarks.ledger.budgets import Budget

FAMILIES = ("scan", "cluster", "fourier", "conv", "norm", "head", "modulator", "models")


def budgets_of(family: str) -> list[Budget]:
    return importlib.import_module(f"{__name__}.{family}").BUDGETS
