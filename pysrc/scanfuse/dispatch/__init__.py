"""What every op needs to reach a kernel: registration, checks, layout and precision."""
