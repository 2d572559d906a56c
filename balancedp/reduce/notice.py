"""This module warns that a kernel has given way to the twin."""

import threading
import warnings


class TwinNotice:
    """A notice says why a kernel cannot serve.

    `summary` is for reports, and `detail` for the one warning.
    """

    def __init__(self, summary: str, detail: str) -> None:
        self.path = f"torch twin ({summary})"
        self._detail = detail
        self._given = threading.Lock()

    def warn_once(self) -> None:
        if self._given.acquire(blocking=False):
            warnings.warn(
                "balancedp uses the torch twin of weighted_sum, which gives the same result more "
                f"slowly, because {self._detail}",
                RuntimeWarning,
                stacklevel=4,  # weighted_sum's caller
            )
