"""Saves models, and loads them from scanfuse's files, their authors', and plain state dicts."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse.checkpoints.building import build
from scanfuse.checkpoints.reading import FORMAT_VERSION, read
from scanfuse.checkpoints.shapes import infer_configuration
from scanfuse.data.files import PathLike, write
from scanfuse.models import Model, name_of

TINY = "mambasr-tiny"
# Where training frameworks put the weights, the better first; and what wrappers add to their names.
WRAPPERS = ("params_ema", "params", "state_dict", "model_state_dict", "model", "sd")
PREFIXES = ("module", "_orig_mod")


def plain(value: Any) -> Any:
    """For a setting that came as a NumPy value, a tensor or a range."""
    return value.tolist() if hasattr(value, "tolist") else list(value)


def save(model: nn.Module, path: PathLike) -> None:
    """Writes a MambaSR or C2SSM as safetensors, with its configuration in the metadata.

    A model that `load` could not make again, as its layers were changed, is refused.
    """
    import safetensors.torch

    if path == TINY:
        raise ValueError(f"{TINY} is the name of the shipped weights; write ./{TINY}")
    inner: Any = model
    while wrapped := [getattr(inner, name) for name in PREFIXES if hasattr(inner, name)]:
        inner = wrapped[0]
    name, config = name_of(inner), json.loads(json.dumps(inner.config, default=plain))
    form: Any = {"memory_format": torch.contiguous_format, "copy": True}  # tied weights come apart
    tensors = {key: t.to("cpu", **form) for key, t in _unwrap(inner.state_dict()).items()}
    try:
        build(name, config, tensors)
    except ValueError as error:
        raise ValueError(
            f"{path} is not written, as it could not be loaded. Merge adapters, masks and"
            f" parametrizations into the weights first, or torch.save the state dict: {error}"
        ) from error
    header = {"version": FORMAT_VERSION, "model": name, "config": config}
    write(path, safetensors.torch.save(tensors, {"scanfuse": json.dumps(header)}))


def _find_weights(contents: Any) -> Mapping[str, Tensor] | None:
    if not isinstance(contents, Mapping):
        return None
    for key in WRAPPERS:
        if found := _find_weights(contents.get(key)):
            return found
    tensors = {str(key): value for key, value in contents.items() if torch.is_tensor(value)}
    return tensors if any("." in key for key in tensors) else None


def _unwrap(contents: Any) -> dict[str, Tensor]:
    if not (state := _find_weights(contents)):
        raise ValueError(f"found no weights, bare or under any of {WRAPPERS}")
    return {
        ".".join(part for part in name.split(".") if part not in PREFIXES): tensor
        for name, tensor in state.items()
    }


def load(source: PathLike | Mapping[str, Any]) -> Model:
    """Returns the model in a checkpoint, on the CPU and in eval mode. No code in a file is run.

    Args:
        source: "mambasr-tiny"; a file from `save` or from the authors of MambaSR, SRNO or C²SSM;
            or a state dict, in a file or not, whose configuration is read from its shapes.
    """
    if isinstance(source, Mapping):
        contents, header = source, None
    else:
        shipped = Path(__file__).with_name(f"{TINY}.safetensors")
        contents, header = read(shipped if source == TINY else Path(source))
    state = _unwrap(contents)
    name, config = (header["model"], header["config"]) if header else infer_configuration(state)
    return build(name, config, state)
