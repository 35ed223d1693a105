"""The channel norm, and the norm-and-gate as SS2D has it."""

import torch

import scanfuse as sf
from benchmarks.ledger.budgets import no_slower
from benchmarks.ledger.cases import layer
from scanfuse.ops.norm.channel import channel_norm

NORM = layer(
    "channel_norm",
    lambda: torch.nn.LayerNorm(64),
    (1, 64, 540, 960),
    lambda norm, x: channel_norm(x, norm.weight, norm.bias, centred=True, eps=norm.eps),
)
SS2D = layer("SS2D", lambda: sf.nn.SS2D(64), (64, 64, 48, 48), lambda m, x: m(x.movedim(1, -1)))

BUDGETS = no_slower(*NORM.every_way(), *SS2D.every_way())
