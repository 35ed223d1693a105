"""Narrow dense convolutions as products over each pixel's window: 3×3, and 2×2 or 4×4 at stride 2
with their transposes. Those read or write the large map in place, so nothing is (un)shuffled.

A program takes a block of the small map's pixels and up to 128 output channels, which stay in
registers. Neighbours come from the cache. A weight is (small map's channels, large one's, S, S).
"""

import triton
import triton.language as tl
from torch import Tensor

from ..core.maps import aligned, pixel_block, shifted, steady, window_places
from ..core.products import dot, operand_dtype
from ..core.sums import OuterSum, add_up, outer_sums
from ..core.tiles import dot_side, fixed, launch, read_vector
from .pointwise import finish, tiling

SIDES = ("height", "width", "large_height", "large_width")
GATHERED = 4096  # a larger weight is worth a launch that lays it out for vector loads


@triton.jit(do_not_specialize=SIDES)
def _window_kernel(
    out: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    residual: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    large_height: tl.tensor,
    large_width: tl.tensor,
    OUTPUTS: tl.constexpr,
    C: tl.constexpr,
    SIZE: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    RELU: tl.constexpr,
    FLIPPED: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    pixels = pixel_block(tl.program_id(0) // TILES, height, width, PIXELS)
    o = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((PIXELS, BLOCK), tl.float32)
    for first in range(0, SIZE * SIZE * C, DEPTH):
        k = first + tl.arange(0, DEPTH)
        places, mask = window_places(x, pixels, k, large_height, large_width, C, SIZE, 2 - SIZE % 2)
        tap = (SIZE * SIZE - 1 - k // C if FLIPPED else k // C).to(tl.int64)
        across = (k % C).to(tl.int64) * weight[2] + tap // SIZE * weight[3] + tap % SIZE * weight[4]
        matrix = tl.load(
            weight[0] + o.to(tl.int64)[:, None] * weight[1] + across[None, :],
            (o < OUTPUTS)[:, None] & (k < SIZE * SIZE * C)[None, :],
            other=0.0,
        )
        total = dot(tl.load(places, mask, other=0.0), tl.trans(matrix), OPERANDS, total)
    finish(out, total + read_vector(bias, o, OUTPUTS), residual, pixels, o, OUTPUTS, RELU)


def _laid_out(weight: Tensor, axis: int, operands: str) -> Tensor:
    """With the axis that is summed over contiguous, and in the operands' type if that is half."""
    if weight.stride(axis) == 1 or weight.numel() <= GATHERED:
        return weight
    dtype = operand_dtype(operands)
    moved = weight.movedim(axis, -1)
    return moved.new_empty(moved.shape, dtype=dtype).copy_(moved).movedim(-1, axis)


def convolve(
    operands: str,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    relu: bool = False,
    flipped: bool = False,
) -> None:
    (batch, height, width, outputs), size = out.shape, weight.shape[2]
    (pixels, block), is_half = tiling(outputs, operands), operands in ("bfloat16", "float16")
    programs = batch * triton.cdiv(height * width, pixels) * triton.cdiv(outputs, block)
    weight = _laid_out(weight, 1, operands)
    tensors = aligned(out), steady(x), fixed(weight), bias, aligned(residual)
    sizes = height, width, *x.shape[1:3], outputs, x.shape[3], size, pixels, block
    depth = dot_side(x.shape[3], 64 if is_half else 32)
    constants = depth, relu, flipped, operands
    launch(_window_kernel, programs, *tensors, *sizes, *constants, stages=3 if is_half else 1)


@triton.jit
def _taps(
    weight: tl.tuple, near: tl.tensor, n: tl.tensor, OUTPUTS: tl.constexpr, SIZE: tl.constexpr
) -> tl.tuple:
    """Where, in a weight whose last axes are (output, S, S), the small map's neighbour `near`
    meets the place n = (row, column, output) of a square of four; and whether it does."""
    u = n // (2 * OUTPUTS) + 3 * (SIZE // 4) - 2 * (near // 3)
    v = n // OUTPUTS % 2 + 3 * (SIZE // 4) - 2 * (near % 3)
    AXES: tl.constexpr = len(weight)
    offsets = (n % OUTPUTS).to(tl.int64) * weight[AXES - 3]
    offsets += u.to(tl.int64) * weight[AXES - 2] + v.to(tl.int64) * weight[AXES - 1]
    meets = n + 0 * near < 4 * OUTPUTS
    if SIZE == 4:
        meets &= (u >= 0) & (u < SIZE) & (v >= 0) & (v < SIZE)
    return weight[0] + offsets, meets


@triton.jit(do_not_specialize=SIDES)
def _transposed_kernel(
    out: tl.tuple,
    x: tl.tuple,
    weight: tl.tuple,
    spread: tl.tuple,
    residual: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    large_height: tl.tensor,
    large_width: tl.tensor,
    OUTPUTS: tl.constexpr,
    C: tl.constexpr,
    SIZE: tl.constexpr,
    PIXELS: tl.constexpr,
    BLOCK: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """Each of the small map's pixels makes its square of four, from itself or from its 3×3."""
    TILES: tl.constexpr = (4 * OUTPUTS + BLOCK - 1) // BLOCK
    REACH: tl.constexpr = SIZE - 1
    DEPTH: tl.constexpr = 16 if C <= 16 else 32
    pixels = pixel_block(tl.program_id(0) // TILES, height, width, PIXELS)
    n = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((PIXELS, BLOCK), tl.float32)
    for first in range(0, REACH * REACH * C, DEPTH):
        k = first + tl.arange(0, DEPTH)
        places, mask = window_places(x, pixels, k, height, width, C, REACH, 1)
        near = (k // C if SIZE == 4 else tl.zeros_like(k))[None, :]
        taps, meets = _taps(weight, near, n[:, None], OUTPUTS, SIZE)
        taps += (k % C).to(tl.int64)[None, :] * weight[1]
        matrix = tl.load(taps, meets & (k < REACH * REACH * C)[None, :], other=0.0)
        total = dot(tl.load(places, mask, other=0.0), tl.trans(matrix), OPERANDS, total)
    if spread is not None:
        for near in tl.static_range(REACH * REACH):
            on_map = shifted(pixels, near // 3 - SIZE // 4, near % 3 - SIZE // 4, height, width)[3]
            taps, meets = _taps(spread, near, n, OUTPUTS, SIZE)
            ones = tl.load(taps, meets, other=0.0).to(tl.float32)
            total += tl.where(on_map[:, None], ones[None, :], 0.0)
    if residual is not None:
        places, mask = window_places(residual, pixels, n, large_height, large_width, OUTPUTS, 2, 2)
        total += tl.load(places, mask, other=0.0).to(tl.float32)
    places, mask = window_places(out, pixels, n, large_height, large_width, OUTPUTS, 2, 2)
    tl.store(places, total, mask)


def convolve_transposed(
    operands: str,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    spread: Tensor | None,
    residual: Tensor | None,
) -> None:
    (batch, height, width, channels), outputs = x.shape, out.shape[3]
    pixels, block = tiling(4 * outputs, operands)
    programs = batch * triton.cdiv(height * width, pixels) * triton.cdiv(4 * outputs, block)
    weight = _laid_out(weight, 0, operands)
    tensors = steady(out), aligned(x), fixed(weight), fixed(spread), steady(residual)
    sizes = height, width, *out.shape[1:3], outputs, channels, weight.shape[2], pixels, block
    launch(_transposed_kernel, programs, *tensors, *sizes, operands)


def window_sums(
    operands: str,
    dweight: Tensor,
    dbias: Tensor | None,
    dspread: Tensor | None,
    small: Tensor,
    large: Tensor,
) -> None:
    size, dspread = dweight.shape[2], None if dspread is None else dspread.movedim(0, -1)
    wanted = OuterSum(dweight.movedim(1, -1), small, large, dbias, dspread)
    add_up(*outer_sums(operands, wanted._replace(window=(size, 2 - size % 2))))
