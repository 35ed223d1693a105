"""The two published models. They take and return images in [0, 1], unclamped."""

from scanfuse.models.c2ssm import C2SSM
from scanfuse.models.mambasr import MambaSR

__all__ = ["C2SSM", "MambaSR"]
