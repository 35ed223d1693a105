"""The Triton back end's launchers, which scanfuse.backends.triton declares."""

from .cluster import cluster_gather_parts, cluster_match, cluster_spread
from .conv.depthwise import depthwise_backward, depthwise_forward
from .conv.pointwise import pointwise, pointwise_backward
from .fourier import hermitian_step, spectral_product, spectral_weight_parts
from .norm import channel_norm, channel_norm_backward, norm_gate
from .scan.backward import scan_checkpoint, scan_reverse
from .scan.forward import scan_sweep
from .scan.steps import SCAN_STEPS, scan_carry, scan_tiling
