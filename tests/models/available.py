"""Optional libraries and pretrained models: a test skips without one, except in CI."""

import importlib
import importlib.util
import os

import pytest


def _missing(reason):
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI must run every test", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def library(name):
    """The imported module. One that is installed but broken is an error anywhere."""
    if importlib.util.find_spec(name.partition(".")[0]) is None:
        _missing(f"{name} is not installed")
    return importlib.import_module(name)


def pretrained(loader, name, **options):
    try:
        return loader.from_pretrained(name, **options)
    except OSError as error:
        _missing(f"{name} could not be downloaded ({error})")
