"""Finds out what the CUDA module would launch, for a GPU that need not be there.

The object files that the package's build left under build/ are linked again, with runtime.cpp in
place of the CUDA runtime. So the real launchers choose the kernel and the grid, and pack the
arguments.
"""

import ctypes
import functools
import importlib.util
import re
import struct
import subprocess
import sysconfig
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only

from benchmarks.machine_code import Launch, address
from benchmarks.machine_code.binary import kernels_in

ROOT = Path(__file__).parents[2]
OBJECTS = ROOT / "build" / f"objects-{sysconfig.get_config_var('SOABI')}" / "scanfuse._cuda"
_Listener = ctypes.CFUNCTYPE(
    None, ctypes.c_char_p, ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p)
)


def _objects() -> list[Path]:
    sources = (path for path in (ROOT / "csrc/cuda").rglob("*") if path.suffix in (".cu", ".cpp"))
    return [OBJECTS / f"{source.relative_to(ROOT)}.o" for source in sources]


def why_unavailable() -> str | None:
    if not all(path.exists() for path in _objects()):
        return "the CUDA module has not been built in this checkout"
    return None if _twin().kernels else "the CUDA module has no code for sm_90"


class _Twin:
    def __init__(self) -> None:
        runtime, objects = Path(__file__).with_name("runtime.cpp"), _objects()
        symbols = subprocess.check_output(["nm", *objects], text=True)
        wanted = set(re.findall(r"U (_*cuda\w+)", symbols))
        others = (name for name in wanted if name not in runtime.read_text())
        aliases = [f"-Wl,--defsym={name}=succeed" for name in others]
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "_cuda.so")
            link = ["c++", "-shared", "-fPIC", "-Wl,-Bsymbolic", runtime, *objects, *aliases]
            subprocess.run([*link, "-o", path], check=True)
            self.kernels = kernels_in(path.read_bytes())
            spec = importlib.util.spec_from_file_location("recorded._cuda", path)
            self.module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(self.module)
            slot = ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), "on_launch")
        self.launches: list[Launch] = []
        self.listener = _Listener(self._hear)
        slot.value = ctypes.cast(self.listener, ctypes.c_void_p).value

    def _hear(self, name: bytes, configuration: int, arguments: Sequence[int]) -> None:
        kernel = self.kernels[name.decode()]
        *grid, threads, shared = struct.unpack("<4I8xQ", ctypes.string_at(configuration, 32))
        sizes = enumerate(size for _, size in kernel.parameters)
        values = tuple(ctypes.string_at(arguments[i], size) for i, size in sizes)
        self.launches.append(Launch(kernel, tuple(grid), threads, shared, values))


_twin = functools.cache(_Twin)


def _placed(x: Tensor) -> SimpleNamespace:
    return SimpleNamespace(
        data_ptr=lambda: address(x), dtype=x.dtype, shape=x.shape, stride=x.stride
    )


def launches_of(launcher: str, arguments: Sequence[Any]) -> list[Launch]:
    """What `scanfuse._cuda.<launcher>(stream, *arguments)` starts."""
    twin = _twin()
    twin.launches = []
    getattr(twin.module, launcher)((0, 0), *tree_map_only(Tensor, _placed, tuple(arguments)))
    return twin.launches
