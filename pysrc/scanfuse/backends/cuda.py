"""The CUDA back end: the launchers of csrc/cuda/kernels.h, given the stream and any scratch."""

import importlib
from collections.abc import Callable

import torch
from torch import Tensor

from scanfuse.backends.gpu import GpuKernels
from scanfuse.backends.gpu.cluster import GpuCluster
from scanfuse.backends.gpu.scan import Jobs

_native = importlib.import_module("scanfuse._cuda")


def _stream(x: Tensor) -> tuple[int, int]:
    return x.device.index, torch.cuda.current_stream(x.device).cuda_stream


def _scan_launcher(launch: Callable[..., None]) -> Callable[..., None]:
    def run(_: GpuKernels, jobs: Jobs, *arguments: object) -> None:
        size = _native.scan_scratch_size(jobs)  # zero where shared memory will do
        scratch = jobs.inputs.A.new_empty(jobs.programs, size) if size else None
        launch(_stream(jobs.inputs.A), jobs, scratch, *arguments)

    return run


def _launcher(launch: Callable[..., None]) -> Callable[..., None]:
    return lambda _, first, *rest: launch(_stream(first), first, *rest)


class CudaKernels(GpuKernels, GpuCluster):
    SCAN_STEPS = _native.SCAN_STEPS
    scan_sweep = _scan_launcher(_native.scan_sweep)
    scan_checkpoint = _scan_launcher(_native.scan_checkpoint)
    scan_reverse = _scan_launcher(_native.scan_reverse)
    scan_carry = _launcher(_native.scan_carry)

    def scan_tiling(self, states: int) -> tuple[int, int, int]:
        return _native.SCAN_CHANNELS, states, 1

    cluster_match = _launcher(_native.cluster_match)
    cluster_gather_parts = _launcher(_native.cluster_gather_parts)
    cluster_spread = _launcher(_native.cluster_spread)

    spectral_product = _launcher(_native.spectral_product)
    spectral_weight_parts = _launcher(_native.spectral_weight_parts)
    hermitian_step = _launcher(_native.hermitian_step)


bind = CudaKernels
