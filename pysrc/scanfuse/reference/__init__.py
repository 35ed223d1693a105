"""Each op in plain PyTorch: its definition, and the path for a device with no kernel.

These functions follow the maths as written, run under ordinary autograd, and share no algebra
with the fused paths. They expect checked arguments of one floating dtype.
"""
