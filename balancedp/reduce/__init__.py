"""The fused reduction: compiled kernels for the CPU and CUDA, and their twin in plain torch."""

from .dispatch import reduction_path, weighted_sum

__all__ = ["reduction_path", "weighted_sum"]
