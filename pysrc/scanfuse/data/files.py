"""Files that appear whole or not at all."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

PathLike = str | os.PathLike[str]

_unfinished: set[Path] = set()


@contextmanager
def atomically(path: PathLike) -> Iterator[Path]:
    """Yields a hidden neighbour of `path` to write, which then takes its place."""
    path = Path(path)
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a file name is needed")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{uuid.uuid4().hex}{path.suffix}")
    _unfinished.add(partial)
    try:
        yield partial
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
        _unfinished.discard(partial)


def remove_unfinished() -> None:
    """For a process that is about to end without unwinding."""
    for partial in list(_unfinished):
        partial.unlink(missing_ok=True)
