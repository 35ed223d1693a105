"""The scan, on the shapes that people run. Instructions are a thread's, per state update.
Barriers are per step of 32 channels.
"""

import functools
import math

import torch

import scanfuse as sf
from benchmarks.ledger.budgets import CODE, Budget
from benchmarks.ledger.cases import BOTH, Call, Case, channels_last
from benchmarks.ledger.run import Run

SHAPES = {  # batch, D, N, R, H, W
    "MambaSR training": (64, 128, 16, 4, 48, 48),
    "MambaSR ×4 to 4K": (1, 128, 16, 4, 540, 960),
    "MambaIR training": (4, 360, 16, 12, 64, 64),
    "MambaIR-light training": (8, 72, 10, 4, 64, 64),
    "VMamba-T first stage": (128, 96, 1, 6, 56, 56),
    "VMamba-T last stage": (128, 768, 1, 48, 7, 7),
    "vanilla VMamba-T": (128, 768, 16, 24, 14, 14),
    "one layer at 4K": (1, 64, 16, 2, 2160, 3840),
}
OTHER = 1.4  # what the worse back end may take of an instruction budget


def scan_2d(sizes: tuple[int, ...], dtype: torch.dtype, ordered: bool = False) -> Call:
    batch, D, N, R, H, W = sizes
    weights = [torch.empty(shape, dtype=dtype) for shape in ((4, R + 2 * N, D), (4, D, R))]
    rest = [torch.empty(shape) for shape in ((4, D), (4 * D, N), (4 * D,))]
    tensors = [channels_last((batch, D, H, W), dtype), *weights, *rest]
    orders = sf.orders.snake(H, W) if ordered else None
    return lambda: sf.selective_scan_2d(*tensors, orders=orders), tensors


def scan_1d(batch: int, D: int, N: int, L: int, dtype: torch.dtype) -> Call:
    """In mamba_ssm's layout, with time innermost."""
    shapes = {"u": (D, L), "delta": (D, L), "z": (D, L), "B": (1, N, L), "C": (1, N, L)}
    tensors = {name: torch.empty(batch, *shape, dtype=dtype) for name, shape in shapes.items()}
    tensors |= {"A": torch.empty(D, N), "D": torch.empty(D), "delta_bias": torch.empty(D)}
    return lambda: sf.selective_scan(**tensors, delta_softplus=True), [*tensors.values()]


def budgets(case: Case, batch: int, K: int, D: int, N: int, L: int) -> list[Budget]:
    """Forward figures are of a call without gradients. N = 10 has the budgets of N = 16."""
    most = (50, 130) if N == 1 else (10, 36) if batch * K * D >= 16_384 else (16, 44)
    steps, both = batch * K * L, case.trained()
    better = functools.partial(Budget, other=math.inf)

    def of_pass(way: int, name: str, one: Case) -> list[Budget]:
        def per_update(run: Run) -> float:
            return 32 * getattr(run, name).total("instructions") / (steps * D * N)

        def per_step(run: Run) -> float:
            return getattr(run, name).total("barriers") / (steps * math.ceil(D / 32))

        def resident(run: Run) -> int:
            return min(kernel.resident_warps for kernel in getattr(run, name).main_kernels)

        return [
            Budget(
                one, f"instructions per update, {name}", per_update, most[way], CODE, other=OTHER
            ),
            better(one, f"block barriers per step, {name}", per_step, 1, CODE, "<"),
            better(one, f"warps resident per SM, {name}", resident, (16, 8)[way], CODE, "≥"),
            better(one, "launches", lambda run: run.launches, (5, 16)[way]),
        ]

    return [
        *of_pass(0, "forward", case),
        *of_pass(1, "backward", both),
        Budget(both, "float32 copies", lambda run: run.float32_copies(batch * L), 0, other=1),
        Budget(both, "waits on the host", lambda run: run.waits, 0, other=1),
    ]


BUDGETS: list[Budget] = []
for dtype in (torch.float32, torch.bfloat16):
    for title, sizes in SHAPES.items():
        batch, D, N, _, H, W = sizes
        case = Case(title, functools.partial(scan_2d, sizes), BOTH, dtype)
        BUDGETS += budgets(case, batch, 4, D, N, H * W)
    for batch, D in ((8, 512), (16, 1536)):
        case = Case(
            f"1D {batch}×{D}×2048", functools.partial(scan_1d, batch, D, 16, 2048), BOTH, dtype
        )
        BUDGETS += budgets(case, batch, 1, D, 16, 2048)

ordered = functools.partial(scan_2d, SHAPES["MambaSR training"], ordered=True)
case = Case("sf.orders' own", ordered, BOTH, training=True)
BUDGETS.append(Budget(case, "waits on the host", lambda run: run.waits, 0, other=1))
