"""How work is divided on a GPU, for Triton and CUDA alike."""
