"""Fused PyTorch ops for vision state-space models."""

from scanfuse import compat, models, nn, orders
from scanfuse.backends import use_backend
from scanfuse.checkpoints import load, save
from scanfuse.ops.cluster import Assignment, cluster_aggregate, cluster_diffuse
from scanfuse.ops.fft_conv import fft_conv_block
from scanfuse.ops.fourier import fourier_unit
from scanfuse.ops.scan import selective_scan
from scanfuse.ops.scan_2d import selective_scan_2d
from scanfuse.ops.window import gated_ffn
from scanfuse.tools.enhance import restore, upscale
from scanfuse.tools.evaluation import evaluate
from scanfuse.tools.profiling import profile
from scanfuse.training import train
from scanfuse.version import __version__

__all__ = [
    "Assignment",
    "__version__",
    "cluster_aggregate",
    "cluster_diffuse",
    "compat",
    "evaluate",
    "fft_conv_block",
    "fourier_unit",
    "gated_ffn",
    "load",
    "models",
    "nn",
    "orders",
    "profile",
    "restore",
    "save",
    "selective_scan",
    "selective_scan_2d",
    "train",
    "upscale",
    "use_backend",
]
