"""C²SSM's modulator."""

import torch
from torch import Tensor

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
from scanfuse.ops import modulator


@record(
    Workload("modulator", "", (1, 32, 544, 960), draw=layer(nn.SpatialChannelModulator)),
    checked={"modulator": {}},
)
def modulate(shape: Shape = SMALL) -> Call:
    channels = shape[1]
    tensors = {
        "x": random_map(shape),
        "squeeze": random_weight(3, channels),
        "excite": random_weight(channels, 3),
    }
    tensors |= {
        "spatial": random_weight(1, 2, 7, 7),
        "first": random_weight(channels, channels),
        "second": random_weight(channels, channels),
    }

    def run(first: Tensor, second: Tensor, bias: Tensor, **given: Tensor) -> Tensor:
        x, squeeze, excite, spatial = given.values()
        return modulator.modulate(x, squeeze, excite, spatial, (first, bias), (second, bias), x)

    return Call("modulator_gates", run, tensors | {"bias": torch.randn(channels)})
