"""How much memory a model will need."""

import math

from scanfuse import backends
from scanfuse.models import MambaSR, Model

Size = tuple[int, int]


def estimate(model: Model, size: Size, output: Size, training: bool = False, batch: int = 1) -> int:
    """Bytes, from the float32 values that are alive per pixel; fitted to measurements."""
    config, pixels, outputs = model.config, size[0] * size[1], output[0] * output[1]
    if isinstance(model, MambaSR):
        block = 4 + 2 * config["expand"] + config["d_state"] * 8 / config["width"]
        dense = 9 if config["encoder"] == "rdn" else 2
        maps = max(block, dense + 4)
        if training:
            maps += config["groups"] * config["blocks"] * (block + 12)
            maps += config["encoder_blocks"] * dense
        values = pixels * config["width"] * maps + outputs * 12
        values += outputs * config["head_width"] * 32 * training
    else:
        areas = [width / 4**level / 4 for level, width in enumerate(config["widths"])]
        values = pixels * (max(areas) * (11 if config["mixer"] == "ss2d" else 6) + 6)
        if config["assignment"] == "soft":
            values += pixels * config["heads"][0] * math.prod(config["centroids"])
        if training:
            stages = zip(areas, config["depths"], strict=True)
            values += pixels * sum(area * (8 + 12 * depth) for area, depth in stages)
    device = next(model.parameters()).device
    needed = 4 * batch * values * (1 if backends.has_kernels(device.type) else 5)
    if isinstance(model, MambaSR) and device.type != "cpu" and not training:  # the head's band
        needed += min(model.memory_budget, 16 * batch * outputs * config["head_width"])
    return int(needed + min(needed / 2, 300 << 20))  # what the allocator keeps of small tensors
