"""The public functions: checks, the fused paths' algebra, registration and autograd."""

from scanfuse.ops import (
    cluster,
    conv3x3,
    fft_conv,
    fourier,
    head,
    modulator,
    norm,
    norm_gate,
    pointwise,
    scan,
    scan_2d,
    window,
)

__all__ = [
    "cluster",
    "conv3x3",
    "fft_conv",
    "fourier",
    "head",
    "modulator",
    "norm",
    "norm_gate",
    "pointwise",
    "scan",
    "scan_2d",
    "window",
]
