"""Fused PyTorch ops for vision state-space models."""

from scanfuse import models, nn
from scanfuse.backends import use_backend
from scanfuse.ops.cluster import Assignment, cluster_aggregate, cluster_diffuse
from scanfuse.ops.fft_conv import fft_conv_block
from scanfuse.ops.fourier import fourier_unit
from scanfuse.ops.scan import selective_scan
from scanfuse.ops.scan_2d import selective_scan_2d
from scanfuse.ops.window import gated_ffn
