"""How work is divided on a GPU, for Triton and CUDA alike."""

from scanfuse.backends.gpu.fourier import GpuFourier
from scanfuse.backends.gpu.scan import GpuScan


class GpuKernels(GpuScan, GpuFourier):
    """Each back end adds its launchers."""
