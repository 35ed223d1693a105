"""Moves a MambaIR-style layer onto the fused 2D scan.

Run it with no argument for the stand-in below, or in a checkout of MambaIR as
`python fuse_model.py basicsr.archs.mambair_arch:SS2D`.
"""

import pkgutil
import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import scanfuse as sf

sf.compat.install()


class SS2D(nn.Module):
    """Four copies of the map, each through mamba_ssm's 1D scan."""

    def __init__(self, d_model: int) -> None:
        super().__init__()
        donor, self.d_model = sf.nn.SS2D(d_model), d_model
        for name, part in (*donor.named_children(), *donor.named_parameters(recurse=False)):
            setattr(self, name, part)

    def forward(self, x: Tensor) -> Tensor:
        from mamba_ssm.ops.selective_scan_interface import selective_scan_fn

        u, z = self.in_proj(x).chunk(2, -1)
        pixels = torch.arange(x.shape[1] * x.shape[2]).view(x.shape[1:3])
        orders = torch.stack(
            [p.flatten() for p in (pixels, pixels.T, pixels.flip(0, 1), pixels.T.flip(0, 1))]
        )
        copies = F.silu(self.conv2d(u.movedim(-1, 1))).flatten(2)[..., orders].transpose(1, 2)
        r, B, C = (self.x_proj_weight @ copies).tensor_split([-32, -16], 2)
        delta, bias = (self.dt_projs_weight @ r).flatten(1, 2), self.dt_projs_bias.flatten()
        y = selective_scan_fn(
            copies.flatten(1, 2), delta, -self.A_logs.exp(), B, C, self.Ds, None, bias, True
        )
        y = sum(
            part[..., order.argsort()] for part, order in zip(y.chunk(4, 1), orders, strict=True)
        )
        return self.out_proj(self.out_norm(y.mT.reshape(z.shape)) * F.silu(z))


kind = pkgutil.resolve_name(sys.argv[1]) if len(sys.argv) > 1 else SS2D
model, x = nn.Sequential(kind(32), kind(32)), torch.randn(1, 24, 40, 32)
before = model(x)
report = sf.compat.fuse(model)
print(report)
assert len(report.fused) == 2
torch.testing.assert_close(model(x), before)
