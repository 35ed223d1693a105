"""A file for each piece of work, from the moment that a process takes it up.

So several processes can share a list, and a new one goes on after the piece that ended the last.
"""

import contextlib
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

UNFINISHED = "did not finish"


@dataclass(frozen=True)
class Records:
    folder: Path

    def _path(self, name: str) -> Path:
        return self.folder / f"{hashlib.sha256(name.encode()).hexdigest()[:16]}.json"

    def claim(self, name: str, **facts: Any) -> bool:
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            self._path(name).with_suffix(".claim").touch(exist_ok=False)
            self.write(name, error=UNFINISHED, **facts)
            return True
        return False

    def give_up(self, name: str) -> None:
        """Another process may then claim it."""
        for suffix in (".json", ".claim"):
            self._path(name).with_suffix(suffix).unlink()

    def write(self, name: str, **facts: Any) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        draft = self._path(name).with_suffix(".draft")
        draft.write_text(json.dumps({"name": name, "error": None} | facts))
        draft.replace(self._path(name))

    def count(self) -> int:
        return len([*self.folder.glob("*.json")])

    def read(self) -> dict[str, dict[str, Any]]:
        """By name, in the order of their ranks."""
        found = [json.loads(path.read_text()) for path in self.folder.glob("*.json")]
        return {r["name"]: r for r in sorted(found, key=lambda r: (r.get("rank", 0), r["name"]))}
