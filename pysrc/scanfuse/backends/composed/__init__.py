"""Kernels that the CPU and CUDA back ends compose from their own smaller ones and PyTorch's."""
