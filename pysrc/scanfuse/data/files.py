"""Files that appear whole or not at all."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]

_unfinished: set[Path] = set()


def check_replaceable(path: Path) -> None:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder, and a file name is needed")
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a device or a pipe, and a file name is needed")


def _inherit(file: BinaryIO, old: os.stat_result) -> None:
    mode = stat.S_IMODE(old.st_mode)
    with suppress(OSError):  # only root gives files away
        os.fchown(file.fileno(), old.st_uid, -1)
    try:
        os.fchown(file.fileno(), -1, old.st_gid)
    except OSError:
        mode &= ~stat.S_IRWXG | mode << 3  # our own group gets no more than anyone had
    with suppress(PermissionError):  # FAT has no modes
        os.fchmod(file.fileno(), mode)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # some file systems cannot, and the file is in place by now
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Yields a hidden neighbour of `path`, which then takes its place and its permissions."""
    path = Path(path)
    check_replaceable(path)
    partial = path.with_name(f".partial-{uuid.uuid4().hex}")
    _unfinished.add(partial)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        old = path.stat() if path.exists() else None
        mode = 0o600 if old else 0o666
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            if old:
                _inherit(file, old)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
        _sync_folder(path.parent)
    except OSError as error:
        raise type(error)(f"{path} cannot be written: {error.strerror or error}") from error
    finally:
        with suppress(OSError):
            partial.unlink()
        _unfinished.discard(partial)


def write(path: PathLike, contents: bytes) -> None:
    """Every file is encoded in memory and written here: native writers can miss a full disk."""
    with atomically(path) as file:
        file.write(contents)


def remove_unfinished() -> None:
    """For a process that is about to end without unwinding."""
    for partial in list(_unfinished):
        partial.unlink(missing_ok=True)
