"""This module learns from real passes how much memory a row takes, as a function of its length."""

from collections import deque

import numpy as np

from balancedp.planning.solver import Floats

_REMEMBERED, _REFIT = 32, 4  # passes


class MemoryFit:
    """A fit follows what one device's forward passes leave allocated for backward.

    Other threads allocate meanwhile, so it goes by medians.
    """

    def __init__(self) -> None:
        self._passes = deque[tuple[float, float, float]](maxlen=_REMEMBERED)
        self._unfitted, self._terms = 0, (0.0, 0.0)

    def observe(self, rows: float, length: float, allocated: float) -> None:
        self._passes.append((rows, length, allocated))
        self._unfitted += 1

    def per_row(self, lengths: Floats, fixed: float) -> Floats:
        """The bytes are 0 until a few passes have run. Each also leaves `fixed` bytes."""
        if self._unfitted >= _REFIT:
            rows, seen, allocated = np.array(self._passes).T
            per_token = (allocated - fixed) / (rows * seen)
            # Lengths that are nearly alike would give a wild slope.
            long, short = np.nonzero(seen[:, None] > 1.2 * seen)
            slopes = (per_token[long] - per_token[short]) / (seen[long] - seen[short])
            quadratic = float(np.median(slopes)) if len(slopes) else 0.0
            linear = float(np.median(per_token - quadratic * seen))
            self._unfitted, self._terms = 0, (linear, quadratic)
        return lengths * (self._terms[0] + self._terms[1] * lengths)
