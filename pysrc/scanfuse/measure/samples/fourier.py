"""The Fourier unit and the FFT conv block."""

import torch

from scanfuse import nn
from scanfuse.measure.samples.record import (
    SMALL,
    Call,
    Shape,
    Workload,
    layer,
    random_map,
    random_weight,
    record,
)
from scanfuse.ops.fourier import conv_block, unit


@record(
    Workload("fourier", "", (64, 32, 48, 48), {"bias": False}),
    Workload("fourier", "", (1, 32, 270, 480), {"bias": False}),
    Workload("fourier", "", (1, 32, 339, 510), {"bias": False}, is_large=True),
    outputs=range(1, 21),
    bias=[False, True],
)
def fourier_unit(shape: Shape = SMALL, outputs: int | None = None, bias: bool = True) -> Call:
    rows = 2 * (outputs or shape[1])
    tensors = {"x": random_map(shape), "weight": random_weight(rows, 2 * shape[1])}
    return Call(
        "fourier_forward",
        unit.fourier_unit,
        tensors | ({"bias": torch.randn(rows)} if bias else {}),
    )


@record(Workload("fftconv", "", (1, 64, 270, 480), draw=layer(nn.FFTConv)))
def fft_conv_block(shape: Shape = SMALL) -> Call:
    tensors = {"x": random_map(shape), **nn.FFTConv(shape[1]).state_dict()}
    return Call("fourier_forward", conv_block.fft_conv_block, tensors, rounds_inside=True)
