"""Runs models that were written for mamba_ssm or VMamba's kernels on scanfuse."""

from scanfuse.compat.fusion import Fusion, fuse, unfuse
from scanfuse.compat.modules import install

__all__ = ["Fusion", "fuse", "install", "unfuse"]
