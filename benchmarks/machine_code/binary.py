"""Reads kernels out of compiled code, with the cuobjdump that Triton ships."""

import functools
import hashlib
import pickle
import re
import struct
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import triton
from triton.runtime.cache import get_cache_manager

FIRST_PARAMETER = 0x210  # in constant bank 0, on sm_90
PARAMETER_RECORD = b"\x04\x17\x0c\x00"  # in a kernel's .nv.info section


def cuobjdump(binary: bytes, *options: str, folder: str | None = None) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, *options, file.name]
        return subprocess.check_output(command, text=True, cwd=folder)


def remembered[T](key: object, make: Callable[[], T]) -> T:
    """Disassembling and counting take about as long as compiling, so Triton's cache keeps them."""
    cache = get_cache_manager(hashlib.sha256(repr(key).encode()).hexdigest())
    path = cache.get_file("kept") or cache.put(pickle.dumps(make()), "kept")
    return pickle.loads(Path(path).read_bytes())


def _remembered(binary: bytes, *options: str) -> str:
    return remembered((digest(binary), options), lambda: cuobjdump(binary, *options))


@functools.cache
def digest(binary: bytes) -> str:
    return hashlib.sha256(binary).hexdigest()


def resources(binary: bytes, *options: str) -> dict[str, dict[str, int]]:
    """Per kernel: REG, SHARED, and STACK, which is the bytes spilled."""
    found = re.findall(r"Function (\S+):\n(.*)", _remembered(binary, "-res-usage", *options))
    return {
        name: {key: int(value) for key, value in re.findall(r"(\w+):(\d+)", usage)}
        for name, usage in found
    }


def _sections(elf: bytes) -> Iterator[tuple[str, bytes]]:
    table, width, count, names = struct.unpack_from("<Q10xHHH", elf, 0x28)
    headers = [struct.unpack_from("<I20xQQ", elf, table + i * width) for i in range(count)]
    for name, start, size in headers:
        first = headers[names][1] + name
        yield elf[first : elf.index(0, first)].decode(), elf[start : start + size]


@dataclass(frozen=True)
class Kernel:
    cubin: bytes
    name: str

    @functools.cached_property
    def usage(self) -> dict[str, int]:
        return resources(self.cubin)[self.name]

    def section(self, kind: str) -> bytes:
        return dict(_sections(self.cubin)).get(f"{kind}.{self.name}", b"")

    def listing(self) -> list[str]:
        """The instruction at address 16·i is the i-th."""
        sass = _remembered(self.cubin, "-sass", "-fun", self.name)
        return re.findall(r"/\*[0-9a-f]{4,}\*/\s+(.*?)\s*;", sass)

    @functools.cached_property
    def parameters(self) -> list[tuple[int, int]]:
        """Each one's offset and size."""
        info = self.section(".nv.info")
        starts = (m.end() for m in re.finditer(re.escape(PARAMETER_RECORD), info))
        records = sorted(struct.unpack_from("<4xHHI", info, start) for start in starts)
        return [(offset, flags >> 18) for _, offset, flags in records]

    def banks(self, grid: Sequence[int], threads: int, values: Sequence[bytes]) -> dict[int, bytes]:
        """The constant banks at a launch. Parameters beyond `values` are zero."""
        first = bytearray(len(self.section(".nv.constant0")))
        struct.pack_into("<6I", first, 0, threads, 1, 1, *grid)
        for (offset, size), value in zip(self.parameters, values, strict=False):
            first[FIRST_PARAMETER + offset : FIRST_PARAMETER + offset + size] = value[:size]
        return {0: bytes(first), 2: self.jump_tables()}

    def jump_tables(self) -> bytes:
        return self.section(".nv.constant2")


def kernels_in(module: bytes, target: str = "sm_90") -> dict[str, Kernel]:
    """The kernels that a shared library holds for one target, by their mangled names."""
    with tempfile.TemporaryDirectory() as folder:
        cuobjdump(module, "-xelf", "all", folder=folder)
        cubins = [path.read_bytes() for path in Path(folder).glob(f"*.{target}.cubin")]
    names = ((cubin, name) for cubin in cubins for name, _ in _sections(cubin))
    return {n[6:]: Kernel(cubin, n[6:]) for cubin, n in names if n.startswith(".text.")}
