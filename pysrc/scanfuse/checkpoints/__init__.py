"""Saves models, and loads them from scanfuse's files, their authors', and plain state dicts."""

import json
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from scanfuse.checkpoints.shapes import infer_configuration
from scanfuse.data.files import PathLike, atomically
from scanfuse.models import MODELS, Model, name_of

FORMAT_VERSION = 1
TINY = "mambasr-tiny"
# Where training frameworks put the weights, the better first; and what wrappers add to their names.
WRAPPERS = ("params_ema", "params", "state_dict", "model", "sd")
PREFIXES = ("module", "_orig_mod")


def save(model: nn.Module, path: PathLike) -> None:
    """Writes a MambaSR or C2SSM as safetensors, with its configuration in the metadata."""
    import safetensors.torch

    inner: Any = model
    while wrapped := [getattr(inner, name) for name in PREFIXES if hasattr(inner, name)]:
        inner = wrapped[0]
    header = {"version": FORMAT_VERSION, "model": name_of(inner), "config": inner.config}
    tensors = {name: t.cpu().contiguous() for name, t in inner.state_dict().items()}
    with atomically(path) as partial:
        partial.write_bytes(safetensors.torch.save(tensors, {"scanfuse": json.dumps(header)}))


def read_pickle(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise ValueError(
            f"{path} is not a file of plain tensors. If it is a checkpoint, opening it would run"
            " code, so it is refused: save its state_dict() alone where you trust it"
        ) from error
    except (EOFError, RuntimeError, OSError, IndexError, KeyError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or is not a checkpoint: {error!r}") from error


def _read(path: Path) -> tuple[Any, Any]:
    """The contents, and scanfuse's header if there is one."""
    import safetensors.torch

    with path.open("rb") as file:
        if file.read(9)[8:] != b"{":
            return read_pickle(path), None
    try:
        with safetensors.safe_open(path, "pt") as stored:
            header = json.loads((stored.metadata() or {}).get("scanfuse", "null"))
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if header and header["version"] > FORMAT_VERSION:
        raise ValueError(f"{path} has format {header['version']}, which needs a newer scanfuse")
    return safetensors.torch.load_file(path), header


def _unwrap(contents: Any) -> dict[str, Tensor]:
    while isinstance(contents, Mapping) and (keys := [k for k in WRAPPERS if k in contents]):
        contents = contents[keys[0]]
    if not isinstance(contents, Mapping) or not all(map(torch.is_tensor, contents.values())):
        raise ValueError(f"found no weights, bare or under any of {WRAPPERS}")
    state = dict(contents)
    while state and all(name.split(".")[0] in PREFIXES for name in state):
        state = {name.partition(".")[2]: tensor for name, tensor in state.items()}
    return state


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
        contents, header = _read(shipped if source == TINY else Path(source))
    state = _unwrap(contents)
    name, config = (header["model"], header["config"]) if header else infer_configuration(state)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        model = MODELS[name](**config)
    if any(tensor.dtype == torch.float64 for tensor in state.values()):
        model.double()
    try:
        model.load_state_dict(state)
    except RuntimeError as error:
        raise ValueError(f"the weights do not make a whole model. {error}") from error
    return model.eval()
