"""The Triton back end's launchers, which scanfuse.backends.gpu calls."""

from .cluster import cluster_gather_parts, cluster_match, cluster_spread
from .norm import channel_norm, channel_norm_backward, norm_gate
from .scan import SCAN_STEPS, scan_carry, scan_tiling
from .scan_backward import scan_checkpoint, scan_reverse
from .scan_forward import scan_sweep
from .spectral import hermitian_step, spectral_product, spectral_weight_parts
from .window import window_backward, window_forward
