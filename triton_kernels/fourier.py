"""The Fourier unit's channel mix, ReLU and Hermitian step, on the spectrum as cuFFT leaves it.

A program mixes a block of frequencies into a block of channels. The Hermitian step touches one or
two columns, so it is a small launch of its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from .core.maps import SIDES, pixel_block, project, read_pixels, write_pixels
from .core.tiles import dot_side, launch, product, read_vector, write

POINTS = tl.constexpr(64)


@triton.jit(do_not_specialize=SIDES)
def _mix_kernel(
    out: tl.tuple,
    spectrum: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    RELU: tl.constexpr,
    MASK: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    points = pixel_block(tl.program_id(0) // TILES, height, width, POINTS)
    rows = tl.program_id(0) % TILES * BLOCK + tl.arange(0, BLOCK)
    mixed = project(spectrum, points, weight, (), rows, OUTPUTS, INPUTS)
    mixed += read_vector(bias, rows, OUTPUTS)
    if RELU:
        passed = read_pixels(out, points, rows, OUTPUTS) if MASK else mixed
        mixed = tl.where(mixed <= 0, 0.0, passed)
    write_pixels(out, points, rows, OUTPUTS, mixed)


def spectral_product(
    out: Tensor, spectrum: Tensor, weight: Tensor, bias: Tensor | None, relu: bool, mask: bool
) -> None:
    batch, height, columns = out.shape[:3]
    block = dot_side(weight.shape[0], 64)
    programs = (
        batch * triton.cdiv(height * columns, POINTS.value) * triton.cdiv(weight.shape[0], block)
    )
    sizes = height, columns, *weight.shape, block
    launch(_mix_kernel, programs, out, spectrum, weight, bias, *sizes, relu, mask)


@triton.jit(do_not_specialize=SIDES)
def _hermitian_kernel(
    edges: tl.tuple, height: tl.tensor, width: tl.tensor, PARTS: tl.constexpr
) -> None:
    """A program owns some rows of the upper half, and their mirror images."""
    here = pixel_block(tl.program_id(0), height // 2 + 1, width, POINTS)
    there = here[0], tl.where(here[1] == 0, 0, height - here[1]), here[2], here[3]
    for first in range(0, PARTS, 16):
        c = first + tl.arange(0, 16)
        sign = (1.0 - 2.0 * (c % 2))[None, :]
        mean = (read_pixels(edges, here, c, PARTS) + sign * read_pixels(edges, there, c, PARTS)) / 2
        tl.debug_barrier()
        write_pixels(edges, here, c, PARTS, mean)
        write_pixels(edges, there, c, PARTS, sign * mean)


def hermitian_step(edges: Tensor) -> None:
    batch, height, columns, channels, _ = edges.shape
    programs = batch * triton.cdiv((height // 2 + 1) * columns, POINTS.value)
    launch(_hermitian_kernel, programs, edges, height, columns, 2 * channels)


@triton.jit(do_not_specialize=SIDES)
def _weight_kernel(
    parts: tl.tuple,
    spectrum: tl.tuple,
    passed: tl.tuple,
    height: tl.tensor,
    width: tl.tensor,
    jobs: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> None:
    """Each row of a part is the weight's gradient, and then the bias's. `width` is the map's."""
    ACROSS: tl.constexpr = (INPUTS + 31) // 32
    TILES: tl.constexpr = (OUTPUTS + 31) // 32 * ACROSS
    part, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    rows, columns = tile // ACROSS * 32 + tl.arange(0, 32), tile % ACROSS * 32 + tl.arange(0, 32)
    dweight, dbias = tl.zeros((32, 32), tl.float32), tl.zeros((POINTS, 32), tl.float32)
    block = part
    while block < jobs:
        points = pixel_block(block, height, width // 2 + 1, POINTS)
        times = tl.where((points[2] == 0) | (2 * points[2] == width), 1.0, 2.0)
        counted = read_pixels(passed, points, rows, OUTPUTS) * times[:, None]
        dweight += product(tl.trans(counted), read_pixels(spectrum, points, columns, INPUTS))
        dbias += counted
        block += tl.num_programs(0) // TILES
    real = (rows < OUTPUTS)[:, None]
    write(parts, (part,), rows, columns, real & (columns < INPUTS)[None, :], dweight)
    if tile % ACROSS == 0:
        write(parts, (part,), rows, INPUTS + tl.arange(0, 1), real, tl.sum(dbias, 0)[:, None])


def spectral_weight_parts(parts: Tensor, spectrum: Tensor, passed: Tensor, width: int) -> None:
    (batch, height, columns) = spectrum.shape[:3]
    outputs = parts.shape[1]
    inputs = parts.shape[2] - 1
    programs = len(parts) * triton.cdiv(outputs, 32) * triton.cdiv(inputs, 32)
    blocks = batch * triton.cdiv(height * columns, POINTS.value)
    launch(
        _weight_kernel, programs, parts, spectrum, passed, height, width, blocks, outputs, inputs
    )
