"""A model that is written for mamba_ssm, on a CPU, with two lines added."""

import torch

import scanfuse as sf

sf.compat.install()

from mamba_ssm import Mamba  # noqa: E402
from mamba_ssm.ops.triton.layer_norm import RMSNorm  # noqa: E402

model = torch.nn.Sequential(RMSNorm(64), Mamba(d_model=64, d_state=16))
y = model(torch.randn(2, 4096, 64))
y.square().mean().backward()
print("output:", tuple(y.shape))
