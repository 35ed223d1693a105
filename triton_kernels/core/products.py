"""Matrix products on the tensor cores, which add up in float32.

OPERANDS is what the precision policy answers: "float32", "tf32", "bfloat16" or "float16".
"""

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_hip


def operand_dtype(operands: str) -> torch.dtype:
    """Of a tensor that is stored only to be multiplied."""
    return torch.float32 if operands == "tf32" else getattr(torch, operands)


@triton.jit
def operand(x: tl.tensor, OPERANDS: tl.constexpr) -> tl.tensor:
    """x as `multiply` takes it. Apply it once only.

    A tensor core cuts a TF32 operand's last 13 bits, so half a step is added first. Added to the
    bits themselves, it would turn the GPU's NaN into a zero."""
    if OPERANDS == "bfloat16":
        x = x.to(tl.bfloat16)
    elif OPERANDS == "float16":
        x = x.to(tl.float16)
    elif OPERANDS == "tf32" and x.dtype == tl.float32 and not is_hip():
        x += (x.to(tl.int32, bitcast=True) & -0x800000).to(tl.float32, bitcast=True) * 2.0**-11
    else:
        x = x.to(tl.float32)
    return x


@triton.jit
def multiply(
    a: tl.tensor, b: tl.tensor, OPERANDS: tl.constexpr, total: tl.tensor = None
) -> tl.tensor:
    """`total + a @ b` of two results of `operand`. No side may be under 16."""
    if OPERANDS == "bfloat16" or OPERANDS == "float16":
        total = tl.dot(a, b, total)
    elif is_hip():
        total = tl.dot(a, b, total, input_precision="ieee")
    else:  # NVIDIA's "ieee" form holds both operands in registers, and spills
        total = tl.dot(a, b, total, input_precision="tf32" if OPERANDS == "tf32" else "tf32x3")
    return total


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, OPERANDS: tl.constexpr, total: tl.tensor = None) -> tl.tensor:
    """`total + a @ b`, with tiles of any floating type rounded to the nearest OPERANDS."""
    return multiply(operand(a, OPERANDS), operand(b, OPERANDS), OPERANDS, total)
