"""Finds the pictures in a folder."""

from collections.abc import Iterator
from pathlib import Path

from scanfuse.data.images.formats import OTHERS, RAW, SIGNATURE_BYTES, SUFFIXES, sniff


def _is_picture(path: Path) -> bool:
    suffix = path.suffix.lower()
    if suffix in SUFFIXES or suffix in RAW or suffix in OTHERS:
        return True
    if not path.is_file():
        return not suffix and not path.exists()  # a broken link may have been to a folder
    try:
        with path.open("rb") as file:
            return sniff(file.read(SIGNATURE_BYTES)) is not None
    except OSError:
        return False


def _walk(folder: Path, above: frozenset[Path]) -> Iterator[Path]:
    if (real := folder.resolve()) in above:  # a link back up
        return
    try:
        entries = {path: path.is_dir() for path in folder.iterdir() if path.name[0] != "."}
    except OSError:
        yield folder
        return
    for path, is_folder in entries.items():
        if is_folder:
            yield from _walk(path, above | {real})
        elif _is_picture(path):
            yield path


def find_images(folder: Path) -> list[Path]:
    """The pictures in a folder and its subfolders, through links, relative to it. Hidden ones are
    left out. A locked subfolder counts as one, so that reading it names the trouble."""
    if not folder.is_dir():
        raise NotADirectoryError(f"there is no folder {folder}")
    found = sorted(path.relative_to(folder) for path in _walk(folder, frozenset()))
    if not found:
        raise ValueError(f"{folder} holds no images ({', '.join(SUFFIXES)})")
    return found
