"""Layers over the fused ops. Their parameters have the names of the published models'."""

from scanfuse.nn.cluster_scan import ClusterScan
from scanfuse.nn.fft_conv import FFTConv, FourierUnit
from scanfuse.nn.gated_ffn import GatedFFN
from scanfuse.nn.modulator import SpatialChannelModulator
from scanfuse.nn.ss2d import SS2D

__all__ = ["SS2D", "ClusterScan", "FFTConv", "FourierUnit", "GatedFFN", "SpatialChannelModulator"]
