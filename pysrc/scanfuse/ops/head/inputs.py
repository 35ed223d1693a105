"""What the head's output pixels take from the input cells.

A pixel has 4·C + 7 inputs: its four cells' weighted features; its offsets dy−, dy+, dx− and dx+; a
1; and the two sides of an output pixel, which a whole image shares.
"""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from scanfuse.backends.signatures import Kernels
from scanfuse.dispatch.checks import check, check_map
from scanfuse.dispatch.layout import new_map, pixels
from scanfuse.dispatch.registry import Gradients, Route, register
from scanfuse.reference.head import cell_size, corner_weights, neighbours

ALIGN = 16
EXTRA_INPUTS = 5  # up to the 1
_INDEX = (torch.int64,)


def aligned(count: int) -> int:
    return (count + ALIGN - 1) // ALIGN * ALIGN


def _check(features: Tensor, rows: Tensor, columns: Tensor, sizes: Tensor) -> tuple[int, ...]:
    """Returns the inputs' shape."""
    check_map("features", features)
    batch, channels = features.shape[:2]
    check("rows", rows, (batch, "H", "W"), like=features, dtypes=_INDEX)
    check("columns", columns, rows.shape, like=features, dtypes=_INDEX)
    check("sizes", sizes, (batch, 2), like=features, dtypes=_INDEX)
    return batch, aligned(4 * channels + EXTRA_INPUTS + 2), *rows.shape[1:]


@register(Kernels.head_inputs, lambda features, rows: 4 * features.shape[1] * rows.numel())
def _head_inputs(
    kernels: Kernels, features: Tensor, rows: Tensor, columns: Tensor, sizes: Tensor
) -> Iterator[Tensor]:
    """Padded with zeros, and in the type that the products take."""
    channels = _check(features, rows, columns, sizes)[1]
    operands = kernels.operands(features, "conv")
    dtype = torch.float32 if operands == "tf32" else getattr(torch, operands)
    yield (inputs := new_map(rows[:, None], channels, dtype))
    kernels.head_inputs(pixels(inputs), pixels(features), rows, columns, sizes)


@_head_inputs.backward(Kernels.head_inputs_backward)
def _head_inputs_backward(
    kernels: Kernels, features: Tensor, rows: Tensor, columns: Tensor, sizes: Tensor, dy: Tensor
) -> Iterator[Gradients]:
    check("dy", dy, _check(features, rows, columns, sizes), like=features)
    yield [dfeatures := new_map(features, features.shape[1])]
    kernels.head_inputs_backward(pixels(dfeatures), rows, columns, sizes, pixels(dy))


@_head_inputs.gradient()
def _gradient(
    route: Route, features: Tensor, rows: Tensor, columns: Tensor, sizes: Tensor, dy: Tensor
) -> Gradients:
    return _head_inputs_backward(route, features, rows, columns, sizes, dy)[:1]


def _in_pytorch(features: Tensor, y: Tensor, x: Tensor, sizes: Tensor) -> Tensor:
    batch, _, height, width = features.shape
    rows, dy = neighbours(y, height, sizes[:, 0, None, None], features.dtype)
    columns, dx = neighbours(x, width, sizes[:, 1, None, None], features.dtype)
    rows = rows + height * torch.arange(batch, device=y.device).view(-1, 1, 1, 1)
    cells = (width * rows[..., :, None] + columns[..., None, :]).flatten(-2)
    corners = F.embedding(cells, pixels(features).flatten(0, 2)) * corner_weights(dy, dx)[..., None]
    shared = F.pad(cell_size(features, sizes), (1, 0), value=1.0)[:, None, None]
    return torch.cat([corners.flatten(-2), dy, dx, shared.expand(*y.shape, -1)], -1).movedim(-1, 1)


def head_inputs(route: Route, features: Tensor, y: Tensor, x: Tensor, sizes: Tensor) -> Tensor:
    """A map of the pixels (y, x), each (batch, rows, columns), of outputs of (batch, 2) sizes.
    Zeros may follow their inputs."""
    if route.is_reference:
        return _in_pytorch(features, y, x, sizes)
    return _head_inputs(route, features, y, x, sizes)
