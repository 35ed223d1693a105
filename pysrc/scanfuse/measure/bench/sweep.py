"""Cases with shapes drawn from a seed, which nobody has tuned to."""

import functools
import math
import random
from collections.abc import Callable
from typing import Any

import torch

from scanfuse import nn
from scanfuse.measure import samples
from scanfuse.measure.bench import cases
from scanfuse.measure.bench.cases import Case
from scanfuse.measure.samples.record import Shape, layer
from scanfuse.measure.samples.scan import ss2d

ROUNDS = 6  # cases per op


def _between(draw: random.Random, low: int, high: int) -> int:
    return round(math.exp(draw.uniform(math.log(low), math.log(high))))


def _shape(draw: random.Random, channels: int, most_pixels: int) -> Shape:
    batch = draw.choice([1, 1, 1, 2, 5, 64])
    area = _between(draw, 16, max(17, most_pixels // batch))
    height = max(1, round(math.sqrt(area) * draw.uniform(0.6, 1.4)))
    return batch, channels, height, max(1, area // height)


def _makers(draw: random.Random, **settings: Any) -> dict[str, Callable[[], Case]]:
    channels = _between(draw, 6, 200)
    states = _between(draw, 1, 64)
    share = 4 if settings["training"] else 1
    scanned = 40_000_000 // (channels * (states + 4) * share)
    dense = 30_000_000 // (channels * share)
    heads = draw.choice([1, 2, 4])
    fold = draw.randint(1, 4)
    grid = (draw.randint(1, 4), draw.randint(1, 4))
    clustering: Any = {
        "heads": heads,
        "fold": fold,
        "centroids": grid,
        "assignment": draw.choice(["hard", "soft"]),
    }
    how = f"heads={heads} fold={fold} K={math.prod(grid)} {clustering['assignment']}"
    scale = round(draw.uniform(1, 6), 1)

    def case(op: str, note: str, make: Any, most: int, width: int = channels) -> Callable[[], Case]:
        return lambda: Case(op, note, _shape(draw, width, most), make, **settings)

    return {
        "scan": lambda: cases.scan_case(
            "", _shape(draw, channels, scanned), states, math.ceil(channels / 32), **settings
        ),
        "scan1d": lambda: cases.scan1d_case(
            _shape(draw, channels, 2 * scanned), states, **settings
        ),
        "ss2d": case("ss2d", f"N={states}", ss2d(d_state=states), scanned // 2),
        "cluster": draw.choice(
            [
                case(
                    "cluster",
                    f"ops {how}",
                    functools.partial(samples.clusters, depth=channels // heads + 1, **clustering),
                    dense,
                ),
                case("cluster", f"layer {how}", layer(nn.ClusterScan, **clustering), dense // 2),
            ]
        ),
        "modulator": case("modulator", "", layer(nn.SpatialChannelModulator), dense),
        "ffn": case("ffn", "", layer(nn.GatedFFN), dense // 3),
        "fourier": case("fourier", "", samples.fourier_unit, dense),
        "fftconv": case("fftconv", "", layer(nn.FFTConv), dense // 3),
        "c2ssm": case("c2ssm", "", cases.c2ssm, 400_000 // share, 3),
        "mambasr": case(
            "mambasr",
            f"×{scale}",
            functools.partial(cases.mambasr, scale=scale, queries=settings["training"]),
            4000 // share,
            3,
        ),
    }


def sweep_cases(seed: int) -> list[Case]:
    draw, found = random.Random(seed), []
    for op in _makers(draw, training=False):
        for _ in range(ROUNDS):
            makers = _makers(
                draw,
                training=draw.random() < 0.5,
                dtype=draw.choice([torch.float32, torch.float32, torch.bfloat16, torch.float16]),
                channels_last=draw.random() < 0.5,
                threads=draw.choice([1, None, None]),
            )
            found.append(makers[op]())
    return found
