"""Why a GPU back end cannot run in this installation, on this machine or on a card."""

import functools
import importlib
import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from scanfuse.dispatch.torch_private import constant

OLDEST_FOR_TRITON = 8, 0


def triton_missing() -> str | None:
    return None if importlib.util.find_spec("triton") else "Triton is not installed"


def cuda_missing() -> str | None:
    if torch.version.hip:
        return "torch is built for ROCm"
    is_built = importlib.util.find_spec("scanfuse._cuda")
    return None if is_built else "scanfuse was installed without nvcc"


def for_triton(capability: tuple[int, int]) -> str | None:
    """At first use Triton compiles a Python extension, with which it launches kernels."""
    if not torch.version.hip and capability < OLDEST_FOR_TRITON:
        return "Triton needs compute capability 8.0, and this card has {}.{}".format(*capability)
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "Triton needs a C compiler at first use: install gcc or clang, or set CC"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's headers at first use: install python3-dev"
    return None


def for_cuda(index: int, capability: tuple[int, int]) -> str | None:
    """The CUDA runtime knows best whether this driver and card can load the build."""
    if failure := importlib.import_module("scanfuse._cuda").load_failure(index):
        remedy = "TORCH_CUDA_ARCH_LIST={}.{}".format(*capability)
        return f"{failure}: install again with {remedy}, and an nvcc no newer than the driver"
    return None


@functools.cache
def _on_card(backend: str, index: int) -> str | None:
    capability = torch.cuda.get_device_capability(index)
    with torch.cuda.device(index):
        return for_triton(capability) if backend == "triton" else for_cuda(index, capability)


@constant
def on_card(backend: str, index: int) -> str | None:
    return _on_card(backend, index)
