"""This module finds the installed version without importing torch."""

from importlib import metadata


def own_version() -> str | None:
    try:
        return metadata.version("balancedp")
    except metadata.PackageNotFoundError:
        return None
