"""Opens a file by what it holds, whatever its name, and says what it is if it is no checkpoint."""

import json
import re
import zipfile
from pathlib import Path
from typing import Any

from scanfuse.checkpoints import pickles
from scanfuse.data.images import formats

FORMAT_VERSION = 1
_ZIP = b"PK\x03\x04"
_RESAVE = (
    "Where you trust it, torch.load it with weights_only=False, and torch.save its state dict alone"
)
# By how they start.
_STRANGERS = {
    rb"\Z": "empty",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the file with `git lfs pull`",
    rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)": (
        "a web page; the download gave the site's page in place of the file"
    ),
    rb"(?s)\x1f\x8b|BZh|\xfd7zXZ|7z\xbc\xaf|Rar!|\x28\xb5\x2f\xfd|.{257}ustar": (
        "an archive; unpack it"
    ),
    rb"(?s)\x93NUMPY": "a NumPy array",
    rb"\x89HDF": "an HDF5 file",
    rb"[\t\r\n -~]+\Z": "a text file",
}


def _read_safetensors(path: Path) -> tuple[Any, Any]:
    import safetensors

    try:
        with safetensors.safe_open(path, "pt") as stored:
            header = json.loads((stored.metadata() or {}).get("scanfuse", "null"))
            tensors = {name: stored.get_tensor(name) for name in stored.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is damaged or cut short: {error}") from error
    match header:
        case {"version": int(version)} if version > FORMAT_VERSION:
            raise ValueError(f"{path} has format {version}, which needs a newer scanfuse")
        case None | {"version": int(), "model": str(), "config": dict()}:
            return tensors, header
    raise ValueError(f"{path} is damaged: its header lacks a version, a model or a configuration")


def _check_zip(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.partition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is damaged or cut short: its zip has no end") from error
    if "constants.pkl" in names:
        raise ValueError(f"{path} is a TorchScript program, and a state dict is needed")
    if "data.pkl" not in names:
        raise ValueError(f"{path} is not a checkpoint: it is a zip archive; unpack it")


def _read_pickle(path: Path, zipped: bool) -> Any:
    try:
        with path.open("rb") as file:
            return pickles.read_zip(file) if zipped else pickles.read_legacy(file)
    except pickles.NeedsCode as error:
        raise ValueError(
            f"{path} holds {error} beside plain tensors, so opening it would run code. {_RESAVE}"
        ) from error
    except Exception as error:  # a broken pickle can raise anything
        if zipped and "Unsupported operand" in str(error):
            raise ValueError(f"{path} has a pickle protocol other than 2. {_RESAVE}") from error
        detail = str(error).partition("\n")[0] or "it ends early"
        raise ValueError(f"{path} is damaged or cut short: {detail}") from error


def read(path: Path) -> tuple[Any, Any]:
    """The contents, and scanfuse's header if there is one."""
    with path.open("rb") as file:
        start = file.read(512)
    if start[4:9] == b"\0\0\0\0{":
        return _read_safetensors(path)
    if start.startswith(_ZIP):
        _check_zip(path)
        return _read_pickle(path, zipped=True), None
    if start.startswith(b"\x80") and pickles.LEGACY_MAGIC.to_bytes(10, "little") in start[:24]:
        return _read_pickle(path, zipped=False), None
    if re.match(rb"\x80[\x02-\x05].{14}", start, re.DOTALL):
        raise ValueError(f"{path} is a plain pickle, and only what torch.save wrote can be read")
    if picture := formats.sniff(start):
        raise ValueError(f"{path} is not a checkpoint: it is a {picture} image")
    for pattern, what in _STRANGERS.items():
        if re.match(pattern, start):
            raise ValueError(f"{path} is not a checkpoint: it is {what}")
    raise ValueError(f"{path} is damaged or cut short, or is not a checkpoint")
