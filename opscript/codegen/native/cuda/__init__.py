"""NVIDIA GPUs as a target. `scheduler` turns nests into kernels, and `device` launches them from the host's code."""
