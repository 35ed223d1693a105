"""Builds csrc/cuda for the CPU, and makes that the "cuda" back end."""

import dataclasses
import fcntl
import functools
import hashlib
import importlib.util
import re
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from scanfuse import backends

ROOT = Path(__file__).parents[2]


def _toolkit_headers():
    report = subprocess.run(["nvcc", "--dryrun", "-c", "any.cu"], capture_output=True, text=True)
    return re.search(r'INCLUDES="-I([^"]+)"', report.stderr)[1]


def build(sanitizer=None, sources=ROOT / "csrc"):
    import pybind11

    own = Path(__file__).with_name("include")
    flags = [
        "-std=c++20",
        "-O1",
        "-g1",
        "-fPIC",
        "-fvisibility=hidden",
        "-Wno-unknown-pragmas",
        f"-I{own}",
    ]
    flags += [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else []
    files = sorted([*sources.glob("cuda/**/*.*"), *sources.glob("common/*"), *own.glob("*")])
    digest = hashlib.sha256(repr(flags).encode() + b"".join(f.read_bytes() for f in files))
    folder = ROOT / "build" / "emulation" / digest.hexdigest()[:16]
    module = folder / f"_cuda{sysconfig.get_config_var('EXT_SUFFIX')}"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if module.exists():
            return module
        for path in (_toolkit_headers(), pybind11.get_include(), sysconfig.get_path("include")):
            flags += ["-isystem", path]
        flags.append(f"-I{sources}")
        units = {
            f: folder / f"{f.parent.name}_{f.name}.o" for f in files if f.suffix in (".cu", ".cpp")
        }
        commands = [["g++", *flags, "-x", "c++", "-c", f, "-o", o] for f, o in units.items()]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(functools.partial(subprocess.run, check=True), commands))
        subprocess.run(["g++", *flags, "-shared", *units.values(), "-o", module], check=True)
    return module


def install(module):
    spec = importlib.util.spec_from_file_location("scanfuse._cuda", module)
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[spec.name])
    changes = {"device": "cpu", "missing": None, "automatic": False}
    backends.BACKENDS["cuda"] = dataclasses.replace(backends.BACKENDS["cuda"], **changes)
    adapter = importlib.import_module("scanfuse.backends.cuda")
    adapter._stream = lambda x: (0, 0)


def is_possible():
    return shutil.which("nvcc") and shutil.which("g++")
