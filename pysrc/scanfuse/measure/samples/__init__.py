"""One record per op: its random calls, their tolerance, its settings and its benchmark cases."""

import functools

from scanfuse.measure.samples.cluster import centroid_scan, clusters
from scanfuse.measure.samples.conv import causal_conv, conv3x3, depthwise_silu, gated_ffn, pointwise
from scanfuse.measure.samples.fourier import fft_conv_block, fourier_unit
from scanfuse.measure.samples.head import head_at_queries, streamed_head
from scanfuse.measure.samples.modulator import modulate
from scanfuse.measure.samples.norm import channel_norm, norm_gate
from scanfuse.measure.samples.record import RECORDS, Call, Draw, Shape, Tolerance
from scanfuse.measure.samples.scan import mamba_scan, selective_scan, selective_scan_2d

CALLS: dict[str, Draw] = {
    name: functools.partial(record.draw, **settings)
    for record in RECORDS.values()
    for name, settings in record.checked.items()
}
