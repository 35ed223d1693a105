"""The two published models. They take and return images in [0, 1], unclamped."""

from scanfuse.models.c2ssm import C2SSM
from scanfuse.models.mambasr import MambaSR

__all__ = ["C2SSM", "MambaSR"]

Model = MambaSR | C2SSM
MODELS: dict[str, type[Model]] = {"mambasr": MambaSR, "c2ssm": C2SSM}


def name_of(model: object) -> str:
    for name, kind in MODELS.items():
        if isinstance(model, kind):
            return name
    raise TypeError(f"model must be a MambaSR or a C2SSM, got {type(model).__name__}")
