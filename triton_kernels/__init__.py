"""The Triton back end's launchers, which scanfuse.backends.triton declares."""

from .cluster.anchors import cluster_anchors, cluster_anchors_backward
from .cluster.assignment import cluster_assign, cluster_assign_backward
from .cluster.diffusion import cluster_diffuse, cluster_diffuse_backward
from .cluster.points import cluster_centroids, cluster_centroids_backward
from .cluster.steps import centroid_steps, centroid_steps_backward
from .conv.causal import causal_conv, causal_conv_backward
from .conv.depthwise_backward import depthwise_backward
from .conv.depthwise_forward import depthwise_forward
from .conv.pointwise import pointwise, pointwise_backward
from .conv.windows import convolve, convolve_transposed, window_sums
from .core.tiles import Launching
from .fourier.conv_block import channel_gate, channel_gate_backward, finish_convolution
from .fourier.unit import hermitian_step, spectral_product, spectral_weight_parts
from .head.inputs import head_inputs, head_inputs_backward
from .head.passes import head_moments, head_output, stage_gelu, stage_moments
from .modulator import modulator_gates, modulator_gates_backward
from .norm.channel import channel_norm, channel_norm_backward
from .norm.gate import norm_gate, norm_gate_backward
from .scan.backward import scan_reverse
from .scan.forward import scan_clear, scan_summarise, scan_sweep
from .scan.sums import scan_add_up
