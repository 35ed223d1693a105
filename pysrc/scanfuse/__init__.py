"""Fused PyTorch ops for vision state-space models."""

from scanfuse import compat, models, nn, orders
from scanfuse.backends import use_backend
from scanfuse.checkpoints import load, save
from scanfuse.inference.enhance import restore, upscale
from scanfuse.inference.evaluation import evaluate
from scanfuse.measure.bench import benchmark
from scanfuse.measure.profiling import profile
from scanfuse.ops.cluster.functions import Assignment, cluster_aggregate, cluster_diffuse
from scanfuse.ops.conv.depthwise import gated_ffn
from scanfuse.ops.fourier.conv_block import fft_conv_block
from scanfuse.ops.fourier.unit import fourier_unit
from scanfuse.ops.scan.scan_1d import selective_scan
from scanfuse.ops.scan.scan_2d import selective_scan_2d
from scanfuse.training import train
from scanfuse.version import __version__

__all__ = [
    "Assignment",
    "__version__",
    "benchmark",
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
