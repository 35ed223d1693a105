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
    narrow=range(1, 20),
    residual=[False, True],
)
def modulate(shape: Shape = SMALL, narrow: int = 3, residual: bool = True) -> Call:
    channels = shape[1]
    tensors = {
        "x": random_map(shape),
        "squeeze": random_weight(narrow, channels),
        "excite": random_weight(channels, narrow),
    }
    tensors |= {
        "spatial": random_weight(1, 2, 7, 7),
        "first": random_weight(channels, channels),
        "second": random_weight(channels, channels),
    }

    def run(first: Tensor, second: Tensor, bias: Tensor, **given: Tensor) -> Tensor:
        x, squeeze, excite, spatial = given.values()
        convs = (first, bias), (second, bias)
        return modulator.modulate(x, squeeze, excite, spatial, *convs, x if residual else None)

    return Call("modulator_gates", run, tensors | {"bias": torch.randn(channels)})
