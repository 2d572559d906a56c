"""This package holds the checks.

Each is a function of a backend and a recorder. One that runs a program returns its exit status.
"""

NO_GPU = "torch sees no CUDA device"
