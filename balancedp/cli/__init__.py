"""This package is the `balancedp` command."""

from balancedp.cli.entry import main

__all__ = ["main"]
