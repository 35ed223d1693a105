"""Builds the native kernels with ninja. They use pybind11 and do not link to libtorch."""

import os
import platform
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

CXX = shlex.split(os.environ.get("CXX", "c++"))
CXX_FLAGS = [
    *("-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno"),
    *("-Wall", "-Wextra", "-Wno-psabi", "-Wno-maybe-uninitialized", "-Wno-uninitialized"),
    *("-isystem", pybind11.get_include(), "-isystem", sysconfig.get_path("include")),
    *shlex.split(os.environ.get("CXXFLAGS", "")),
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
    sources = sorted(map(str, Path("csrc/cpu").glob("*.cpp")))
    return [
        Extension(
            f"scanfuse._cpu_{name}", sources, extra_compile_args=[*flags, f"-DSF_MODULE=_cpu_{name}"]
        )
        for name, flags in INSTRUCTION_SETS.items()
    ]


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
            writer.rule("link", "$tool $in -o $out $flags")
            for extension in self.extensions:
                self.describe(writer, extension)
        subprocess.run([Path(ninja.BIN_DIR, "ninja"), "-C", self.objects], check=True)

    def describe(self, writer: ninja_syntax.Writer, extension: Extension) -> None:
        tool = shlex.join([*CXX, *CXX_FLAGS, *extension.extra_compile_args])
        objects = [f"{extension.name}/{Path(source).name}.o" for source in extension.sources]
        for source, target in zip(extension.sources, objects, strict=True):
            writer.build(target, "compile", os.path.abspath(source), variables={"tool": tool})
        module = os.path.abspath(self.get_ext_fullpath(extension.name))
        variables = {"tool": shlex.join(CXX), "flags": shlex.join(LINK_FLAGS)}
        writer.build(module, "link", objects, variables=variables)


setup(
    packages=[*find_packages("pysrc"), "scanfuse._triton"],
    package_dir={"": "pysrc", "scanfuse._triton": "triton_kernels"},
    ext_modules=cpu_extensions(),
    cmdclass={"build_ext": NinjaBuild},
)
