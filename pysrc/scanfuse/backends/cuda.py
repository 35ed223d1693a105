"""The CUDA back end's launchers: the native module's, given the current stream and any scratch."""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scanfuse.backends.gpu.scan import Jobs

_native = importlib.import_module("scanfuse._cuda")
SCAN_STEPS = _native.SCAN_STEPS


def _stream(x: Tensor) -> tuple[int, int]:
    return x.device.index, torch.cuda.current_stream(x.device).cuda_stream


def scan_tiling(states: int) -> tuple[int, int, int]:
    return _native.SCAN_CHANNELS, states, 1


def _scan_launcher(name: str) -> Callable[..., None]:
    def run(jobs: Jobs, *arguments: Any) -> None:
        size = _native.scan_scratch_size(jobs)  # zero where shared memory will do
        scratch = jobs.inputs.A.new_empty(jobs.programs, size) if size else None
        getattr(_native, name)(_stream(jobs.inputs.A), jobs, scratch, *arguments)

    return run


def _launcher(name: str) -> Callable[..., None]:
    return lambda first, *rest: getattr(_native, name)(_stream(first), first, *rest)


scan_sweep = _scan_launcher("scan_sweep")
scan_checkpoint = _scan_launcher("scan_checkpoint")
scan_reverse = _scan_launcher("scan_reverse")
scan_carry = _launcher("scan_carry")
cluster_match = _launcher("cluster_match")
cluster_gather_parts = _launcher("cluster_gather_parts")
cluster_spread = _launcher("cluster_spread")
spectral_product = _launcher("spectral_product")
spectral_weight_parts = _launcher("spectral_weight_parts")
hermitian_step = _launcher("hermitian_step")
