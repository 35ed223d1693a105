"""How work is divided on a GPU, for Triton and CUDA alike."""

from scanfuse.backends.gpu.fourier import GpuFourier
from scanfuse.backends.gpu.scan import GpuScan
from scanfuse.backends.signatures import OperandRule


class GpuKernels(GpuScan, GpuFourier):
    def __init__(self, operands: OperandRule) -> None:
        self.operands, self.launchers = operands, self
