"""Reads what `torch.save` wrote, in its zip form or its legacy one, without running any code."""

import collections
import os
import pickle
import re
from typing import Any, BinaryIO

import torch
from torch import Tensor

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
# NumPy's values lie beside the weights as scores and generator states. They are never built.
_NUMPY = {"numpy.dtype", "numpy.ndarray"} | {
    f"numpy.{core}.{name}"
    for core in ("core", "_core")
    for name in ("multiarray.scalar", "multiarray._reconstruct", "numeric._frombuffer")
}
_DTYPES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
}
_STORAGES = {f"torch.{name}Storage": dtype for name, dtype in _DTYPES.items()}


class NeedsCode(Exception):
    """Its argument is the name of the class or function."""


class _Unread:
    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _LegacyUnpickler(pickle.Unpickler):
    """Knows tensors and plain containers, and imports nothing."""

    def __init__(self, file: BinaryIO, storages: dict[str, Tensor]) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages, self.room = storages, os.fstat(file.fileno()).st_size

    def find_class(self, module: str, name: str) -> Any:
        known: dict[str, Any] = {  # made afresh, as a pickle can set attributes on what it gets
            "collections.OrderedDict": collections.OrderedDict,
            "torch._utils._rebuild_tensor_v2": lambda flat, offset, size, stride, *_: (
                flat.as_strided(size, stride, offset)
            ),
            "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
            **dict.fromkeys([*_NUMPY, "_codecs.encode"], type("Unread", (_Unread,), {})),
            **_STORAGES,
        }
        if (full := f"{module}.{name}") not in known:
            raise NeedsCode(full)
        return known[full]

    def persistent_load(self, saved: Any) -> Tensor:
        if saved[0] != "storage":
            raise NeedsCode("a whole module")
        _, dtype, key, _, count, view = saved
        if key not in self.storages:
            self.room -= count * dtype.itemsize
            if self.room < 0:
                raise EOFError
            self.storages[key] = torch.zeros(count, dtype=dtype)
        if view is not None:
            raise pickle.UnpicklingError("a view of a storage, from before PyTorch 0.4.1")
        return self.storages[key]


def read_legacy(file: BinaryIO) -> Any:
    """Five pickles (magic, version, system, contents, storages' keys), then each storage's count
    of elements and its bytes. torch's own safe loader no longer takes this form."""
    storages: dict[str, Tensor] = {}
    *_, contents, keys = [_LegacyUnpickler(file, storages).load() for _ in range(5)]
    if sorted(keys) != sorted(storages):
        raise pickle.UnpicklingError("the storages are not those of the tensors")
    for storage in map(storages.__getitem__, keys):
        count = int.from_bytes(file.read(8), "little")
        read = file.readinto(storage.view(torch.uint8).numpy())  # type: ignore[attr-defined]
        if (count, read) != (len(storage), storage.nbytes):
            raise EOFError
    return contents


def read_zip(file: BinaryIO) -> Any:
    try:
        with torch.serialization.safe_globals([(_Unread, name) for name in _NUMPY]):
            return torch.load(file, map_location="cpu", weights_only=True, mmap=False)
    except pickle.UnpicklingError as error:
        if needed := re.search(r"GLOBAL (\S+)", str(error)):
            raise NeedsCode(needed[1]) from error
        raise
