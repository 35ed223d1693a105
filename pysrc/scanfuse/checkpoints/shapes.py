"""Works out a model's configuration from the names and shapes of its weights."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from scanfuse.models.c2ssm import RELEASED_DEPTH, RELEASED_LEVELS

State = Mapping[str, Tensor]


def _count(state: State, pattern: str) -> int:
    """One more than the highest number that stands for # in a name. A gap then fails to load."""
    numbered = re.compile(re.escape(pattern).replace(r"\#", r"(\d+)").replace(r"\*", r"\d+"))
    return max((int(match[1]) + 1 for name in state if (match := numbered.match(name))), default=0)


def _ratio(sizes: Mapping[int, int], usual: float) -> float:
    """A factor that takes each key to its value, rounded down."""
    if all(int(size * usual) == product for size, product in sizes.items()):
        return usual
    return max(product / size for size, product in sizes.items()) + 1e-9


def _mambasr(state: State) -> dict[str, Any]:
    dense = "encoder.SFENet1.weight" in state
    width = state["encoder.SFENet1.weight" if dense else "encoder.head.0.weight"].shape[0]
    config: dict[str, Any] = {
        "encoder": "rdn" if dense else "edsr",
        "encoder_blocks": _count(state, "encoder.RDBs.#." if dense else "encoder.body.#.body."),
        "width": width,
        "groups": _count(state, "layers.#."),
        "head_width": state["conv00.weight"].shape[0],
        "heads": state["conv0.kln.weight"].shape[0],
        "hidden_width": state["fc1.weight"].shape[0],
    }
    if config["groups"]:
        rows, states = state["layers.0.residual_group.blocks.0.self_attention.A_logs"].shape
        config |= {
            "blocks": _count(state, "layers.*.residual_group.blocks.#."),
            "fft_conv": any(".conv_blk." in name for name in state),
            "d_state": states,
            "expand": _ratio({width: rows // 4}, 2.0),
        }
    return config


def _c2ssm(state: State) -> dict[str, Any]:
    levels = 1, 2, 3
    hidden = [state[f"encoder_level{i}.0.ffn.project_out.weight"].shape[:2] for i in levels]
    stages = [(f"encoder_level{i}.#.", f"decoder_level{i}.#.") for i in levels]
    config: dict[str, Any] = {
        "mixer": "ss2d" if any(".SSSM." in name for name in state) else None,
        "modulator": any(".chan_attn." in name for name in state),
        "widths": [shape[0] for shape in hidden],
        "depths": [max(_count(state, stage) for stage in pair) for pair in stages],
        "latent_depth": _count(state, "latent.#."),
        "refine_depth": _count(state, "refine.#."),
        "expansion": _ratio({shape[0]: shape[1] for shape in hidden}, 2.66),
    }
    if config["widths"] + config["depths"] == RELEASED_LEVELS and "shortened" not in state:
        config |= {
            name: max(config[name], RELEASED_DEPTH) for name in ("latent_depth", "refine_depth")
        }
    if any(name.endswith(".sim_alpha") for name in state):
        keys = [state[f"decoder_level{i}.0.SSSM.f.weight"].shape for i in levels]
        sampled = any(name.endswith(".anchor_positions") for name in state)
        config |= {
            "mixer": "cluster",
            "heads": [shape[0] // shape[1] for shape in keys],
            "anchors": "sampled" if sampled else "pooled",
        }
    if "clustering" in state:
        *folds, rows, columns, soft = state["clustering"].long().tolist()
        assignment = "soft" if soft else "hard"
        config |= {"folds": folds, "centroids": (rows, columns), "assignment": assignment}
    return config


def infer_configuration(state: State) -> tuple[str, dict[str, Any]]:
    """The model's name, and the arguments of its constructor."""
    try:
        if any(name.startswith(("conv00.", "conv0.")) for name in state):
            return "mambasr", _mambasr(state)
        if any(name.startswith("encoder_level") for name in state):
            return "c2ssm", _c2ssm(state)
    except KeyError as error:
        raise ValueError(f"the weights do not make a whole model. Missing key: {error}") from error
    except (IndexError, ValueError, ZeroDivisionError) as error:
        raise ValueError("the weights do not make a whole model: their shapes are wrong") from error
    raise ValueError(f"the weights are not MambaSR's or C²SSM's: they begin {list(state)[:3]}")
