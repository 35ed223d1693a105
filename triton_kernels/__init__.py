"""The Triton back end. scanfuse.backends.signatures describes each kernel."""

from .matmul import copy, matmul, outer_sum
from .scan_backward import scan_backward
from .scan_forward import scan_forward, scan_saved_size

__all__ = ["copy", "matmul", "outer_sum", "scan_backward", "scan_forward", "scan_saved_size"]
