"""This module defines the one error that sends a GPU's sums to the twin."""


class KernelError(RuntimeError):
    """This error says that the CUDA kernel could not be compiled, loaded, launched or trusted."""
