"""What a run keeps in its folder: the model, the state to resume from, the log and its plot."""

import io
import json
from pathlib import Path
from typing import Any

import torch

from scanfuse import checkpoints
from scanfuse.data.files import PathLike, write
from scanfuse.models import Model
from scanfuse.runtime import plots
from scanfuse.training.identity import Identity

STATE_VERSION = 2
Log = list[dict[str, float]]


class RunFolder:
    def __init__(self, path: PathLike, identity: Identity) -> None:
        self.path, self.identity = Path(path), identity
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
        state = checkpoints.read(self.state_file)[0]
        match state:
            case {"version": int(version)} if version > STATE_VERSION:
                raise ValueError(f"{self.state_file} has a format that needs a newer scanfuse")
            case {"version": 1, "identity": dict(stored)}:
                stored = self.identity.from_format_1(stored, self.plot_file)
            case {"version": 2, "identity": dict(stored)}:
                pass
            case _:
                raise ValueError(f"{self.state_file} is not the state of a scanfuse run")
        if changed := self.identity.go_on_from(stored):
            raise ValueError(f"{self.path} holds another run: {'; '.join(changed)}")
        for name, part in parts.items():
            part.load_state_dict(state[name])
        return state["log"]

    def save(self, parts: dict[str, Any], log: Log) -> None:
        """One file holds all that resuming needs, so that a kill cannot leave half of it."""
        state = {name: part.state_dict() for name, part in parts.items()}
        state |= {"version": STATE_VERSION, "identity": self.identity.record, "log": log}
        torch.save(state, file := io.BytesIO())
        write(self.state_file, file.getvalue())
        self.publish(parts["model"], log)

    def publish(self, model: Model, log: Log) -> None:
        checkpoints.save(model, self.model_file)
        write(self.log_file, "".join(json.dumps(entry) + "\n" for entry in log).encode())
        plots.training(log, self.plot_file)
