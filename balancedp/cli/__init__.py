"""The `balancedp` command."""

from balancedp.cli.entry import main

__all__ = ["main"]
