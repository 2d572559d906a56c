"""This package has the fused reduction: CPU and CUDA kernels, and their twin in plain torch."""

from .dispatch import reduction_path, weighted_sum

__all__ = ["reduction_path", "weighted_sum"]
