"""What all the Triton kernels share."""
