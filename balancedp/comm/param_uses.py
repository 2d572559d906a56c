"""This module describes how a module reads its parameters, which decides how they travel."""

from dataclasses import dataclass, field

import torch


@dataclass
class ParamUses:
    """The uses are what passes have shown. A wrong one costs time, and never changes a result.

    Parameters go by their positions.
    """

    order: dict[int, None] = field(default_factory=dict)  # of first use
    casts: dict[int, torch.dtype] = field(default_factory=dict)
    lookups: dict[int, int] = field(default_factory=dict)  # with the argument that has the indices
    whole: set[int] = field(default_factory=set)  # read in any other way
    hidden: bool = False  # some are read by compiled code, or on a stream of the module's own

    @property
    def can_stream(self) -> bool:
        """This is true if a replica can start before its parameters have arrived."""
        return bool(self.order) and not self.hidden
