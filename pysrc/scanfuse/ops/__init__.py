"""The public functions: checks, the fused paths' algebra, registration and autograd."""
