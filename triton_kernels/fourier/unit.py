"""The Fourier unit's channel mix, ReLU and Hermitian step, on the spectrum as cuFFT leaves it.

That is a contiguous plane of complex numbers per channel. A program reads and writes a run of
frequencies in each plane, and sorts their parts into channels in its registers. The Hermitian step
touches one or two columns, so it is a small launch of its own.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..cluster.products import Rule
from ..core.products import dot
from ..core.tiles import bare, dot_side, launch, loose, read_matrix, read_vector, tight

POINTS = tl.constexpr(64)
EDGE_VALUES = tl.constexpr(256)
WIDEST = 64  # of a tile, in real channels


def _operands(rule: Rule, spectrum: Tensor) -> str:
    """A spectrum stays in float32, as its range is beyond float16's."""
    return "float32" if rule(spectrum, "conv") == "float32" else "tf32"


@triton.jit
def _runs(
    spectrum: tl.tuple, block: tl.tensor, points: tl.tensor, first: tl.tensor, SHAPE: tl.constexpr
) -> tl.tuple:
    """(planes, 2·POINTS), from real channel `first`. SHAPE is the tile's channels, and all."""
    blocks, plane = tl.cdiv(points, POINTS), first // 2 + tl.arange(0, SHAPE[0] // 2)
    along = block % blocks * (2 * POINTS) + tl.arange(0, 2 * POINTS)
    starts = 2 * (((block // blocks).to(tl.int64) * (SHAPE[1] // 2) + plane) * points)
    mask = (plane < SHAPE[1] // 2)[:, None] & (along < 2 * points)[None, :]
    return spectrum[0] + starts[:, None] + along[None, :], mask


@triton.jit
def _read(
    spectrum: tl.tuple, block: tl.tensor, points: tl.tensor, first: tl.tensor, SHAPE: tl.constexpr
) -> tl.tensor:
    pointers, mask = _runs(spectrum, block, points, first, SHAPE)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def _by_point(runs: tl.tensor) -> tl.tensor:
    """(POINTS, real channels)"""
    parts = tl.permute(tl.reshape(runs, (runs.shape[0], POINTS, 2)), (1, 0, 2))
    return tl.reshape(parts, (POINTS, 2 * runs.shape[0]))


@triton.jit
def _by_plane(values: tl.tensor) -> tl.tensor:
    parts = tl.permute(tl.reshape(values, (POINTS, values.shape[1] // 2, 2)), (1, 0, 2))
    return tl.reshape(parts, (values.shape[1] // 2, 2 * POINTS))


@triton.jit(do_not_specialize=["points"])
def _mix_kernel(
    out: tl.tuple,
    spectrum: tl.tuple,
    passed: tl.tuple,
    extra: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    scale: tl.tensor,
    points: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BLOCK: tl.constexpr,
    DEPTH: tl.constexpr,
    RELU: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    block, first = tl.program_id(0) // TILES, tl.program_id(0) % TILES * BLOCK
    rows, total = first + tl.arange(0, BLOCK), tl.zeros((POINTS, BLOCK), tl.float32)
    for start in range(0, INPUTS, DEPTH):
        x = _by_point(_read(spectrum, block, points, start, (DEPTH, INPUTS)))
        matrix = read_matrix(weight, (), rows, OUTPUTS, start + tl.arange(0, DEPTH), INPUTS)
        total = dot(x, tl.trans(matrix), OPERANDS, total)
    if RELU:
        total = scale * total + read_vector(bias, rows, OUTPUTS)
    mixed = _by_plane(total)
    if RELU:
        kept = mixed if passed is None else _read(passed, block, points, first, (BLOCK, OUTPUTS))
        mixed = tl.where(mixed <= 0, 0.0, kept)
    if extra is not None:
        mixed += scale * _read(extra, block, points, first, (BLOCK, OUTPUTS))
    pointers, mask = _runs(out, block, points, first, (BLOCK, OUTPUTS))
    tl.store(pointers, scale * mixed, mask)


def spectral_product(
    out: Tensor,
    spectrum: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    relu: bool,
    passed: Tensor | None,
    extra: Tensor | None,
    scale: float,
    rule: Rule,
) -> None:
    (outputs, inputs), points = weight.shape, out.shape[1] * out.shape[2]
    block, depth = dot_side(outputs, WIDEST), dot_side(inputs, WIDEST // 2)
    programs = len(out) * triton.cdiv(points, POINTS.value) * triton.cdiv(outputs, block)
    spectra = bare(out, spectrum, passed, extra)
    sizes = points, outputs, inputs, block, depth
    launch(_mix_kernel, programs, *spectra, weight, bias, scale, *sizes, relu, _operands(rule, out))


@triton.jit(do_not_specialize=["count", "height", "columns"])
def _hermitian_kernel(
    edges: tl.tuple, count: tl.tensor, height: tl.tensor, columns: tl.tensor, C: tl.constexpr
) -> None:
    """A thread owns some parts of frequencies of the upper half, and their mirror images."""
    index = tl.program_id(0).to(tl.int64) * EDGE_VALUES + tl.arange(0, EDGE_VALUES)
    edges, part, rest = tight(edges), index % 2, index // 2 // columns
    row, plane = rest % (height // 2 + 1), rest // (height // 2 + 1)
    column = edges[0] + plane // C * edges[1] + index // 2 % columns * edges[3]
    column += plane % C * edges[4] + part * edges[5]
    here, there = column + row * edges[2], column + tl.where(row == 0, 0, height - row) * edges[2]
    sign, real = tl.where(part == 0, 1.0, -1.0), index < count
    mean = (tl.load(here, real, other=0.0) + sign * tl.load(there, real, other=0.0)) / 2
    tl.store(here, mean, real)
    tl.store(there, sign * mean, real)


def hermitian_step(edges: Tensor) -> None:
    _, height, columns, channels, _ = edges.shape
    count = edges[:, : height // 2 + 1].numel()
    programs = triton.cdiv(count, EDGE_VALUES.value)
    launch(_hermitian_kernel, programs, loose(edges), count, height, columns, channels)


@triton.jit(do_not_specialize=["points", "width", "blocks"])
def _weight_kernel(
    parts: tl.tuple,
    spectrum: tl.tuple,
    passed: tl.tuple,
    scale: tl.tensor,
    points: tl.tensor,
    width: tl.tensor,
    blocks: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    DOWN: tl.constexpr,
    ACROSS: tl.constexpr,
    OPERANDS: tl.constexpr,
) -> None:
    """Each row of a part is the weight's gradient, and then the bias's. `width` is the map's."""
    LINE: tl.constexpr = (INPUTS + ACROSS - 1) // ACROSS
    TILES: tl.constexpr = (OUTPUTS + DOWN - 1) // DOWN * LINE
    part, tile = tl.program_id(0) // TILES, tl.program_id(0) % TILES
    top, left = tile // LINE * DOWN, tile % LINE * ACROSS
    dweight, dbias = (
        tl.zeros((DOWN, ACROSS), tl.float32),
        tl.zeros((DOWN // 2, 2 * POINTS), tl.float32),
    )
    block = part
    while block < blocks:
        point = block % tl.cdiv(points, POINTS) * POINTS + tl.arange(0, 2 * POINTS) // 2
        column = point % (width // 2 + 1)
        times = tl.where((column == 0) | (2 * column == width), 1.0, 2.0)
        counted = _read(passed, block, points, top, (DOWN, OUTPUTS)) * times[None, :]
        x = _by_point(_read(spectrum, block, points, left, (ACROSS, INPUTS)))
        dweight = dot(tl.trans(_by_point(counted)), x, OPERANDS, dweight)
        dbias += counted
        block += tl.num_programs(0) // TILES
    rows, columns = top + tl.arange(0, DOWN), left + tl.arange(0, ACROSS)
    starts = parts[0] + (part.to(tl.int64) * OUTPUTS + rows) * (INPUTS + 1)
    mask = (rows < OUTPUTS)[:, None] & (columns < INPUTS)[None, :]
    tl.store(starts[:, None] + columns[None, :], scale * dweight, mask)
    if left == 0:
        tl.store(starts + INPUTS, tl.sum(_by_point(dbias), 0), rows < OUTPUTS)


def spectral_weight_parts(
    parts: Tensor, spectrum: Tensor, passed: Tensor, width: int, scale: float, rule: Rule
) -> None:
    outputs, inputs = parts.shape[1], parts.shape[2] - 1
    down, across = dot_side(outputs, WIDEST), dot_side(inputs, WIDEST)
    programs = len(parts) * triton.cdiv(outputs, down) * triton.cdiv(inputs, across)
    points = spectrum.shape[1] * spectrum.shape[2]
    sizes = points, width, len(spectrum) * triton.cdiv(points, POINTS.value), outputs, inputs
    tensors = bare(parts, spectrum, passed)
    launch(
        _weight_kernel, programs, *tensors, scale, *sizes, down, across, _operands(rule, spectrum)
    )
