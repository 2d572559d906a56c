"""The one error that sends a GPU's sums to the twin."""


class KernelError(RuntimeError):
    """The CUDA kernel could not be compiled, loaded, launched or trusted."""
