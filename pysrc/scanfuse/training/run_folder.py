"""What a run keeps in its folder: the model, the state to resume from, the log and its plot."""

import json
from pathlib import Path
from typing import Any

import torch

from scanfuse import checkpoints
from scanfuse.data.files import PathLike, atomically
from scanfuse.models import Model
from scanfuse.runtime import plots

STATE_VERSION = 1
Log = list[dict[str, float]]


class RunFolder:
    """`identity` is what must be the same for a run to go on from the folder's state."""

    def __init__(self, path: PathLike, identity: dict[str, Any]) -> None:
        self.path, self.identity = Path(path), json.loads(json.dumps(identity))
        self.state_file = self.path / "resume.pt"
        self.model_file = self.path / "model.safetensors"
        self.log_file, self.plot_file = self.path / "log.jsonl", self.path / "loss.png"

    def resume(self, parts: dict[str, Any]) -> Log:
        """Loads the state dict of each part, if there is a run to go on with."""
        if not self.state_file.exists():
            for path in (self.model_file, self.log_file, self.plot_file):
                if path.exists():
                    raise FileExistsError(f"{path} exists, and is not of a run that can go on")
            self.path.mkdir(parents=True, exist_ok=True)
            return []
        state = checkpoints.read_pickle(self.state_file)
        if state["version"] > STATE_VERSION:
            raise ValueError(f"{self.state_file} has a format that needs a newer scanfuse")
        changed = [
            f"{name} was {before}, and is {self.identity.get(name)}"
            for name, before in state["identity"].items()
            if before != self.identity.get(name)
        ]
        if changed:
            raise ValueError(f"{self.path} holds another run: {'; '.join(changed)}")
        for name, part in parts.items():
            part.load_state_dict(state[name])
        return state["log"]

    def save(self, parts: dict[str, Any], log: Log) -> None:
        """One file holds all that resuming needs, so that a kill cannot leave half of it."""
        state = {name: part.state_dict() for name, part in parts.items()}
        with atomically(self.state_file) as partial:
            torch.save(
                {"version": STATE_VERSION, "identity": self.identity, "log": log, **state}, partial
            )
        self.publish(parts["model"], log)

    def publish(self, model: Model, log: Log) -> None:
        checkpoints.save(model, self.model_file)
        with atomically(self.log_file) as partial:
            partial.write_text("".join(json.dumps(entry) + "\n" for entry in log))
        plots.training(log, self.plot_file)
