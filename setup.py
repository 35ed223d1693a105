"""Builds the native kernels with ninja. They use pybind11 and do not link to libtorch."""

import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from ninja import ninja_syntax
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = INSTRUCTION_SETS["avx2"] + [
        f"-mavx512{part}" for part in ("f", "dq", "bw", "vl")
    ]

BINDINGS = "csrc/cpu/bindings.cpp"  # the slowest to compile, and the same for each of those
INCLUDE = f"-I{Path('csrc').resolve()}"
CXX = shlex.split(os.environ.get("CXX", "c++"))
CXX_FLAGS = [
    *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno"),
    *("-DNDEBUG", INCLUDE),
    *("-Wall", "-Wextra", "-Wno-psabi", "-Wno-maybe-uninitialized", "-Wno-uninitialized"),
    *("-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")),
    *shlex.split(os.environ.get("CXXFLAGS", "")),
]
NVCC_FLAGS = [
    *("-std=c++17", "-O3", "-ftz=true", "-prec-div=false", "-ccbin", CXX[0]),
    *("-Xcompiler=-fPIC,-fvisibility=hidden", INCLUDE),
]
LINK_FLAGS = [
    "-shared",
    *(("-undefined", "dynamic_lookup") if sys.platform == "darwin" else ()),
    *shlex.split(os.environ.get("LDFLAGS", "")),
]


def cpu_extensions() -> list[Extension]:
    """One module per instruction set, so that no code of a wider set can leak into a narrower."""
    if not shutil.which(CXX[0]):
        print(f"scanfuse: no C++ compiler ({CXX[0]}), so no CPU kernels", file=sys.stderr)
        return []
    sources = sorted(map(str, Path("csrc/cpu").rglob("*.cpp")))
    return [
        Extension(f"scanfuse._cpu_{name}", sources, extra_compile_args=flags)
        for name, flags in INSTRUCTION_SETS.items()
    ]


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    return shutil.which("nvcc", path=str(Path(home, "bin")) if home else None)


def architecture_flags() -> list[str]:
    """Code for each GPU in TORCH_CUDA_ARCH_LIST, and the newest one's PTX for later GPUs."""
    listed = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    names = re.split(r"[;,\s]+", listed or "8.0 9.0")
    if unknown := [name for name in names if not re.fullmatch(r"\d+\.\d[af]?(\+PTX)?", name)]:
        sys.exit(f"scanfuse: TORCH_CUDA_ARCH_LIST takes numbers such as 8.0;9.0, got {unknown}")
    numbers = sorted({int(re.sub(r"\D", "", name)) for name in names})
    flags = [f"-gencode=arch=compute_{number},code=sm_{number}" for number in numbers]
    return [*flags, f"-gencode=arch=compute_{numbers[-1]},code=compute_{numbers[-1]}"]


def cuda_extensions() -> list[Extension]:
    nvcc = find_nvcc()
    if not nvcc or not shutil.which(CXX[0]) or os.environ.get("SCANFUSE_CUDA") == "0":
        print("scanfuse: no nvcc, or SCANFUSE_CUDA=0, so no CUDA kernels", file=sys.stderr)
        return []
    sources = [*sorted(map(str, Path("csrc/cuda").rglob("*.cu"))), "csrc/cuda/bindings.cpp"]
    return [Extension("scanfuse._cuda", sources, language="cuda")]


class NinjaBuild(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.objects = Path("build", f"objects-{sysconfig.get_config_var('SOABI')}").resolve()

    def build_extensions(self) -> None:
        self.objects.mkdir(parents=True, exist_ok=True)
        with (self.objects / "build.ninja").open("w") as file:
            writer = ninja_syntax.Writer(file)
            writer.rule(
                "compile", "$tool -MMD -MF $out.d -c $in -o $out", depfile="$out.d", deps="gcc"
            )
            writer.rule("link", "$tool $in -o $out")
            tool = shlex.join([*CXX, *CXX_FLAGS])
            writer.build(
                "bindings.o", "compile", os.path.abspath(BINDINGS), variables={"tool": tool}
            )
            for extension in self.extensions:
                self.describe(writer, extension)
        if subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", self.objects]).returncode:
            sys.exit(
                "scanfuse: the kernels did not build; the compiler's message is above. If it is"
                " nvcc's, SCANFUSE_CUDA=0 installs without CUDA, and GPUs then run on Triton"
            )

    def describe(self, writer: ninja_syntax.Writer, extension: Extension) -> None:
        compiler, linker = [*CXX, *CXX_FLAGS, *extension.extra_compile_args], [*CXX, *LINK_FLAGS]
        nvcc = []
        if extension.language == "cuda":  # as the linker, nvcc finds its own static runtime
            nvcc = [str(find_nvcc()), *NVCC_FLAGS, *architecture_flags()]
            linker = [*nvcc, "-shared", "-cudart=static", "-Xlinker=--exclude-libs,ALL"]
        objects = {source: f"{extension.name}/{source}.o" for source in extension.sources}
        for source, target in objects.items():
            tool = shlex.join(nvcc if source.endswith(".cu") else compiler)
            if source == BINDINGS:
                objects[source] = "bindings.o"
            else:
                writer.build(target, "compile", os.path.abspath(source), variables={"tool": tool})
        module = os.path.abspath(self.get_ext_fullpath(extension.name))
        writer.build(module, "link", [*objects.values()], variables={"tool": shlex.join(linker)})


TRITON = "scanfuse._triton"
setup(
    packages=[
        *find_packages("pysrc"),
        TRITON,
        *(f"{TRITON}.{name}" for name in find_packages("triton_kernels")),
    ],
    package_dir={"": "pysrc", TRITON: "triton_kernels"},
    ext_modules=cpu_extensions() + cuda_extensions(),
    cmdclass={"build_ext": NinjaBuild},
)
