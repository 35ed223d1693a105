"""The CUDA back end: the launchers of csrc/cuda/kernels.h, given the stream and any scratch."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from scanfuse.backends.gpu import GpuKernels
from scanfuse.backends.gpu.cluster import GpuCluster
from scanfuse.backends.gpu.scan import Jobs
from scanfuse.backends.tape import STREAM, recording
from scanfuse.dispatch.torch_private import raw_stream

_native = importlib.import_module("scanfuse._cuda")


def _stream(x: Tensor) -> tuple[int, int]:
    return x.device.index, raw_stream(x.device.index)


def _start(launch: Callable[..., None], x: Tensor, *arguments: object) -> None:
    launch(stream := _stream(x), *arguments)
    if recording.tape is not None:
        recording.tape.add(launch, "layout", (stream[0], STREAM), *arguments)


def _scan_launcher(launch: Callable[..., None], backward: bool = False) -> Callable[..., None]:
    def run(_: GpuKernels, jobs: Jobs, *arguments: object) -> None:
        size = _native.scan_scratch_size(jobs, backward)  # zero where shared memory will do
        scratch = (
            jobs.inputs.A.new_empty(jobs.programs, size, dtype=torch.float32) if size else None
        )
        _start(launch, jobs.inputs.A, scratch, jobs, *arguments)

    return run


def _launcher(launch: Callable[..., None]) -> Callable[..., None]:
    return lambda _, first, *rest: _start(launch, first, first, *rest)


class CudaKernels(GpuKernels, GpuCluster):
    scan_clear = _launcher(_native.scan_clear)
    scan_summarise = _scan_launcher(_native.scan_summarise)
    scan_sweep = _scan_launcher(_native.scan_sweep)
    scan_reverse = _scan_launcher(_native.scan_reverse, backward=True)
    scan_add_up = _launcher(_native.scan_add_up)

    cluster_match = _launcher(_native.cluster_match)
    cluster_gather_parts = _launcher(_native.cluster_gather_parts)
    cluster_spread = _launcher(_native.cluster_spread)
    box_gather_parts = _launcher(_native.box_gather_parts)
    box_spread = _launcher(_native.box_spread)

    spectral_product = _launcher(_native.spectral_product)
    spectral_weight_parts = _launcher(_native.spectral_weight_parts)
    hermitian_step = _launcher(_native.hermitian_step)


bind = CudaKernels
