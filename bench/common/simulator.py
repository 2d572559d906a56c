"""This module imports simgpu, which lives with the tests and is not installed."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "tests"))
import simgpu

__all__ = ["simgpu"]
